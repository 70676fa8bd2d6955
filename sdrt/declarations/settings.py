"""What a generation is asked for, checked before any work starts."""

import dataclasses
import numbers
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sdrt.declarations import spellings
from sdrt.errors import SettingError
from sdrt.sampling.noise import GENERATORS
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.solvers import SOLVERS
from sdrt.text.emphasis import SYNTAXES

MAX_SIDE, MAX_STEPS, MAX_BATCH = 16384, 1000, 100_000
MAX_PIXELS, MAX_PROMPT = 8192 * 8192, 50_000

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/generating.md describes each."""

    prompt: str = ""
    negative_prompt: str = ""
    prompt_syntax: str = "prose"
    width: int
    height: int
    steps: int
    cfg_scale: float = 7.0
    guidance: float = 3.5
    flow_shift: float = 0  # the model's
    seed: int = 42
    batch_count: int = 1
    sampling_method: str
    scheduler: str
    clip_skip: int = -1
    strength: float = 0.75
    rng: str = "cuda"
    sampler_rng: str

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.batch_count)


_CHOICES: dict[str, Collection[str]] = {
    "prompt_syntax": SYNTAXES,
    "sampling_method": SOLVERS,
    "scheduler": SCHEDULES,
    "rng": GENERATORS,
    "sampler_rng": GENERATORS,
}
_RANGES: dict[str, tuple[float, float]] = {
    "width": (1, MAX_SIDE),
    "height": (1, MAX_SIDE),
    "steps": (1, MAX_STEPS),
    "batch_count": (1, MAX_BATCH),
    "seed": (-(2**63), 2**64 - 1),
    "cfg_scale": (-1000, 1000),
    "guidance": (-1000, 1000),
    "flow_shift": (0, 100),
    "clip_skip": (-1000, 1000),
    "strength": (0, 1),
}
TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Settings)}
PICTURES = ("init_img", "mask")


def refuse_misspelt(name: str, known: Collection[str]) -> None:
    """Raise if `name` is not among the `known`, but is a slip for one or another tool's name for a setting.

    The error says what to write. A name that is like no setting passes, for the caller to ignore or refuse.
    """
    if name not in known and (advice := spellings.advice(name, known)):
        raise SettingError(f"there is no setting {name!r:.80}. {advice}")


def check(asked: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, as plain Python values. None counts as not given."""
    for name in asked:
        if name not in TYPES:
            refuse_misspelt(name, [*TYPES, *PICTURES, "progress", "preview"])
            raise SettingError(f"there is no setting {name!r:.80}; the settings are {', '.join(TYPES)}")
    return {name: _checked(name, value) for name, value in asked.items() if value is not None}


def _checked(name: str, value: Any) -> Any:
    if name in _RANGES:
        (least, most), whole = _RANGES[name], TYPES[name] is int
        if (
            not isinstance(value, numbers.Integral if whole else numbers.Real) or not least <= value <= most  # type: ignore[operator]
        ):
            raise SettingError(f"{name} must be a {'whole ' * whole}number from {least} to {most}, got {value!r:.80}")
        return TYPES[name](value)
    if not isinstance(value, str) or value not in _CHOICES.get(name, [value]):
        wanted = f"one of {', '.join(_CHOICES[name])}" if name in _CHOICES else "a string"
        raise SettingError(f"{name} must be {wanted}; got {value!r:.80}")
    if len(value) > MAX_PROMPT:
        raise SettingError(f"{name} has {len(value):,} characters, and the limit is {MAX_PROMPT:,}; shorten it")
    return _LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)  # from bytes on the command line that are no UTF-8


def resolve(asked: Mapping[str, Any], defaults: Mapping[str, Any], size_multiple: int) -> Settings:
    """What was asked for, then the model's defaults, then ours. Sizes are rounded up to the model's multiple."""
    usual, given = check({name: value for name, value in defaults.items() if name in TYPES}), check(asked)
    if given.get("clip_skip", 1) < 1:
        del given["clip_skip"]
    values = usual | given
    if values.get("cfg_scale") == 0:  # how diffusers, and so the makers of Turbo models, say "no guidance"
        values["cfg_scale"] = 1.0
    if "scheduler" not in given:
        values["scheduler"] = SOLVERS[values["sampling_method"]].schedule or usual.get("scheduler", "discrete")
    values.setdefault("sampler_rng", values.get("rng", Settings.rng))
    if values.get("seed", 0) < 0:
        values["seed"] = secrets.randbits(31)
    for name in ("width", "height"):
        values[name] += -values[name] % size_multiple
    if values["width"] * values["height"] > MAX_PIXELS:
        raise SettingError(f"{values['width']}x{values['height']} is over the limit of {MAX_PIXELS:,} pixels")
    return Settings(**values)
