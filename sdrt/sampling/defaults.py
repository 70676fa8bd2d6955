"""The sampler that a model's makers chose, as far as we have it."""

from collections.abc import Mapping
from typing import Any

_METHODS = {
    "EulerDiscreteScheduler": "euler",
    "HeunDiscreteScheduler": "heun",
    "KDPM2DiscreteScheduler": "dpm2",
    "DPMSolverMultistepScheduler": "dpm++2m",
    "LCMScheduler": "lcm",
    "DDIMScheduler": "ddim_trailing",
}


def sampler_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """From the configuration of a diffusers scheduler."""
    defaults: dict[str, Any] = {"sampling_method": _METHODS.get(str(config.get("_class_name")), "euler_a")}
    if config.get("use_karras_sigmas"):
        defaults["scheduler"] = "karras"
    elif config.get("timestep_spacing") == "trailing":
        defaults["scheduler"] = "trailing"
    if defaults["sampling_method"] == "lcm":
        defaults |= {"steps": 4, "cfg_scale": 1}
    return defaults
