"""A request's control pictures, each with its ControlNet and its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from sdrt.declarations.settings import GROUPS, Settings
from sdrt.errors import SettingError
from sdrt.nets.control_net import CONTROL_TYPES
from sdrt.pictures.arrays import to_pixels
from sdrt.pictures.canny import canny
from sdrt.pictures.inputs import Inputs, Size, padded
from sdrt.pictures.reading import read_picture
from sdrt.pipeline.add_ons import AddOns
from sdrt.sampling.noise import Array

MAX_CONTROLS = 6


@dataclass(frozen=True)
class ControlPicture:
    network: Path
    picture: Image.Image
    kind: str
    strength: float
    start: float
    end: float
    canny_thresholds: Sequence[float]  # empty if the picture is the hint as it is
    _fitted: dict[Size, Array] = field(default_factory=dict)

    def is_on(self, step: int, steps: int) -> bool:
        """As in diffusers, it steers the steps that lie wholly between its start and its end."""
        return self.strength > 0 and step / steps >= self.start and (step + 1) / steps <= self.end

    def pixels(self, size: Size, inputs: Inputs | None) -> Array:
        """Make the hint for a pass of this size, which starts from these `inputs`."""
        if size not in self._fitted:
            fitted = (
                inputs.aligned(self.picture) if inputs else ImageOps.fit(self.picture, size, Image.Resampling.LANCZOS)
            )
            if self.canny_thresholds:
                fitted = canny(fitted, *self.canny_thresholds)
            self._fitted[size] = padded(to_pixels(fitted), size)
        return self._fitted[size]


def read_control_pictures(sources: Sequence[Any]) -> list[Image.Image]:
    """Black means nothing in a map of edges or poses, so that is what lies behind a transparent one."""
    if len(sources) > MAX_CONTROLS:
        raise SettingError(f"there may be {MAX_CONTROLS} control pictures, and there are {len(sources)}. Give fewer.")
    return [read_picture(source, "black") for source in sources]


def plan_controls(pictures: Sequence[Image.Image], settings: Settings, add_ons: AddOns) -> list[ControlPicture]:
    """Give each picture its ControlNet and its share of the settings."""
    if not pictures:
        return []
    for name, declared in GROUPS["control"].items():
        if (
            declared.is_list
            and not declared.lengths
            and len(values := getattr(settings, name)) not in (0, 1, len(pictures))
        ):
            raise SettingError(
                f"{name} has {len(values)} values, for {len(pictures)} control pictures; give one for each"
            )

    networks = _networks(settings.control_model, len(pictures), add_ons)
    controls = []
    for number, picture in enumerate(pictures):
        network = _nth(networks, number)
        finds_edges = _nth(settings.canny or [False], number)
        usual_kind = "canny" if finds_edges else "repaint" if "inpaint" in network.name.lower() else ""
        control = ControlPicture(
            network=network,
            picture=picture,
            kind=_nth(settings.control_type or [usual_kind], number),
            strength=_nth(settings.control_strength, number),
            start=_nth(settings.control_start, number),
            end=_nth(settings.control_end, number),
            canny_thresholds=settings.canny_thresholds if finds_edges else (),
        )
        _check(control, add_ons.control_net(network).type_count)
        controls.append(control)
    return controls


def _nth(values: Sequence[Any], number: int) -> Any:
    return values[number % len(values)]


def _networks(names: Sequence[str], pictures: int, add_ons: AddOns) -> Sequence[Path]:
    """List the ControlNets: one for each picture, or one for them all."""
    given = add_ons.sources.given.get("control_net", [])
    found = []
    for name in names:
        if not (path := add_ons.sources.named("control_net", name)):
            raise SettingError(f"there is no ControlNet {name!r:.80}. Load it with --control-net, or see --models-dir.")
        found.append(path)
    if not found and not given:
        raise SettingError("a control picture needs a ControlNet; give one with --control-net")
    if not found and len(given) not in (1, pictures):
        raise SettingError(
            f"there are {len(given)} ControlNets and {pictures} control pictures. "
            "Give a picture for each, or name those to use with control_model."
        )
    return found or given


def _check(control: ControlPicture, type_count: int) -> None:
    if control.start >= control.end:
        raise SettingError(f"control_start is {control.start:g}, and must be below control_end, {control.end:g}")
    known = [name for name, number in CONTROL_TYPES.items() if number < type_count]
    if known and control.kind not in known:
        raise SettingError(
            f"{control.network.name} needs to know what its picture shows; give a control_type of {', '.join(known)}"
        )
