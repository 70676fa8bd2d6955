"""Prediction types: what a network's output means."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from sdrt.errors import ModelError
from sdrt.sampling.noise import Array

# The clean estimate, from the sample, the network's output and sigma. The names are those of diffusers.
PREDICTIONS: dict[str, Callable[[Array, Array, float], Array]] = {
    "epsilon": lambda x, out, sigma: x - sigma * out,
    "v_prediction": lambda x, out, sigma: x / (1 + sigma**2) - out * (sigma / math.hypot(1, sigma)),
    "sample": lambda x, out, sigma: out,
    "flow": lambda x, out, sigma: x - sigma * out,
}


def prediction_type(config: Mapping[str, Any]) -> str:
    """Read it from the configuration of a diffusers scheduler."""
    name = str(config.get("prediction_type", "epsilon"))
    if name not in PREDICTIONS:
        raise ModelError(f"the scheduler's prediction_type is {name!r}; sdrt knows {', '.join(PREDICTIONS)}")
    return name


def clip_limit(config: Mapping[str, Any], by_default: bool) -> float | None:
    """Read how large a clean value may be. None if the scheduler does not clip."""
    return float(config.get("clip_sample_range", 1)) if config.get("clip_sample", by_default) else None
