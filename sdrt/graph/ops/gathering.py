"""Reading and writing at positions that a graph computes. Positions out of range are clamped."""

import math
from typing import Any

import numpy as np

from sdrt.errors import DTypeError, ShapeError
from sdrt.graph.dtypes import BOOL, activation_type
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.elementwise import maximum, minimum
from sdrt.graph.ops.indexing import MAX_ROWS, take
from sdrt.graph.ops.shapes import broadcast_to, swapaxes
from sdrt.graph.tensor import Tensor

_SET_ROWS = declare("sdrt.set_rows", "x ids rows")


def clamped(name: str, value: Any, last: int) -> Tensor:
    """Check that these are integers, and bring them between 0 and `last`."""
    positions = checks.tensor(name, value)
    if positions.dtype.is_float or positions.dtype is BOOL:
        raise DTypeError(f"{name}: positions must be integers, got {positions.dtype} of shape {positions.shape}")
    return minimum(maximum(positions, 0), last)


def _flat_positions(name: str, x: Tensor, indices: Any, axis: int) -> Tensor:
    """Turn positions along an axis into positions in the flattened x."""
    axis = checks.axis_of(name, x, axis)
    indices = clamped(name, indices, x.shape[axis] - 1)
    others = [(size, x.shape[i]) for i, size in enumerate(indices.shape[: x.ndim]) if i != axis]
    if indices.ndim != x.ndim or any(size > most for size, most in others):
        raise ShapeError(f"{name}: indices of shape {indices.shape} must fit within {x.shape}, but along axis {axis}")
    if x.size > MAX_ROWS:
        raise ShapeError(f"{name}: shape {x.shape} has over 2**24 values; use ops.take for whole rows")
    strides = [math.prod(x.shape[i + 1 :]) for i in range(x.ndim)]
    grid = np.indices([1 if i == axis else size for i, size in enumerate(indices.shape)], sparse=True)
    return indices * strides[axis] + sum(map(np.multiply, grid, strides))


def gather(x: Any, indices: Any, axis: int) -> Tensor:
    """Pick a value along an axis for each of `indices`, which has as many axes as x, as `torch.gather` does."""
    x = checks.tensor("gather", x)
    return take(x.reshape(-1), _flat_positions("gather", x, indices, axis))


def _with_rows(name: str, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    if len(table) > MAX_ROWS:
        raise ShapeError(f"{name}: an axis of {len(table)} is over the limit of 2**24")
    return checks.apply(_SET_ROWS, [table, ids, rows], table.shape, activation_type(table.dtype))


def scatter(x: Any, indices: Any, values: Any, axis: int) -> Tensor:
    """Return x with `values` where `gather` would read. Of several for one position, any one stays."""
    x = checks.floats("scatter", x)
    positions = _flat_positions("scatter", x, indices, axis)
    rows = broadcast_to(
        checks.floats("scatter", float(values) if checks.is_scalar(values) else values), positions.shape
    )
    return _with_rows("scatter", x.reshape(-1, 1), positions.reshape(-1), rows.reshape(-1, 1)).reshape(x.shape)


def _window(name: str, x: Tensor, start: Any, size: int, axis: int) -> Tensor:
    if size > x.shape[axis]:
        raise ShapeError(f"{name}: axis {axis} of shape {x.shape} has no room for {size}")
    first = clamped(name, start, x.shape[axis] - size)
    if first.size != 1:
        raise ShapeError(f"{name}: start must be one integer, got shape {first.shape}")
    return first.reshape(1) + np.arange(size)


def dynamic_slice(x: Any, start: Any, size: int, axis: int = 0) -> Tensor:
    """Take `size` positions along an axis from a traced `start`, which is moved if they would not fit."""
    x = checks.tensor("dynamic_slice", x)
    axis = checks.axis_of("dynamic_slice", x, axis)
    size = checks.integer("dynamic_slice", "size", size, least=1)
    return take(x, _window("dynamic_slice", x, start, size, axis), axis)


def dynamic_update_slice(x: Any, update: Any, start: Any, axis: int = 0) -> Tensor:
    """Return a copy of x with `update` where `dynamic_slice` would read."""
    name = "dynamic_update_slice"
    x = checks.floats(name, x)
    update = checks.floats(name, update)
    axis = checks.axis_of(name, x, axis)
    if update.ndim != x.ndim or np.delete(update.shape, axis).tolist() != np.delete(x.shape, axis).tolist():
        raise ShapeError(f"{name}: shapes {x.shape} and {update.shape} may differ only along axis {axis}")
    table, rows = (swapaxes(each, 0, axis) for each in (x, update))
    ids = _window(name, x, start, len(rows), axis)
    updated = _with_rows(name, table.reshape(len(table), -1), ids, rows.reshape(len(rows), -1))
    return swapaxes(updated.reshape(table.shape), 0, axis)
