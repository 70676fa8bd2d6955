"""From the fields and options of A1111's requests to sdrt's settings."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from sdrt.declarations import checking
from sdrt.declarations.settings import SETTINGS, Settings
from sdrt.declarations.settings.inpainting import MASKED_CONTENTS
from sdrt.errors import SettingError
from sdrt.pictures import reading
from sdrt.pictures.inputs import check_proportions
from sdrt.server import fields
from sdrt.server.uploads import Upload

MODEL = "sd_model_checkpoint"
CLIP_SKIP = "CLIP_stop_at_last_layers"
NOISE_SOURCE = "randn_source"
VAE = "sd_vae"
OPTIONS = (MODEL, CLIP_SKIP, NOISE_SOURCE, VAE)

# The fields that are obeyed without standing for a setting that a picture records.
BY_ROUTE = """
    batch_size n_iter batch_count alwayson_scripts override_settings override_settings_restore_afterwards
    force_task_id model sd_model_checkpoint sd_vae init_images mask control_image ip_adapter_image control_model
    pm_id_images
""".split()  # noqa: SIM905
_THEIR_NAMES = """
    sampler_name sampler_index s_noise resize_mode initial_noise_multiplier mask_blur_x mask_blur_y inpainting_fill
"""
_THEIR_SETTINGS = {name: setting.a1111_field for name, setting in SETTINGS.items() if setting.a1111_field}
# As in A1111, what bears on an input picture is idle without one.
IMG2IMG = (*BY_ROUTE, *_THEIR_NAMES.split(), *_THEIR_SETTINGS.values(), *SETTINGS)
TXT2IMG = tuple(name for name in IMG2IMG if name not in ("init_images", "mask"))

_GENERATORS = {"NV": "cuda", "GPU": "cuda", "CPU": "cpu"}
_STRETCH, _CROP, _FILL, _IN_LATENTS = range(4)  # resize_mode


def option_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Read the options that stand for settings."""
    source = options.get(NOISE_SOURCE)
    if source is not None and str(source) not in _GENERATORS:
        raise SettingError(f"{NOISE_SOURCE} must be one of {', '.join(_GENERATORS)}; got {source!r:.80}")
    return checking.check({"clip_skip": options.get(CLIP_SKIP), "rng": _GENERATORS.get(str(source))})


def read_settings(body: Mapping[str, Any], overrides: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Read a request's settings. Its `overrides` come first, then its fields, then the server's `options`."""
    asked = option_settings(options) | _field_settings(body) | option_settings(overrides)
    if asked.get("clip_skip") == 1:  # there, 1 leaves each model at its usual layer
        del asked["clip_skip"]
    asked |= {"sampling_method": None, "scheduler": None, **fields.sampling(body)}
    if body.get("batch_size") is not None:
        asked["batch_count"] = _count(body["batch_size"]) * _count(asked.get("batch_count"))
    return asked


def _field_settings(body: Mapping[str, Any]) -> dict[str, Any]:
    """Read each setting under its own name or A1111's. Clients also send those of features that are off."""
    is_on = {"init_img": body.get("init_images"), "hires": fields.asks_for_hires(body)}
    is_on["mask"] = is_on["init_img"] and (body.get("mask") or body.get("outpaint"))
    is_on["only_masked"] = is_on["mask"]
    asked = {}
    for name, setting in SETTINGS.items():
        value = fields.one_of(body, setting.a1111_field, name) if setting.a1111_field else body.get(name)
        if value is not None and is_on.get(setting.needs, True):
            asked[name] = value
    if is_on["hires"] and not is_on["init_img"]:  # there, one field serves for both
        asked["hires_denoising_strength"] = fields.one_of(body, "denoising_strength", "hires_denoising_strength")
    return asked | (_mask_settings(body) if is_on["mask"] else {})


def check_noise(body: Mapping[str, Any], settings: Settings) -> None:
    """Refuse louder or softer noise than the sampler's own. A1111 too ignores this where a sampler adds none."""
    if settings.adds_noise and settings.sampling_method != "lcm":
        fields.require("s_noise", body.get("s_noise"), (1,), f" with {settings.sampling_method}")


def check_input_fields(body: Mapping[str, Any]) -> None:
    """Refuse the ways of starting from a picture that sdrt lacks."""
    fields.require("initial_noise_multiplier", body.get("initial_noise_multiplier"), (1,))
    fields.require("resize_mode", body.get("resize_mode"), (_CROP, _STRETCH, _FILL, _IN_LATENTS))


def read_inputs(body: Mapping[str, Any], source: Upload, painted: Upload | None, _: object) -> dict[str, Any]:
    """Decode the picture and its mask, and resize them as the request says. Any model gets the same."""
    picture = reading.read_picture(source.open(), "white")
    mask = reading.read_mask(painted.open()) if painted else None
    is_fitted_whole = not body.get("outpaint") and not (
        mask and (body.get("inpaint_full_res") or body.get("only_masked"))
    )
    mode = body.get("resize_mode") if is_fitted_whole else _CROP
    size = (body.get("width") or picture.width, body.get("height") or picture.height)
    same_shape = size[0] * picture.height == size[1] * picture.width
    if (mode == _FILL and not same_shape) or (mode == _IN_LATENTS and size != picture.size):
        fields.require("resize_mode", mode, (_CROP,), " for a picture of another size")
    if mode == _STRETCH and not same_shape:
        if mask is not None:
            check_proportions(mask.size, picture.size)
            mask = mask.resize(size, Image.Resampling.BOX)
        picture = picture.resize(size, Image.Resampling.LANCZOS)
    return {"init_img": picture, "mask": mask}


def _count(value: Any) -> int:
    return checking.check({"batch_count": value}).get("batch_count", 1)


def _mask_settings(body: Mapping[str, Any]) -> dict[str, Any]:
    """As in A1111, mask_blur stands for both mask_blur_x and mask_blur_y."""
    asked: dict[str, Any] = {}
    if body.get("mask_blur") is None and (body.get("mask_blur_x") or body.get("mask_blur_y")):
        asked["mask_blur"] = [body.get("mask_blur_x") or 0, body.get("mask_blur_y") or 0]
    if (fill := body.get("inpainting_fill")) is not None:
        fields.require("inpainting_fill", fill, (1, 0, 2, 3))
        asked["masked_content"] = MASKED_CONTENTS[int(fill)] if fill in (0, 2, 3) else None
    return asked
