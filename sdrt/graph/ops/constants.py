"""Tensors that are made from numbers alone, and the triangles of a matrix."""

import math
from typing import Any

import numpy as np

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.ops import checks
from sdrt.graph.ops.elementwise import astype, is_whole, where
from sdrt.graph.ops.shapes import broadcast_to
from sdrt.graph.tensor import Tensor

_MAX_RANGE = 2**24


def arange(start: float, stop: float | None = None, step: float = 1) -> Tensor:
    """Count from `start` up to `stop`, as `np.arange` does: in i32 if all three are whole, and otherwise in f32."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = (checks.number("arange", "each bound", bound) for bound in bounds)
    if (
        not all(map(math.isfinite, (first, last, stride)))
        or not stride
        or not 0 < (last - first) / stride <= _MAX_RANGE
    ):
        raise GraphError(f"arange: {bounds} must count from 1 to 2**24 values")
    return checks.tensor("arange", np.arange(*bounds))


def full(shape: int | tuple[int, ...], value: Any, dtype: Any = None) -> Tensor:
    """Fill a shape with a number, or with a traced value. The type is the value's, unless it is given."""
    filling = checks.tensor("full", value)
    sizes = checks.integers("full", "shape", shape, least=1)
    return broadcast_to(filling if dtype is None else astype(filling, dtype), sizes)


def _triangle(name: str, x: Any, diagonal: int, is_lower: bool) -> Tensor:
    x = checks.tensor(name, x)
    diagonal = checks.integer(name, "diagonal", diagonal)
    if x.ndim < 2:
        raise ShapeError(f"{name}: shape {x.shape} needs two axes or more")
    zero = False if is_whole(x) else 0.0
    rows, columns = x.shape[-2:]
    offsets = np.arange(columns) - np.arange(rows)[:, None]
    return where(offsets <= diagonal if is_lower else offsets >= diagonal, x, zero)


def tril(x: Any, diagonal: int = 0) -> Tensor:
    """Zero what lies above a diagonal of the last two axes."""
    return _triangle("tril", x, diagonal, is_lower=True)


def triu(x: Any, diagonal: int = 0) -> Tensor:
    """Zero what lies below a diagonal of the last two axes."""
    return _triangle("triu", x, diagonal, is_lower=False)
