"""Picking values by position: subscripts and table look-ups."""

import numbers
from typing import Any

import numpy as np

from sdrt.errors import DTypeError, GraphError, ShapeError
from sdrt.graph.dtypes import activation_type
from sdrt.graph.node import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.rotation import rotate
from sdrt.graph.ops.shapes import cast, reshape, slice_axis, transpose
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight

EMBEDDING = declare("embedding", "ids table")
MAX_ROWS = 2**24  # ids are clamped in F32, which holds whole numbers up to here


def check_ids(ids: np.ndarray[Any, Any], table: Tensor) -> None:
    if ids.min() < 0 or ids.max() >= len(table):
        raise ShapeError(f"embedding: ids from {ids.min()} to {ids.max()} do not fit a table of shape {table.shape}")


def embedding(ids: Any, table: Any) -> Tensor:
    """The rows `table[ids]`. Ids out of range are an error if they come from the host, and are clamped otherwise."""
    ids, table = checks.tensor("embedding", ids), checks.tensor("embedding", table)
    if ids.dtype.is_float:
        raise DTypeError(f"embedding: ids must be integers, got {ids.dtype} of shape {ids.shape}")
    if table.ndim != 2 or len(table) > MAX_ROWS:
        raise ShapeError(f"embedding: the table must be (rows, width) with at most 2**24 rows, got {table.shape}")
    if isinstance(ids, Weight):
        check_ids(ids.numpy(), table)
    if isinstance(table, ScaledWeight):
        return rotate(embedding(ids, table.codes_for_ggml()) * embedding(ids, table.scales()[:, None]), table)
    shape = (*ids.shape, table.shape[1])
    return checks.apply(EMBEDDING, [cast(ids, "i32"), table], shape, activation_type(table.dtype))


def take(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """As `np.take`. Negative indices count from the end only where they are constants."""
    x, indices = checks.tensor("take", x), checks.tensor("take", indices)
    axis = checks.axis_of("take", x, axis)
    if indices.dtype.is_float:
        raise DTypeError(f"take: indices must be integers, got {indices.dtype} of shape {indices.shape}")
    if isinstance(indices, Weight):
        known, size = indices.numpy(), x.shape[axis]
        if known.min() < -size or known.max() >= size:
            raise ShapeError(f"take: indices from {known.min()} to {known.max()} exceed axis {axis} of shape {x.shape}")
        indices = Weight(known % size, "indices")
    first = transpose(x, [axis, *(other for other in range(x.ndim) if other != axis)])
    rows = reshape(embedding(indices, reshape(first, (len(first), -1))), indices.shape + first.shape[1:])
    count = indices.ndim
    return transpose(rows, [*range(count, count + axis), *range(count), *range(count + axis, rows.ndim)])


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]` for whole numbers, slices, None and an ellipsis; or for one array of indices along the first axis."""
    if isinstance(key, Tensor | np.ndarray | list):
        return take(x, key)
    parts = list(key) if isinstance(key, tuple) else [key]
    for part in parts:
        if isinstance(part, bool) or not (part is None or part is ... or isinstance(part, slice | numbers.Integral)):
            raise GraphError(
                f"index: cannot subscript shape {x.shape} with {part!r}; for arrays of indices use ops.take"
            )
    spare = x.ndim - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or parts.count(...) > 1:
        raise ShapeError(f"index: {key!r} has too many indices or ellipses for shape {x.shape}")
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * spare

    result, shape, axis = x, [], 0
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        picked = _positions(x, axis, part)
        result = slice_axis(result, axis, picked) if picked.step > 0 else take(result, np.array(picked), axis)
        if isinstance(part, slice):
            shape.append(len(picked))
        axis += 1
    return reshape(result, shape)


def _positions(x: Tensor, axis: int, part: Any) -> range:
    try:
        picked = range(x.shape[axis])[part]
    except (IndexError, TypeError, ValueError):
        picked = range(0)
    if not (positions := picked if isinstance(picked, range) else range(picked, picked + 1)):
        raise ShapeError(f"index: {part!r} picks nothing from axis {axis} of shape {x.shape}")
    return positions
