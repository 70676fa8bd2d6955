"""What is not done quite as it was asked. A setting that by its meaning does nothing is also not recorded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sdrt.declarations.parts import ADD_ONS, MODEL_OPTIONS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import GROUPS, SETTINGS, Settings
from sdrt.families.base import Family
from sdrt.pictures.inputs import Inputs, Size
from sdrt.sampling.solvers import SOLVERS

_PROMPTS = ("prompt", "negative_prompt")
_FAINT = 16  # of 255; a mask of zeros and ones is a common slip


def reasons(model: Family, settings: Settings, has: Mapping[str, Any]) -> dict[str, str]:
    """Say for each idle setting why it has no effect. `has` holds the arguments that others need, but no settings."""
    idle = dict.fromkeys(model.idle_settings(settings), "on this model")
    if not model.makes_video:
        idle |= dict.fromkeys(GROUPS["video"], "on this model")
    if settings.high_noise_steps:
        idle.setdefault("moe_boundary", "beside high_noise_steps")
    if not settings.is_guided and model.encoders and "cfg_scale" not in idle:
        idle["negative_prompt"] = "without guidance (cfg_scale 1)"
    if "negative_prompt" in idle:
        idle["guidance_rescale"] = idle["negative_prompt"]
    if not settings.adds_noise:
        idle["sampler_rng"] = f"with {settings.sampling_method}, which adds no noise"
    if SOLVERS[settings.sampling_method].eta is None:
        idle["eta"] = f"with {settings.sampling_method}"
    if settings.sigmas and (settings.hires_sigmas or not settings.hires):
        idle["scheduler"] = "beside sigmas"
    if settings.hires_sigmas:
        idle["hires_denoising_strength"] = "beside hires_sigmas"
    if settings.hires_width or settings.hires_height:
        idle["hires_scale"] = "beside hires_width or hires_height"

    values = {**vars(settings), **has}
    declared = SETTINGS | PICTURES | MODEL_OPTIONS | ADD_ONS
    for setting in SETTINGS.values():
        if setting.needs and not values[setting.needs]:
            idle[setting.name] = f"without {setting.needs} ({declared[setting.needs].flags[0]})"
        elif setting.needs in idle:
            idle[setting.name] = idle[setting.needs]
    return idle


def cleared(settings: Settings, reasons: Mapping[str, str]) -> Settings:
    """Empty the prompts and the settings for video that are idle, so that nothing acts on them."""
    empty = {name: SETTINGS[name].default for name in (*_PROMPTS, *GROUPS["video"]) if name in reasons}
    return dataclasses.replace(settings, **empty)


def notices(given: Mapping[str, Any], reasons: Mapping[str, str]) -> list[str]:
    """Make a line for each idle setting that the user gave. An empty, zero or negative value asks for nothing."""
    asked = [name for name, value in given.items() if (value if isinstance(value, str | list) else value > 0)]
    return [f"{name} has no effect {reasons[name]}, and is ignored" for name in asked if name in reasons]


def changes(given: Mapping[str, Any], settings: Settings, inputs: Inputs | None, size: Size) -> list[str]:
    """Make a line for each value that is not used as it was given. `size` is that which is painted."""
    own_size = (inputs and inputs.own_size) or size
    lines = [
        f"{name} {given.get(name, own)} is rounded up to {used}, the next that this model can make"
        for name, own, used in zip(("width", "height"), own_size, size, strict=True)
        if given.get(name, own) != used
    ]
    if 0 < given.get("video_frames", 0) < settings.video_frames:
        lines.append(
            f"video_frames {given['video_frames']} is rounded up to {settings.video_frames}, "
            "the next that this model can make"
        )
    if settings.sigmas and given.get("steps", settings.steps) != settings.steps:
        lines.append(f"steps has no effect beside sigmas, which make {settings.steps}")
    if inputs and inputs.mask and not any(inputs.mask.histogram()[_FAINT:]):
        lines.append("the mask is black or nearly so, and next to nothing is repainted; make it white where to paint")
    return lines
