"""Solvers. Each yields the sample after every step, so that its caller owns progress and can stop."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sdrt.sampling.levels import FlowLevels, Levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.sampling.schedules import Step

Noise = Callable[[], Array]


def _towards(clean: Array, x: Array, ratio: float) -> Array:
    """Keep `ratio` of the noise."""
    return clean + (x - clean) * ratio


def _ancestral(levels: Levels, clean: Array, x: Array, sigma: float, next_sigma: float, noise: Noise) -> Array:
    """Step below the next level, and add fresh noise back up to it."""
    if not next_sigma:
        return clean
    below = next_sigma**2 / sigma
    kept = levels.signal(next_sigma) / levels.signal(below)
    return _towards(clean, x, below / sigma) * kept + noise() * math.sqrt(next_sigma**2 - (below * kept) ** 2)


def _extrapolated(denoise: Denoiser) -> Callable[[Array, float, float], Array]:
    """The clean estimate, carried half a step on along its trend in log(sigma) since the last call."""
    earlier: list[tuple[Array, float]] = []

    def estimate(x: Array, sigma: float, next_sigma: float) -> Array:
        clean = aim = denoise(x, sigma)
        if earlier and next_sigma:
            before, before_sigma = earlier.pop()
            aim = clean + (clean - before) * (math.log(sigma / next_sigma) / (2 * math.log(before_sigma / sigma)))
        earlier.append((clean, sigma))
        return aim

    return estimate


def euler(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Karras and others, 2022, algorithm 2, without churn."""
    for sigma, next_sigma, _ in steps:
        yield (x := _towards(denoise(x, sigma), x, next_sigma / sigma))


def euler_ancestral(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Euler's method, with fresh noise in each step."""
    for sigma, next_sigma, _ in steps:
        yield (x := _ancestral(denoise.levels, denoise(x, sigma), x, sigma, next_sigma, noise))


def heun(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Karras and others, 2022, algorithm 1: the mean of the slopes at both ends of an Euler step."""
    for sigma, next_sigma, _ in steps:
        clean = denoise(x, sigma)
        guess = _towards(clean, x, next_sigma / sigma)
        if next_sigma:
            slopes = (x - clean) / sigma + (guess - denoise(guess, next_sigma)) / next_sigma
            guess = x + slopes * ((next_sigma - sigma) / 2)
        yield (x := guess)


def dpm2(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """DPM-Solver-2, Lu and others, 2022: the slope halfway there in log(sigma)."""
    for sigma, next_sigma, _ in steps:
        middle = math.sqrt(sigma * next_sigma)
        guess = _towards(denoise(x, sigma), x, middle / sigma)
        yield (x := x + (guess - denoise(guess, middle)) * ((next_sigma - sigma) / middle) if next_sigma else guess)


def dpmpp_2s_ancestral(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """DPM-Solver++(2S): as `euler_ancestral`, with the clean estimate from halfway down."""
    for sigma, next_sigma, _ in steps:
        ratio, clean = next_sigma / sigma, denoise(x, sigma)
        if next_sigma:
            clean = denoise(_towards(clean, x, ratio), next_sigma)
        yield (x := _ancestral(denoise.levels, clean, x, sigma, next_sigma, noise))


def lcm(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Luo and others, 2023: jumps to the clean estimate, and adds all of the next level's noise afresh."""
    for sigma, next_sigma, _ in steps:
        x = denoise(x, sigma)
        yield (x := x * denoise.levels.signal(next_sigma) + noise() * next_sigma if next_sigma else x)


def dpmpp_2m(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """DPM-Solver++(2M), Lu and others, 2022."""
    estimate = _extrapolated(denoise)
    for sigma, next_sigma, _ in steps:
        yield (x := _towards(estimate(x, sigma, next_sigma), x, next_sigma / sigma))


def dpmpp_2m_sde(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Its stochastic form, with the midpoint rule. Each step's noise is a fresh draw, not part of a Brownian tree."""
    estimate = _extrapolated(denoise)
    for sigma, next_sigma, _ in steps:
        yield (x := _ancestral(denoise.levels, estimate(x, sigma, next_sigma), x, sigma, next_sigma, noise))


def ddim(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Song, Meng and Ermon, 2021, with eta 0. It alone clips the clean estimate, as in diffusers."""
    deviation = denoise.levels.deviation
    for sigma, next_sigma, aim in steps:
        clean, aim = denoise(x, sigma), next_sigma if isinstance(denoise.levels, FlowLevels) else aim
        x = denoise.clipped(clean) + (x - clean) * (aim / sigma)
        yield (x := x * (deviation(next_sigma) / deviation(aim)))  # the network's input carries over as it is


class Solver(NamedTuple):
    run: Callable[[Denoiser, Array, Sequence[Step], Noise], Iterator[Array]]
    schedule: str | None = None  # the one that it was made for
    unit_start: bool = False  # it starts from what the network sees as pure noise, and not from sigma times that
    adds_noise: bool = False  # it draws noise as it goes


SOLVERS = {
    "euler": Solver(euler),
    "euler_a": Solver(euler_ancestral, adds_noise=True),
    "heun": Solver(heun),
    "dpm2": Solver(dpm2),
    "dpm++2m": Solver(dpmpp_2m),
    "dpm++2s_a": Solver(dpmpp_2s_ancestral, adds_noise=True),
    "dpm++2m_sde": Solver(dpmpp_2m_sde, adds_noise=True),
    "lcm": Solver(lcm, "lcm", unit_start=True, adds_noise=True),
    "ddim": Solver(ddim, unit_start=True),
    "ddim_trailing": Solver(ddim, "trailing", unit_start=True),
}
