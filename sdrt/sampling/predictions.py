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
}


def prediction_type(config: Mapping[str, Any]) -> str:
    """From the configuration of a diffusers scheduler."""
    if (name := str(config.get("prediction_type", "epsilon"))) not in PREDICTIONS:
        raise ModelError(f"the scheduler's prediction_type is {name!r}; sdrt knows {', '.join(PREDICTIONS)}")
    return name


@dataclass(frozen=True)
class Denoiser:
    """A network as solvers see it: from a noisy sample and its noise level to an estimate of the clean one."""

    network: Callable[[Array, float], Array]  # of a sample with unit variance, and a timestep
    levels: Levels
    prediction: str
    limit: float | None = None  # how large a clean value can be, for models that say so

    def __call__(self, x: Array, sigma: float) -> Array:
        out = self.network(x / math.hypot(1, sigma), self.levels.timestep(sigma))
        return PREDICTIONS[self.prediction](x, out, sigma)

    def clipped(self, clean: Array) -> Array:
        return clean if self.limit is None else np.clip(clean, -self.limit, self.limit)
