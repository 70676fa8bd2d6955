"""Settings that by their meaning do nothing in a request. They get a notice, and are not recorded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sdrt.declarations.parts import MODEL_OPTIONS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS, Settings
from sdrt.families.base import Family
from sdrt.sampling.solvers import SOLVERS

_PROMPTS = ("prompt", "negative_prompt")


def reasons(model: Family, settings: Settings, has: Mapping[str, Any]) -> dict[str, str]:
    """Say for each idle setting why it has no effect. `has` holds the arguments that others need, but no settings."""
    idle = dict.fromkeys(model.idle_settings(settings), "on this model")
    if settings.cfg_scale == 1 and model.encoders and "cfg_scale" not in idle:
        idle["negative_prompt"] = "without guidance (cfg_scale 1)"
    if not SOLVERS[settings.sampling_method].adds_noise:
        idle["sampler_rng"] = f"with {settings.sampling_method}, which adds no noise"
    if settings.hires_width or settings.hires_height:
        idle["hires_scale"] = "beside hires_width or hires_height"

    values = {**vars(settings), **has}
    declared = SETTINGS | PICTURES | MODEL_OPTIONS
    for setting in SETTINGS.values():
        if setting.needs and not values[setting.needs]:
            idle[setting.name] = f"without {setting.needs} ({declared[setting.needs].flags[0]})"
    return idle


def cleared(settings: Settings, reasons: Mapping[str, str]) -> Settings:
    """Empty the prompts that are idle, so that nothing in them is looked up or recorded."""
    empty: dict[str, Any] = {name: "" for name in _PROMPTS if name in reasons}
    return dataclasses.replace(settings, **empty)


def notices(given: Mapping[str, Any], reasons: Mapping[str, str]) -> list[str]:
    """Make a line for each idle setting that the user gave. An empty, zero or negative value asks for nothing."""
    asked = [name for name, value in given.items() if (value if isinstance(value, str) else value > 0)]
    return [f"{name} has no effect {reasons[name]}, and is ignored" for name in asked if name in reasons]
