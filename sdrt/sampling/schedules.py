"""Schedules: which noise levels to visit."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from sdrt.sampling.levels import Levels


class Step(NamedTuple):
    sigma: float
    next_sigma: float
    ddim_sigma: float  # where DDIM aims, which need not be where the next step starts


def _steps(sigmas: Iterable[float]) -> list[Step]:
    return [Step(now, then, then) for now, then in itertools.pairwise([*map(float, sigmas), 0.0])]


def discrete(levels: Levels, count: int) -> list[Step]:
    """Timesteps evenly spaced from the last to the first."""
    return _steps(levels.sigma(np.linspace(len(levels.sigmas) - 1, 0, count)))


def trailing(levels: Levels, count: int) -> list[Step]:
    """Whole timesteps, evenly spaced back from the last. As in diffusers, DDIM strides by the spacing rounded down."""
    total = len(levels.sigmas)
    timesteps = np.round(np.arange(total, 0, -total / count))[:count].astype(int) - 1
    aims = [float(levels.sigmas[t]) if t >= 0 else 0.0 for t in timesteps - total // count]
    return [step._replace(ddim_sigma=aim) for step, aim in zip(_steps(levels.sigmas[timesteps]), aims, strict=True)]


SCHEDULES: dict[str, Callable[[Levels, int], list[Step]]] = {"discrete": discrete, "trailing": trailing}
