"""Noise from a Brownian motion over sigma, so that a seed gives nearly the same picture at any number of steps."""

import math

import numpy as np

from sdrt.sampling.noise import Array

_DEPTH = 18  # halvings of the range of log(sigma), which tell levels apart that differ by 0.01%
_LOG_RANGE = (-12.0, 12.0)


class BrownianTree:
    """One path for each picture. Each halving of an interval has a seed of its own (Li and others, 2020)."""

    def __init__(self, first_draw: Array) -> None:
        """`first_draw` is a batch of noise, whose first values seed the paths."""
        self._shape = first_draw.shape[1:]
        self._seeds = [np.ravel(each)[:4].view(np.uint32).tolist() for each in first_draw]
        self._latest: dict[float, Array] = {}

    def noise(self, sigma: float, next_sigma: float) -> Array:
        """Return the path's change between two levels, scaled to unit variance."""
        start = self._latest[sigma] if sigma in self._latest else self._value(sigma)
        end = self._value(next_sigma)
        self._latest = {sigma: start, next_sigma: end}
        return (start - end) / math.sqrt(sigma - next_sigma)

    def _value(self, sigma: float) -> Array:
        """Find the path at one level. It is 0 at the lowest, and the last cut is at the level itself."""
        low, high = map(math.exp, _LOG_RANGE)
        sigma = max(sigma, low)
        at_high = self._draw(0) * math.sqrt(high - low)
        at_low = np.zeros_like(at_high)
        node = 1
        for depth in range(_DEPTH + 1):
            cut = sigma if depth == _DEPTH else math.sqrt(low * high)
            share = (cut - low) / (high - low)
            at_cut = at_low + (at_high - at_low) * share + self._draw(node) * math.sqrt(share * (high - cut))
            if sigma < cut:
                high, at_high, node = cut, at_cut, 2 * node
            else:
                low, at_low, node = cut, at_cut, 2 * node + 1
        return at_cut

    def _draw(self, node: int) -> Array:
        generators = (np.random.default_rng([node, *seed]) for seed in self._seeds)
        return np.stack([generator.standard_normal(self._shape, np.float32) for generator in generators])
