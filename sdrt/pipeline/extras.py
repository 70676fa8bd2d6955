"""Which add-ons a request uses, and what its picture records of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.pictures.reading import read_picture
from sdrt.pictures.references import listed
from sdrt.pipeline.add_ons import AddOns, AddOnSources
from sdrt.pipeline.arguments import PREVIEW_METHODS
from sdrt.pipeline.controls import ControlPicture
from sdrt.pipeline.recording import name_of
from sdrt.sampling.upscalers import UPSCALERS

MAX_PORTRAITS = 16


class Extras(NamedTuple):
    """The files of the add-ons that have a bearing on a picture, each under its argument's name."""

    control_net: Sequence[Path] = ()
    ip_adapter: Path | None = None
    clip_vision: Path | None = None
    taesd: Path | None = None
    upscale_model: Path | None = None
    hires_upscaler: Path | None = None
    ad_model: Path | None = None
    photo_maker: Path | None = None
    pm_id_embed_path: Path | None = None
    pulid_weights: Path | None = None
    pulid_id_embedding: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [*self.control_net, *filter(None, self[1:])]

    def recorded(self) -> dict[str, Any]:
        names: dict[str, Any] = {kind: name_of(path) for kind, path in self._asdict().items() if isinstance(path, Path)}
        if self.control_net:
            names["control_net"] = list(map(name_of, self.control_net))
        return names

    def notices(self, sources: AddOnSources) -> list[str]:
        """Point out the add-ons that were loaded, and lack their picture."""
        needs = {"control_net": "control_image", "ip_adapter": "ip_adapter_image", "photo_maker": "pm_id_images"}
        unused = [kind for kind in needs if sources.one(kind) and not getattr(self, kind)]
        return [f"{kind} has no effect without {needs[kind]}, and is ignored" for kind in unused]


def choose_extras(
    call: Mapping[str, Any], settings: Settings, controls: Sequence[ControlPicture], add_ons: AddOns
) -> Extras:
    sources = add_ons.sources
    has_image_prompt = "ip_adapter_image" in call
    if has_image_prompt and not sources.one("ip_adapter"):
        raise SettingError("ip_adapter_image needs an IP-Adapter; give one with --ip-adapter and --clip_vision")
    has_portraits = bool(listed(call.get("pm_id_images")))
    is_decoded = call.get("output_type") != "latent"
    return Extras(
        control_net=[control.network for control in controls],
        ip_adapter=sources.one("ip_adapter") if has_image_prompt else None,
        clip_vision=sources.one("clip_vision") if has_image_prompt else None,
        taesd=None if sources.taesd_preview_only else sources.one("taesd"),
        upscale_model=sources.one("upscale_model") if settings.upscale_repeats and is_decoded else None,
        hires_upscaler=_hires_upscaler(settings, add_ons),
        ad_model=sources.one("ad_model") if is_decoded else None,
        photo_maker=sources.one("photo_maker") if has_portraits else None,
        pm_id_embed_path=sources.one("pm_id_embed_path") if has_portraits else None,
        pulid_weights=sources.one("pulid_weights"),
        pulid_id_embedding=sources.one("pulid_id_embedding"),
    )


def read_portraits(call: Mapping[str, Any], add_ons: AddOns) -> list[Image.Image]:
    """Read PhotoMaker's pictures, if there are any."""
    sources = listed(call.get("pm_id_images"))
    if not sources:
        return []
    if not add_ons.sources.one("photo_maker"):
        raise SettingError("pm_id_images needs PhotoMaker; give it with --photo-maker")
    if len(sources) > MAX_PORTRAITS:
        raise SettingError(
            f"PhotoMaker takes up to {MAX_PORTRAITS} pictures, and there are {len(sources)}. Give fewer."
        )
    if "prompt_embeds" in call:
        raise SettingError("PhotoMaker encodes the prompt together with its pictures; give the prompt as text")
    if add_ons.photo_maker().network.qformer_perceiver:
        faces = len(add_ons.face_embeddings()) if add_ons.sources.one("pm_id_embed_path") else 0
        if faces != len(sources):
            raise SettingError(
                f"PhotoMaker 2 needs an embedding of each picture's face, and has {faces} for {len(sources)} pictures. "
                "Give the id_embeds.bin of these pictures with --pm-id-embed-path."
            )
    return [read_picture(source, "white") for source in sources]


def _hires_upscaler(settings: Settings, add_ons: AddOns) -> Path | None:
    name = settings.hires_upscaler
    if not settings.hires or name in UPSCALERS:
        return None
    if not (path := add_ons.sources.named("upscale_model", name)):
        raise SettingError(
            f"hires_upscaler must be one of {', '.join(UPSCALERS)}, or the name of an upscaler in "
            f"--hires-upscalers-dir or --models-dir; got {name!r:.80}"
        )
    add_ons.upscaler(path)
    return path


def preview_method(call: Mapping[str, Any], sources: AddOnSources) -> str:
    """Say how previews are made. Empty if there are none."""
    method = call.get("preview_method") or ("tae" if sources.one("taesd") else "proj")
    if not isinstance(method, str) or method not in PREVIEW_METHODS:
        raise SettingError(f"preview_method must be one of {', '.join(PREVIEW_METHODS)}; got {method!r:.80}")
    if method == "tae" and not sources.one("taesd"):
        raise SettingError("a preview by tae needs a tiny VAE; give one with --taesd")
    interval = call.get("preview_interval", 1)
    if not isinstance(interval, int) or interval < 1:
        raise SettingError(f"preview_interval must be a whole number of steps, from 1; got {interval!r:.80}")
    return method if "preview" in call else ""
