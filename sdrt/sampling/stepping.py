"""What solvers share: their state, and the moves that a step is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sdrt.sampling.brownian import BrownianTree
from sdrt.sampling.levels import FlowLevels, Levels
from sdrt.sampling.noise import Array
from sdrt.sampling.schedules import Step


class Estimate(NamedTuple):
    """What the denoiser made of a sample."""

    x: Array
    sigma: float
    clean: Array

    @property
    def slope(self) -> Array:
        """The sample's change with sigma, which is the estimate of its noise."""
        return (self.x - self.clean) / self.sigma


@dataclass
class SolverState:
    """What a solver keeps from step to step."""

    noise: Callable[[], Array]  # draws a fresh batch
    eta: float = 0  # how much noise to take out and add afresh, from 0 to 1
    history: list[Estimate] = field(default_factory=list)  # the latest comes first
    _tree: BrownianTree | None = None

    def brownian_tree(self) -> BrownianTree:
        self._tree = self._tree or BrownianTree(self.noise())
        return self._tree

    def remember(self, estimate: Estimate, order: int) -> list[Estimate]:
        """Add an estimate, and return up to `order` of them, this one first."""
        self.history = [estimate, *self.history][:order]
        return self.history


def keep_noise(clean: Array, x: Array, ratio: float) -> Array:
    """Move the sample towards the clean estimate, keeping `ratio` of its noise."""
    return clean + (x - clean) * ratio


def ancestral_sigma(levels: Levels, step: Step, eta: float) -> float:
    """Return the level that an ancestral step goes down to, before it adds noise."""
    ratio = step.next_sigma / step.sigma
    if isinstance(levels, FlowLevels):
        return step.next_sigma * (1 - eta * (1 - ratio))
    return step.next_sigma * math.sqrt(1 - eta**2 * (1 - ratio**2))


def sde_sigma(step: Step, eta: float) -> float:
    """Return the same for DPM-Solver's stochastic forms. The two agree where eta is 0 or 1."""
    return float(step.next_sigma * (step.next_sigma / step.sigma) ** eta)


def add_noise(levels: Levels, x: Array, sigma: float, higher_sigma: float, noise: Callable[[], Array]) -> Array:
    """Bring a sample up to a higher level with fresh noise. Nothing is drawn if it is there already."""
    if higher_sigma <= sigma:
        return x
    signal_ratio = levels.signal(higher_sigma) / levels.signal(sigma)
    return x * signal_ratio + noise() * math.sqrt(higher_sigma**2 - (sigma * signal_ratio) ** 2)


def ancestral_step(levels: Levels, clean: Array, x: Array, step: Step, state: SolverState) -> Array:
    """Step below the next level, and add fresh noise back up to it."""
    if not step.next_sigma:
        return clean
    low = ancestral_sigma(levels, step, state.eta)
    return add_noise(levels, keep_noise(clean, x, low / step.sigma), low, step.next_sigma, state.noise)


def phi2(z: float) -> float:
    """Return (e^z - 1 - z) / z², which weighs the second term of an exponential integrator."""
    return (math.expm1(z) - z) / z**2
