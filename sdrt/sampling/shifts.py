"""The shift that a flow model's scheduler states."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from sdrt.errors import ModelError


def constant_shift(config: Mapping[str, Any]) -> float | None:
    """The shift of a diffusers scheduler's configuration; None if it varies with the picture, or nothing is stated."""
    if config.get("use_dynamic_shifting") or not {"shift", "_class_name"} & config.keys():
        return None
    return _checked(config.get("shift", 1))


def dynamic_shift(config: Mapping[str, Any], mu: float) -> float:
    """The shift for a value of mu, which is usually its logarithm."""
    return _checked(mu if config.get("time_shift_type") == "linear" else math.exp(min(mu, 100)))


def mu_by_size(config: Mapping[str, Any], tokens: int) -> float:
    """FLUX.1's rule: mu grows in a straight line with the picture's tokens."""
    few = config.get("base_image_seq_len", 256)
    many = config.get("max_image_seq_len", 4096)
    low = config.get("base_shift", 0.5)
    high = config.get("max_shift", 1.15)
    return float(low + (high - low) * (tokens - few) / (many - few))


def shift_by_size(config: Mapping[str, Any], tokens: int) -> float:
    """The shift for a picture of so many tokens, whether or not it varies with that."""
    return constant_shift(config) or dynamic_shift(config, mu_by_size(config, tokens))


def terminal_sigma(config: Mapping[str, Any]) -> float:
    """The sigma that a schedule is stretched to end at, or 0."""
    sigma = config.get("shift_terminal") or 0
    if not isinstance(sigma, int | float) or not 0 <= sigma < 1:
        raise ModelError(f"its scheduler's shift_terminal is {sigma!r:.40}. Mend scheduler_config.json.")
    return float(sigma)


def stated_times(sigmas: Any) -> tuple[float, ...]:
    """Check the sigmas, before their shift, that a model was distilled for. There may be none."""
    times = tuple(map(float, sigmas or ()))
    if not all(0 < later < earlier for earlier, later in itertools.pairwise((math.nextafter(1, 2), *times))):
        raise ModelError("its sample_sigmas must fall from at most 1, and stay above 0. Mend model_index.json.")
    return times


def check_shifts(config: Mapping[str, Any]) -> None:
    """Raise ModelError for a configuration that gives no shift, before any picture needs one."""
    try:
        mu_by_size(config, 0)
    except (ArithmeticError, TypeError):
        raise ModelError(
            "its scheduler's base_shift and max_shift must be numbers, for two different lengths. "
            "Mend scheduler_config.json."
        ) from None
    constant_shift(config)


def _checked(shift: Any) -> float:
    if not isinstance(shift, int | float) or not 0 < shift < math.inf:
        raise ModelError(f"its scheduler gives a shift of {shift!r:.40}. Mend scheduler_config.json.")
    return float(shift)
