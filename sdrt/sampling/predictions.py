"""Prediction types: what a network's output means."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.sampling.levels import Levels
from sdrt.sampling.noise import Array

# The clean estimate, from the sample, the network's output and sigma. The names are those of diffusers.
PREDICTIONS: dict[str, Callable[[Array, Array, float], Array]] = {
    "epsilon": lambda x, out, sigma: x - sigma * out,
    "v_prediction": lambda x, out, sigma: x / (1 + sigma**2) - out * (sigma / math.hypot(1, sigma)),
    "sample": lambda x, out, sigma: out,
    "flow": lambda x, out, sigma: x - sigma * out,
}


def prediction_type(config: Mapping[str, Any]) -> str:
    """From the configuration of a diffusers scheduler."""
    if (name := str(config.get("prediction_type", "epsilon"))) not in PREDICTIONS:
        raise ModelError(f"the scheduler's prediction_type is {name!r}; sdrt knows {', '.join(PREDICTIONS)}")
    return name


def clip_limit(config: Mapping[str, Any], by_default: bool) -> float | None:
    return float(config.get("clip_sample_range", 1)) if config.get("clip_sample", by_default) else None


@dataclass(frozen=True)
class Denoiser:
    """A network as solvers see it: from a noisy sample and its noise level to an estimate of the clean one."""

    network: Callable[[Array, float], Array]  # of a scaled sample, and a timestep
    levels: Levels
    prediction: str
    limit: float | None = None  # how large a clean value can be, for models that say so
    extra: Array | None = None  # channels that the network takes after the sample's, unscaled
    known: tuple[Array, Array] | None = None  # a clean sample, and a mask that is 0 where it is to be kept
    watch: Callable[[Array], None] | None = None  # is shown each estimate

    def __call__(self, x: Array, sigma: float) -> Array:
        scaled = x if (deviation := self.levels.deviation(sigma)) == 1 else x / deviation
        given = scaled if self.extra is None else np.concatenate([scaled, self.extra], 1)
        clean = PREDICTIONS[self.prediction](x, self.network(given, self.levels.timestep(sigma)), sigma)
        clean = self.with_known(clean)
        if self.watch:
            self.watch(clean)
        return clean

    def with_known(self, clean: Array) -> Array:
        return clean if self.known is None else np.where(self.known[1], clean, self.known[0])

    def clipped(self, clean: Array) -> Array:
        return clean if self.limit is None else self.with_known(np.clip(clean, -self.limit, self.limit))
