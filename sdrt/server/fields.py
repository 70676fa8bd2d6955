"""The rule for a request's fields: each is honoured, known to be harmless, or refused if it would change the picture.

A field that no tool is known to have, and that is like no setting, is ignored, and the reply says so.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sdrt.declarations import checking
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.pictures import a1111
from sdrt.sampling.solvers import SOLVERS

_OFF = (0,)
NO_FILE = ("Automatic", "automatic", "auto", "None", "none")

# Features that sdrt lacks, with the values that ask for none of each. An empty value never asks for anything.
_LACKING: dict[str, tuple[Any, ...]] = {
    # A1111's and its forks'
    **dict.fromkeys(["restore_faces", "disable_extra_networks", "detailer_enabled"], _OFF),
    **dict.fromkeys(["s_churn", "s_min_uncond", "token_merging_ratio"], _OFF),
    **dict.fromkeys(["pag_scale"], _OFF),
    **dict.fromkeys(["seed_resize_from_w", "seed_resize_from_h"], (0, -1)),
    **dict.fromkeys(["refiner_checkpoint", "script_name"], NO_FILE),
    **dict.fromkeys(["styles", "controlnet_units", "firstpass_image", "latent_mask", "infotext", "extra_images"], ()),
    "ddim_discretize": ("uniform",),
    # Other servers'
    "face_restoration": _OFF,
    # OpenAI's
    "background": ("auto", "opaque"),
    "quality": ("auto", "standard"),
    "style": ("vivid",),
    "input_fidelity": ("low",),
    "frame_count": (1,),
    **dict.fromkeys(["stream", "partial_images"], _OFF),  # outside its routes
    **dict.fromkeys(["svg", "markup", "complexity", "previous_request_id", "encrypted_edit_state"], ()),
}
# The same for hires fix. While that is off, all its fields are harmless.
_HIRES_PREFIXES = ("hr_", "firstphase_")
_LACKING_FOR_HIRES: dict[str, tuple[Any, ...]] = {
    "hr_checkpoint_name": ("Use same checkpoint",),
    "hr_sampler_name": ("Use same sampler",),
    "hr_scheduler": ("Use same scheduler",),
    "hr_additional_modules": (["Use same choices"],),
    **dict.fromkeys(["hr_prompt", "hr_negative_prompt", "hr_cfg", "hr_distilled_cfg"], ()),
    **dict.fromkeys(["firstphase_width", "firstphase_height"], _OFF),
}
# These change no picture, or do so only together with one of the above.
_HARMLESS = """
    seed_enable_extras s_tmin s_tmax script_args
    image_cfg_scale mask_round include_init_images send_images save_images comments
    do_not_save_samples do_not_save_grid url auth user safety_identifier moderation store frame_duration_ms
"""
# Those that stand for a setting, other than by its own name and its a1111_field.
_FURTHER_FIELDS = {
    "sampling_method": "sampler_name sampler_index",
    "mask_blur": "mask_blur_x mask_blur_y",
    "init_img": "resize_mode initial_noise_multiplier",
    "mask": "inpainting_fill",
    "hires": " ".join(["denoising_strength", *_LACKING_FOR_HIRES]),
    "sampler_rng": "s_noise",
}
_PICTURES = ("init_images", "init_img", "image", "images", "mask", "ref_images")

# The same for A1111's options.
_LACKING_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["sd_unet", "sd_lora", "sd_hypernetwork"], NO_FILE),
    **dict.fromkeys(["face_restoration", "tiling", "img2img_color_correction", "img2img_fix_steps"], _OFF),
    **dict.fromkeys(["eta_noise_seed_delta", "eta_ddim", "s_churn", "s_min_uncond", "skip_early_cond"], _OFF),
    **dict.fromkeys(["sigma_min", "sigma_max", "rho", "always_discard_next_to_last_sigma"], _OFF),
    **dict.fromkeys(["token_merging_ratio", "token_merging_ratio_img2img", "img2img_extra_noise"], _OFF),
    **dict.fromkeys(["sdxl_crop_top", "sdxl_crop_left", "sdxl_clip_l_skip", "sgm_noise_multiplier"], _OFF),
    **dict.fromkeys(["pad_cond_uncond", "pad_cond_uncond_v0", "use_old_emphasis_implementation"], _OFF),
    **dict.fromkeys(["use_old_karras_scheduler_sigmas", "use_old_scheduling", "enable_quantization"], _OFF),
    **dict.fromkeys(["eta_ancestral", "s_noise", "initial_noise_multiplier", "inpainting_mask_weight"], (1,)),
    **dict.fromkeys(["sd_vae_encode_method", "sd_vae_decode_method"], ("Full",)),
    "forge_additional_modules": (),
    "emphasis": ("Original",),
    "k_sched_type": ("Automatic",),
    "sd_noise_schedule": ("Default",),
}


@dataclass(frozen=True)
class Fields:
    """The fields of one kind of object, other than those that a route honours."""

    lacking: Mapping[str, tuple[Any, ...]]
    harmless: Collection[str]
    misplaced: Mapping[str, str]  # what belongs elsewhere, and where

    def check(self, body: Mapping[str, Any], honoured: Collection[str]) -> list[str]:
        """Raise for a field that would change the picture and is not `honoured`. Returns warnings of unknown ones."""
        if len(body) > 1000:
            raise SettingError("an object of a request may have 1,000 fields; send only those that matter")
        warnings = []
        for name, value in body.items():
            if name in honoured or name in self.harmless or is_empty(value):
                continue
            if name.startswith(_HIRES_PREFIXES) and not asks_for_hires(body):
                continue
            if name in self.lacking:
                require(name, value, self.lacking[name])
            elif name in self.misplaced:
                raise SettingError(f"{name} is not read here. {self.misplaced[name]}")
            else:
                checking.refuse_misspelt(name, [*honoured, *self.lacking])
                warnings.append(f"the field {name!r:.80} is unknown, and was ignored")
        return warnings


def ignored(body: Mapping[str, Any], used: Collection[str], by_route: Collection[str]) -> list[str]:
    """Name the fields that had no effect. `used` are the settings that had one, and `by_route` other such fields."""
    names = {*by_route, *_LACKING, *used, *(SETTINGS[name].a1111_field for name in used if name in SETTINGS)}
    names |= {field for name in used for field in _FURTHER_FIELDS.get(name, "").split()}
    return [name for name, value in body.items() if name not in names and not is_empty(value) and value != 0]


REQUEST = Fields(
    _LACKING | _LACKING_FOR_HIRES,
    _HARMLESS.split(),
    dict.fromkeys(_PICTURES, "Send pictures to img2img as init_images and mask, or to edits as files of a form."),
)
OPTIONS = Fields(
    _LACKING_OPTIONS,
    ["sdrt_defaults", "s_tmin", "s_tmax"],
    dict.fromkeys(SETTINGS, "Give it at the top level of a request for a picture."),
)


def is_empty(value: Any) -> bool:
    return value is None or value is False or value in ("", [], [""], {})


def asks_for_hires(body: Mapping[str, Any]) -> bool:
    return checking.check({"hires": one_of(body, "enable_hr", "hires")}).get("hires", False)


def require(name: str, value: Any, allowed: tuple[Any, ...], when: str = "") -> None:
    """Raise unless a field is empty or has one of the `allowed` values, which are what sdrt does anyway."""
    if is_empty(value) or value in allowed:
        return
    remedy = f"Leave it out, or set it to {allowed[0]!r}." if allowed and value is not True else "Turn it off."
    raise SettingError(f"sdrt has no {name} of {value!r:.80}{when}, and would make another picture. {remedy}")


def one_of(body: Mapping[str, Any], *names: str) -> Any:
    """Read a setting that has several names. None if it is not given."""
    given = [name for name in names if body.get(name) not in (None, "")]
    for name in given[1:]:
        if body[name] != body[given[0]]:
            raise SettingError(f"{given[0]} and {name} are one setting, but they differ. Give only one.")
    return body[given[0]] if given else None


def sampling(body: Mapping[str, Any]) -> dict[str, str]:
    """Read the sampler and its schedule. A sampler under A1111's name brings A1111's schedule, as it does there."""
    sampler = one_of(body, "sampler_name", "sampling_method") or body.get("sampler_index")
    usual = "" if str(sampler) in SOLVERS else "Automatic"
    return a1111.sampling(sampler, body.get("scheduler") or usual)


def choice(body: Mapping[str, Any], name: str, *choices: str) -> str:
    """The first of the `choices` is the default."""
    value = str(body.get(name) or choices[0]).lower()
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}; got {value!r:.80}")
    return value


def whole_number(body: Mapping[str, Any], name: str, most: int) -> int | None:
    value = body.get(name)
    if value is not None and (not isinstance(value, int) or not 0 <= value <= most):
        raise SettingError(f"{name} must be a whole number from 0 to {most}; got {value!r:.80}")
    return value
