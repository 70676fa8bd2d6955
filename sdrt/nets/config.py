"""Filling a network's dataclass of sizes from a file's configuration."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from sdrt.errors import ModelError

T = TypeVar("T")
MAX_SIZE = 1 << 20


def from_json(cls: type[T], values: Mapping[str, Any]) -> T:
    """Fill a dataclass from the keys that are its fields. families/vetting.py judges the others."""
    kinds = {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    given = {key: tuple(value) if isinstance(value, list) else value for key, value in values.items() if key in kinds}
    for key, value in given.items():
        if not _is_a(value, kinds[key]):
            raise ModelError(f"the model's configuration cannot have {value!r:.80} as {key}. Download it again.")
    return cls(**given)


def _is_a(value: Any, kind: Any) -> bool:
    if isinstance(kind, types.UnionType):
        return any(_is_a(value, each) for each in kind.__args__)
    if typing.get_origin(kind):
        return isinstance(value, tuple) and all(_is_a(item, kind.__args__[0]) for item in value)
    if kind is float:
        return isinstance(value, int | float) and abs(value) < math.ldexp(1, 127)
    if kind is bool:
        return value in (None, False, True)
    return isinstance(value, kind) and (kind is not int or 0 <= value <= MAX_SIZE)
