"""Solvers. Each yields the sample after every step, so that its caller owns progress and can stop."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.sampling.schedules import Step

Noise = Callable[[], Array]


def _towards(clean: Array, x: Array, ratio: float) -> Array:
    """Keep `ratio` of the noise."""
    return clean + (x - clean) * ratio


def euler(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Karras and others, 2022, algorithm 2, without churn."""
    for sigma, next_sigma, _ in steps:
        yield (x := _towards(denoise(x, sigma), x, next_sigma / sigma))


def euler_ancestral(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Steps below the next level, and adds fresh noise back up to it."""
    for sigma, next_sigma, _ in steps:
        ratio = next_sigma / sigma
        x = _towards(denoise(x, sigma), x, ratio**2)
        if next_sigma:
            x = x + noise() * (next_sigma * math.sqrt(1 - ratio**2))
        yield x


def dpmpp_2m(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """DPM-Solver++(2M), Lu and others, 2022: extrapolates the clean estimate in log(sigma)."""
    earlier: tuple[Array, float] | None = None
    for sigma, next_sigma, _ in steps:
        clean = aim = denoise(x, sigma)
        if earlier and next_sigma:
            aim = clean + (clean - earlier[0]) * (math.log(sigma / next_sigma) / (2 * math.log(earlier[1] / sigma)))
        earlier = clean, sigma
        yield (x := _towards(aim, x, next_sigma / sigma))


def ddim(denoise: Denoiser, x: Array, steps: Sequence[Step], noise: Noise) -> Iterator[Array]:
    """Song, Meng and Ermon, 2021, with eta 0. It alone clips the clean estimate, as in diffusers."""
    for sigma, next_sigma, aim in steps:
        clean = denoise(x, sigma)
        x = denoise.clipped(clean) + (x - clean) * (aim / sigma)
        yield (x := x * (math.hypot(1, next_sigma) / math.hypot(1, aim)))  # the network's input carries over as it is


class Solver(NamedTuple):
    run: Callable[[Denoiser, Array, Sequence[Step], Noise], Iterator[Array]]
    schedule: str = "discrete"  # unless another is asked for
    first_scale: Callable[[float], float] = lambda sigma: sigma  # of the noise that sampling starts from


SOLVERS = {
    "euler": Solver(euler),
    "euler_a": Solver(euler_ancestral),
    "dpm++2m": Solver(dpmpp_2m),
    "ddim_trailing": Solver(ddim, "trailing", lambda sigma: math.hypot(1, sigma)),
}
