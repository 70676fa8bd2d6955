"""Filling a network's dataclass of sizes from a file's configuration."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from sdrt.errors import ModelError

T = TypeVar("T")


def from_json(cls: type[T], values: Mapping[str, Any], fixed: Mapping[str, Any]) -> T:
    """Other keys are ignored, except those in `fixed`: options that the network has in one way only."""
    for key, only in fixed.items():
        if values.get(key, only) != only:
            raise ModelError(f"the model's configuration sets {key} to {values[key]!r}; sdrt runs only {only!r}")
    names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    return cls(
        **{key: tuple(value) if isinstance(value, list) else value for key, value in values.items() if key in names}
    )
