"""Filling a network's dataclass of sizes from a file's configuration."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from sdrt.errors import ModelError

Config = TypeVar("Config")
MAX_SIZE = 1 << 20
_MAX_FLOAT = 2.0**127  # within F32


def from_json(cls: type[Config], values: Mapping[str, Any]) -> Config:
    """Fill a dataclass from the keys that are its fields, and check their types and ranges.

    Other keys are ignored here; `sdrt.weights.vetting` judges them.
    """
    annotations = {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    arguments = {}
    for key, value in values.items():
        if key not in annotations:
            continue
        if isinstance(value, list):
            value = tuple(value)
        if not _is_valid(value, annotations[key]):
            raise ModelError(f"the model's configuration cannot have {value!r:.80} as {key}. Download it again.")
        arguments[key] = value
    return cls(**arguments)


def _is_valid(value: Any, annotation: Any) -> bool:
    if isinstance(annotation, types.UnionType):
        return any(_is_valid(value, option) for option in typing.get_args(annotation))
    if typing.get_origin(annotation):  # Sequence[...]
        [item_type] = typing.get_args(annotation)
        return isinstance(value, tuple) and all(_is_valid(item, item_type) for item in value)
    if annotation is float:
        return isinstance(value, int | float) and abs(value) < _MAX_FLOAT
    if annotation is bool:
        return value in (None, False, True)
    if annotation is int:
        return isinstance(value, int) and 0 <= value <= MAX_SIZE
    return isinstance(value, annotation)
