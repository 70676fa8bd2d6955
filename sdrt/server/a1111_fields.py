"""From the fields and options of A1111's requests to sdrt's settings."""

from collections.abc import Mapping
from typing import Any

from PIL import Image, ImageFilter, ImageOps

from sdrt.declarations import checking
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.pictures import reading
from sdrt.pictures.inputs import check_proportions
from sdrt.sampling.solvers import SOLVERS
from sdrt.server import fields

MODEL = "sd_model_checkpoint"
CLIP_SKIP = "CLIP_stop_at_last_layers"
NOISE_SOURCE = "randn_source"
OPTIONS = (MODEL, CLIP_SKIP, NOISE_SOURCE)

_THEIR_NAMES = """
    sampler_name sampler_index batch_size eta s_noise alwayson_scripts
    override_settings override_settings_restore_afterwards force_task_id model sd_model_checkpoint resize_mode
    initial_noise_multiplier mask_blur mask_blur_x mask_blur_y inpainting_mask_invert inpainting_fill inpaint_full_res
"""
_THEIR_SETTINGS = {name: setting.a1111_field for name, setting in SETTINGS.items() if setting.a1111_field}
# As in A1111, what bears on an input picture is idle without one.
TXT2IMG = (*_THEIR_NAMES.split(), *_THEIR_SETTINGS.values(), *SETTINGS)
IMG2IMG = (*TXT2IMG, "init_images", "mask")

_GENERATORS = {"NV": "cuda", "GPU": "cuda", "CPU": "cpu"}
_STRETCH, _CROP, _FILL, _IN_LATENTS = range(4)  # resize_mode
_ORIGINAL = 1  # inpainting_fill: painting starts from what is under the mask
_MAX_BLUR = 1024


def option_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Read the options that stand for settings."""
    source = options.get(NOISE_SOURCE)
    if source is not None and str(source) not in _GENERATORS:
        raise SettingError(f"{NOISE_SOURCE} must be one of {', '.join(_GENERATORS)}; got {source!r:.80}")
    return checking.check({"clip_skip": options.get(CLIP_SKIP), "rng": _GENERATORS.get(str(source))})


def read_settings(body: Mapping[str, Any], overrides: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Read a request's settings. Its `overrides` come first, then its fields, then the server's `options`."""
    _refuse_scripts(body.get("alwayson_scripts"))
    asked = option_settings(options) | _field_settings(body) | option_settings(overrides)
    if asked.get("clip_skip") == 1:  # there, 1 leaves each model at its usual layer
        del asked["clip_skip"]
    asked |= {"sampling_method": None, "scheduler": None, **fields.sampling(body)}
    asked["batch_count"] = _count(body.get("batch_size")) * _count(asked.get("batch_count"))
    return asked


def _field_settings(body: Mapping[str, Any]) -> dict[str, Any]:
    """Read each setting under its own name or A1111's. Clients also send those of features that are off."""
    is_on = {"init_img": body.get("init_images"), "hires": fields.asks_for_hires(body)}
    asked = {}
    for name, setting in SETTINGS.items():
        value = fields.one_of(body, setting.a1111_field, name) if setting.a1111_field else body.get(name)
        if value is not None and is_on.get(setting.needs, True):
            asked[name] = value
    if is_on["hires"] and not is_on["init_img"]:  # there, one field serves for both
        asked["hires_denoising_strength"] = fields.one_of(body, "denoising_strength", "hires_denoising_strength")
    return asked


def check_noise(body: Mapping[str, Any], sampling_method: str) -> None:
    """Refuse an amount of noise other than the sampler's own. A1111 too ignores these where a sampler adds none."""
    when = f" with {sampling_method}"
    if sampling_method.startswith("ddim"):
        fields.require("eta", body.get("eta"), (0,), when)
    elif SOLVERS[sampling_method].adds_noise and sampling_method != "lcm":
        fields.require("eta", body.get("eta"), (1,), when)
        fields.require("s_noise", body.get("s_noise"), (1,), when)


def check_input_fields(body: Mapping[str, Any]) -> None:
    """Refuse the ways of starting from a picture that sdrt lacks."""
    fields.require("initial_noise_multiplier", body.get("initial_noise_multiplier"), (1,))
    fields.require("resize_mode", body.get("resize_mode"), (_CROP, _STRETCH, _FILL, _IN_LATENTS))
    if body.get("mask"):
        fields.require("inpainting_fill", body.get("inpainting_fill"), (_ORIGINAL,))
        fields.require("inpaint_full_res", body.get("inpaint_full_res"), (0,))
        fields.require("inpainting_mask_invert", body.get("inpainting_mask_invert"), (0, 1))
        _blur_radii(body)


def read_inputs(body: Mapping[str, Any], picture: Image.Image, mask: Image.Image | None) -> dict[str, Any]:
    """Decode the picture and its mask, and apply the fields that change them."""
    picture = reading.read_picture(picture, "white")
    if mask is not None:
        mask = reading.read_mask(mask)
        if body.get("inpainting_mask_invert"):
            mask = ImageOps.invert(mask)
        if any(radii := _blur_radii(body)):
            mask = mask.filter(ImageFilter.GaussianBlur(radii))

    mode = body.get("resize_mode")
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


def _blur_radii(body: Mapping[str, Any]) -> tuple[float, float]:
    """Across and down. As in A1111, mask_blur stands for both."""
    names = ("mask_blur_x", "mask_blur_y") if body.get("mask_blur") is None else ("mask_blur", "mask_blur")
    across, down = (body.get(name) or 0 for name in names)
    if not all(isinstance(radius, int | float) and 0 <= radius <= _MAX_BLUR for radius in (across, down)):
        raise SettingError(f"mask_blur must be a number of pixels from 0 to {_MAX_BLUR}")
    return across, down


def _refuse_scripts(scripts: Any) -> None:
    if not isinstance(scripts or {}, dict):
        raise SettingError("alwayson_scripts must be an object")
    for name, script in (scripts or {}).items():
        if not _is_off(script.get("args") if isinstance(script, dict) else script):
            raise SettingError(f"sdrt has no alwayson_scripts, such as {name!r:.80}. Turn it off in the client.")


def _is_off(arguments: Any) -> bool:
    """A script's arguments start with its switch, or are units that each have one."""
    if not isinstance(arguments, list) or not arguments:
        return not arguments
    return arguments[0] is False or all(isinstance(unit, dict) and unit.get("enabled") is False for unit in arguments)
