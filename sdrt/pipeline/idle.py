"""Settings that by their meaning do nothing in a request. They get a notice, and are not recorded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sdrt.declarations.settings import Settings
from sdrt.families.base import Family
from sdrt.sampling.solvers import SOLVERS

_PROMPTS = ("prompt", "negative_prompt")


def reasons(model: Family, settings: Settings, has_picture: bool) -> dict[str, str]:
    """For each idle setting, why it has no effect."""
    found = dict.fromkeys(model.idle_settings(settings), "on this model")
    if "negative_prompt" in found and "cfg_scale" not in found and settings.cfg_scale == 1:
        found["negative_prompt"] = "without guidance (cfg_scale 1)"
    if not has_picture:
        found["strength"] = "without a picture to start from (init_img, -i)"
    if not SOLVERS[settings.sampling_method].adds_noise:
        found["sampler_rng"] = f"with {settings.sampling_method}, which adds no noise"
    return found


def cleared(settings: Settings, reasons: Mapping[str, str]) -> Settings:
    """Empty the prompts that are idle, so that nothing in them is looked up or recorded."""
    empty: dict[str, Any] = {name: "" for name in _PROMPTS if name in reasons}
    return dataclasses.replace(settings, **empty)


def notices(given: Mapping[str, Any], reasons: Mapping[str, str]) -> list[str]:
    """A line for each idle setting that the user gave. An empty, zero or negative value asks for nothing."""
    asked = [name for name, value in given.items() if (value if isinstance(value, str) else value > 0)]
    return [f"{name} has no effect {reasons[name]}, and is ignored" for name in asked if name in reasons]
