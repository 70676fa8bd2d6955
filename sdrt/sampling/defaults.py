"""The sampler that a model's makers chose, or the nearest that sdrt has."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple


class Default(NamedTuple):
    value: Any
    source: str  # why it was chosen, as in "from its scheduler"


class Scheduler(NamedTuple):
    """A scheduler class of diffusers', in sdrt's terms."""

    method: str
    exact: bool  # `method` is this very solver
    options: str = ""  # those of `PLAIN_OPTIONS` that the class reads; it ignores the rest
    spacing: str = "linspace"  # its timestep_spacing, where the configuration has none
    extra_step: bool = False  # it spaces one timestep more than it visits


# Options that change a solver or its schedule, with the values at which they do nothing.
PLAIN_OPTIONS = {
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "use_lu_lambdas": False,
    "interpolation_type": "linear",
    "sigma_min": None,
    "sigma_max": None,
    "final_sigmas_type": "zero",
    "lambda_min_clipped": -math.inf,
    "algorithm_type": "dpmsolver++",
    "solver_order": 2,
    "solver_type": "midpoint",
    "clip_sample": False,
    "original_inference_steps": 50,
    "timestep_scaling": 10,
    "stochastic_sampling": False,
    "skip_prk_steps": True,
}
_SIGMAS = "use_karras_sigmas use_exponential_sigmas use_beta_sigmas"
_EULER = f"{_SIGMAS} interpolation_type sigma_min sigma_max final_sigmas_type"
_DPM = f"{_SIGMAS} use_lu_lambdas final_sigmas_type lambda_min_clipped algorithm_type solver_order solver_type"
DIFFUSION_SCHEDULERS = {
    "EulerDiscreteScheduler": Scheduler("euler", True, _EULER),
    "EulerAncestralDiscreteScheduler": Scheduler("euler_a", True),
    "HeunDiscreteScheduler": Scheduler("heun", True, f"{_SIGMAS} clip_sample"),
    "KDPM2DiscreteScheduler": Scheduler("dpm2", True, _SIGMAS),
    "DPMSolverMultistepScheduler": Scheduler("dpm++2m", True, _DPM, extra_step=True),
    "DDIMScheduler": Scheduler("ddim", True, spacing="leading"),
    "LCMScheduler": Scheduler("lcm", True, "clip_sample original_inference_steps timestep_scaling"),
    "DDPMScheduler": Scheduler("euler_a", False, spacing="leading"),
    "PNDMScheduler": Scheduler("pndm", True, "skip_prk_steps", spacing="leading"),
    "LMSDiscreteScheduler": Scheduler("lms", True, _SIGMAS),
    "UniPCMultistepScheduler": Scheduler("unipc", True, f"{_SIGMAS} solver_order final_sigmas_type", extra_step=True),
    "DEISMultistepScheduler": Scheduler("dpm++2m", False, _SIGMAS, extra_step=True),
    "DPMSolverSinglestepScheduler": Scheduler("dpm++2m", False, f"{_SIGMAS} algorithm_type", extra_step=True),
    "SASolverScheduler": Scheduler("dpm++2m_sde", False, _SIGMAS, extra_step=True),
    "DPMSolverSDEScheduler": Scheduler("dpm++_sde", False, _SIGMAS),
    "KDPM2AncestralDiscreteScheduler": Scheduler("dpm++2s_a", False, _SIGMAS),
    "TCDScheduler": Scheduler("tcd", True, "original_inference_steps"),
}
DIFFUSION_SCHEDULERS |= {f"Flax{name}": kind for name, kind in DIFFUSION_SCHEDULERS.items()}
DIFFUSION_SCHEDULERS |= {f"{x}ParallelScheduler": DIFFUSION_SCHEDULERS[f"{x}Scheduler"] for x in ("DDIM", "DDPM")}
FLOW_SCHEDULERS = {
    "FlowMatchEulerDiscreteScheduler": Scheduler("euler", True, f"{_SIGMAS} stochastic_sampling"),
    "MOSSImageScheduler": Scheduler("euler", True, f"{_SIGMAS} stochastic_sampling"),
    "FlowMatchHeunDiscreteScheduler": Scheduler("heun", True),
    "FlowMatchLCMScheduler": Scheduler("lcm", False),
}
_SCHEDULES_BY_OPTION = {
    "use_karras_sigmas": "karras",
    "use_exponential_sigmas": "exponential",
    "use_lu_lambdas": "exponential",
}


def preferred_sampler(config: Mapping[str, Any]) -> dict[str, Default]:
    """The sampling_method and scheduler of a diffusers scheduler's configuration; nothing if it names no class."""
    name = str(config.get("_class_name"))
    kind = DIFFUSION_SCHEDULERS.get(name) or FLOW_SCHEDULERS.get(name)
    if not kind:
        return {}
    # Each option that sdrt obeys is taken out of these, and whatever is left is named to the user.
    options = {key: config[key] for key in kind.options.split() if config.get(key) not in (None, PLAIN_OPTIONS[key])}
    method = _method(kind, options)
    schedule = _flow_schedule(options) if name in FLOW_SCHEDULERS else _schedule(kind, config, options)
    if (method, schedule) == ("ddim", "trailing"):
        method = "ddim_trailing"

    source = "from its scheduler"
    if options:
        source = f"the nearest to its {name} with " + ", ".join(f"{key}={x!r:.40}" for key, x in options.items())
    elif not kind.exact:
        source = f"the nearest to its {name}"
    chosen = {"sampling_method": method, "scheduler": schedule}
    return {setting: Default(value, source) for setting, value in chosen.items() if value}


def _method(kind: Scheduler, options: dict[str, Any]) -> str:
    if options.get("stochastic_sampling"):
        return "lcm"
    if options.get("algorithm_type") == "sde-dpmsolver++":
        del options["algorithm_type"]
        return "dpm++2m_sde"
    return "dpm++2m_sde" if options.get("algorithm_type") == "sde-dpmsolver" else kind.method


def _flow_schedule(options: Mapping[str, Any]) -> str | None:
    """diffusers spreads these between the first and last shifted sigmas, so ours of the same name are only near."""
    return next((schedule for key, schedule in _SCHEDULES_BY_OPTION.items() if key in options), None)


def _schedule(kind: Scheduler, config: Mapping[str, Any], options: dict[str, Any]) -> str | None:
    if kind.method in ("lcm", "tcd"):  # they bring their own
        return None
    spacing = config.get("timestep_spacing") or kind.spacing
    for key, schedule in _SCHEDULES_BY_OPTION.items():
        if options.pop(key, False):
            if spacing != "linspace" and not kind.extra_step:  # these classes narrow the range to the spacing's
                options["timestep_spacing"] = spacing
            return schedule
    if spacing == "trailing":
        return "trailing"
    if spacing == "leading":
        return "leading_dpm" if kind.extra_step else "leading"
    if spacing != "linspace" or kind.method in ("ddim", "pndm"):  # diffusers' DDIM strides past evenly spaced timesteps
        options["timestep_spacing"] = spacing
    return "sgm_uniform" if kind.extra_step else "discrete"
