"""Solvers, which other tools call samplers. Each takes the sample one step, from `sigma` to `next_sigma`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sdrt.sampling.denoiser import GuidedDenoiser
from sdrt.sampling.levels import FlowLevels, Levels
from sdrt.sampling.noise import Array
from sdrt.sampling.schedules import Step


class Estimate(NamedTuple):
    clean: Array
    sigma: float


@dataclass
class SolverState:
    """What a solver keeps from step to step."""

    noise: Callable[[], Array]  # draws a fresh batch
    previous: Estimate | None = None


def _keep_noise(clean: Array, x: Array, ratio: float) -> Array:
    """Move the sample towards the clean estimate, keeping `ratio` of its noise."""
    return clean + (x - clean) * ratio


def _ancestral_step(levels: Levels, clean: Array, x: Array, step: Step, state: SolverState) -> Array:
    """Step below the next level, and add fresh noise back up to it."""
    if not step.next_sigma:
        return clean
    sigma_down = step.next_sigma**2 / step.sigma
    signal_ratio = levels.signal(step.next_sigma) / levels.signal(sigma_down)
    sigma_up = math.sqrt(step.next_sigma**2 - (sigma_down * signal_ratio) ** 2)
    return _keep_noise(clean, x, sigma_down / step.sigma) * signal_ratio + state.noise() * sigma_up


def _extrapolated(clean: Array, step: Step, state: SolverState) -> Array:
    """Carry the clean estimate half a step on, along its trend in log(sigma) since the step before."""
    previous = state.previous
    state.previous = Estimate(clean, step.sigma)
    if previous is None or not step.next_sigma:
        return clean
    this_length = math.log(step.sigma / step.next_sigma)
    previous_length = math.log(previous.sigma / step.sigma)
    return clean + (clean - previous.clean) * (this_length / (2 * previous_length))


def euler(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Euler's method: Karras and others, 2022, algorithm 2, without churn."""
    return _keep_noise(denoise(x, step.sigma), x, step.next_sigma / step.sigma)


def euler_ancestral(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Euler's method, with fresh noise in each step."""
    return _ancestral_step(denoise.levels, denoise(x, step.sigma), x, step, state)


def heun(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Follow the mean of the slopes at both ends of an Euler step: Karras and others, 2022, algorithm 1."""
    clean = denoise(x, step.sigma)
    guess = _keep_noise(clean, x, step.next_sigma / step.sigma)
    if not step.next_sigma:
        return guess
    first_slope = (x - clean) / step.sigma
    second_slope = (guess - denoise(guess, step.next_sigma)) / step.next_sigma
    return x + (first_slope + second_slope) * ((step.next_sigma - step.sigma) / 2)


def dpm2(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Follow the slope halfway there in log(sigma): DPM-Solver-2, Lu and others, 2022."""
    middle_sigma = math.sqrt(step.sigma * step.next_sigma)
    middle = _keep_noise(denoise(x, step.sigma), x, middle_sigma / step.sigma)
    if not step.next_sigma:
        return middle
    middle_noise = middle - denoise(middle, middle_sigma)
    return x + middle_noise * ((step.next_sigma - step.sigma) / middle_sigma)


def dpmpp_2s_ancestral(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """DPM-Solver++(2S): as `euler_ancestral`, with the clean estimate from halfway down."""
    clean = denoise(x, step.sigma)
    if step.next_sigma:
        halfway = _keep_noise(clean, x, step.next_sigma / step.sigma)
        clean = denoise(halfway, step.next_sigma)
    return _ancestral_step(denoise.levels, clean, x, step, state)


def dpmpp_2m(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """DPM-Solver++(2M), Lu and others, 2022."""
    clean = _extrapolated(denoise(x, step.sigma), step, state)
    return _keep_noise(clean, x, step.next_sigma / step.sigma)


def dpmpp_2m_sde(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Its stochastic form, with the midpoint rule. Each step's noise is a fresh draw, not part of a Brownian tree."""
    clean = _extrapolated(denoise(x, step.sigma), step, state)
    return _ancestral_step(denoise.levels, clean, x, step, state)


def lcm(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Jump to the clean estimate, and add all of the next level's noise afresh: Luo and others, 2023."""
    clean = denoise(x, step.sigma)
    if not step.next_sigma:
        return clean
    return clean * denoise.levels.signal(step.next_sigma) + state.noise() * step.next_sigma


def ddim(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """DDIM with eta 0: Song, Meng and Ermon, 2021. It alone clips the clean estimate, as in diffusers."""
    levels = denoise.levels
    target_sigma = step.next_sigma if isinstance(levels, FlowLevels) else step.ddim_sigma
    clean = denoise(x, step.sigma)
    x = denoise.clipped(clean) + (x - clean) * (target_sigma / step.sigma)
    rescale = levels.deviation(step.next_sigma) / levels.deviation(target_sigma)
    return x * rescale  # so that the network's input carries over as it is


class Solver(NamedTuple):
    step: Callable[[GuidedDenoiser, Array, Step, SolverState], Array]
    a1111_name: str = ""  # where several have one name, it is read as the first of them
    a1111_schedule: str = ""  # what "Automatic" means there, if not the model's schedule
    schedule: str = ""  # the one that it was made for
    unit_start: bool = False  # it starts from what the network sees as pure noise, and not from sigma times that
    adds_noise: bool = False  # it draws noise as it goes


SOLVERS = {
    "euler": Solver(euler, "Euler"),
    "euler_a": Solver(euler_ancestral, "Euler a", adds_noise=True),
    "heun": Solver(heun, "Heun"),
    "dpm2": Solver(dpm2, "DPM2", "karras"),
    "dpm++2m": Solver(dpmpp_2m, "DPM++ 2M", "karras"),
    "dpm++2s_a": Solver(dpmpp_2s_ancestral, "DPM++ 2S a", "karras", adds_noise=True),
    "dpm++2m_sde": Solver(dpmpp_2m_sde, "DPM++ 2M SDE", "exponential", adds_noise=True),
    "lcm": Solver(lcm, "LCM", schedule="lcm", unit_start=True, adds_noise=True),
    "ddim_trailing": Solver(ddim, "DDIM", schedule="trailing", unit_start=True),
    "ddim": Solver(ddim, "DDIM", unit_start=True),
}
