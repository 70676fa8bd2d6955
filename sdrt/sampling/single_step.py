"""Solvers that keep nothing from earlier steps."""

import math

import numpy as np

from sdrt.sampling.denoiser import GuidedDenoiser
from sdrt.sampling.levels import FlowLevels
from sdrt.sampling.noise import Array
from sdrt.sampling.schedules import Step
from sdrt.sampling.stepping import SolverState, add_noise, ancestral_sigma, ancestral_step, keep_noise, phi2


def euler(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Euler's method: Karras and others, 2022, algorithm 2, without churn."""
    return keep_noise(denoise(x, step.sigma), x, step.next_sigma / step.sigma)


def euler_ancestral(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Euler's method, with fresh noise in each step."""
    return ancestral_step(denoise.levels, denoise(x, step.sigma), x, step, state)


def euler_cfg_pp(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """CFG++, Chung and others, 2024: the guided clean estimate gets the noise that the negative prompt sees."""
    levels = denoise.levels
    clean = denoise(x, step.sigma)
    noise = (x - denoise.negative_estimate() * levels.signal(step.sigma)) / step.sigma
    low = ancestral_sigma(levels, step, state.eta)
    return add_noise(levels, clean * levels.signal(low) + noise * low, low, step.next_sigma, state.noise)


def heun(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Follow the mean of the slopes at both ends of an Euler step: Karras and others, 2022, algorithm 1."""
    return heun_from(denoise(x, step.sigma), denoise, x, step)


def heun_from(clean: Array, denoise: GuidedDenoiser, x: Array, step: Step) -> Array:
    """Finish a step of Heun's method, given the clean estimate at its start."""
    guess = keep_noise(clean, x, step.next_sigma / step.sigma)
    if not step.next_sigma:
        return guess
    first_slope = (x - clean) / step.sigma
    second_slope = (guess - denoise(guess, step.next_sigma)) / step.next_sigma
    return x + (first_slope + second_slope) * ((step.next_sigma - step.sigma) / 2)


def dpm2(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Follow the slope halfway there in log(sigma): DPM-Solver-2, Lu and others, 2022."""
    middle_sigma = math.sqrt(step.sigma * step.next_sigma)
    middle = keep_noise(denoise(x, step.sigma), x, middle_sigma / step.sigma)
    if not step.next_sigma:
        return middle
    middle_noise = middle - denoise(middle, middle_sigma)
    return x + middle_noise * ((step.next_sigma - step.sigma) / middle_sigma)


def _estimate_halfway(denoise: GuidedDenoiser, clean: Array, x: Array, sigma: float, low: float) -> Array:
    """Estimate the clean sample again, halfway down to `low` in log(sigma)."""
    middle_sigma = math.sqrt(sigma * low)
    return denoise(keep_noise(clean, x, middle_sigma / sigma), middle_sigma)


def dpmpp_2s_ancestral(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """DPM-Solver++(2S): as `euler_ancestral`, with the clean estimate from halfway down."""
    clean = denoise(x, step.sigma)
    if step.next_sigma:
        clean = _estimate_halfway(denoise, clean, x, step.sigma, ancestral_sigma(denoise.levels, step, state.eta))
    return ancestral_step(denoise.levels, clean, x, step, state)


def dpmpp_sde(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """As `dpmpp_2s_ancestral`, with noise halfway too, and all of it from one Brownian motion."""
    tree = state.brownian_tree()
    clean = denoise(x, step.sigma)
    if not step.next_sigma:
        return clean

    def towards(clean: Array, sigma: float) -> Array:
        noisy = SolverState(lambda: tree.noise(step.sigma, sigma), state.eta)
        return ancestral_step(denoise.levels, clean, x, step._replace(next_sigma=sigma), noisy)

    middle_sigma = math.sqrt(step.sigma * step.next_sigma)
    return towards(denoise(towards(clean, middle_sigma), middle_sigma), step.next_sigma)


def res_2s(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """The refined exponential solver of second order: Zhang, Song and Chen, 2023."""
    clean = denoise(x, step.sigma)
    if not step.next_sigma:
        return clean
    low = ancestral_sigma(denoise.levels, step, state.eta)
    length = math.log(step.sigma / low)
    halfway = _estimate_halfway(denoise, clean, x, step.sigma, low)
    x = keep_noise(clean, x, low / step.sigma) + (halfway - clean) * (2 * length * phi2(-length))
    return add_noise(denoise.levels, x, low, step.next_sigma, state.noise)


def lcm(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Jump to the clean estimate, and add all of the next level's noise afresh: Luo and others, 2023."""
    return add_noise(denoise.levels, denoise(x, step.sigma), 0, step.next_sigma, state.noise)


def tcd(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Jump to 1 - eta times the next timestep, and add noise back: Zheng and others, 2024."""
    levels = denoise.levels
    clean = denoise(x, step.sigma)
    if not step.next_sigma:  # as in diffusers, it ends at the first timestep
        lowest = float(levels.sigmas[0])
        return keep_noise(clean, x, lowest / step.sigma) / levels.deviation(lowest)
    low = step.next_sigma
    if state.eta:
        timestep = round(float(np.interp(low, levels.sigmas, np.arange(len(levels.sigmas)))))
        low = min(low, float(levels.sigmas[math.floor((1 - state.eta) * timestep)]))
    return add_noise(levels, keep_noise(clean, x, low / step.sigma), low, step.next_sigma, state.noise)


def ddim_target(denoise: GuidedDenoiser, step: Step) -> tuple[Step, float]:
    """Return the step that DDIM aims along, and the factor by which the network's input then carries over as it is."""
    levels = denoise.levels
    target = step.next_sigma if isinstance(levels, FlowLevels) else step.ddim_sigma
    return step._replace(next_sigma=target), levels.deviation(step.next_sigma) / levels.deviation(target)


def ddim(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """DDIM: Song, Meng and Ermon, 2021. It alone clips the clean estimate, as in diffusers."""
    aimed, rescale = ddim_target(denoise, step)
    low = ancestral_sigma(denoise.levels, aimed, state.eta)
    clean = denoise(x, step.sigma)
    x = denoise.clipped(clean) + (x - clean) * (low / step.sigma)
    return add_noise(denoise.levels, x, low, aimed.next_sigma, state.noise) * rescale
