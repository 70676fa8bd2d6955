"""Picking values by position: subscripts and table look-ups."""

import numbers
from typing import Any

import numpy as np

from sdrt.errors import DTypeError, GraphError, ShapeError
from sdrt.graph.dtypes import BOOL, activation_type
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.products import balanced, rotate
from sdrt.graph.ops.shapes import cast, reshape, slice_axis, transpose
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight

EMBEDDING = declare("embedding", "ids table")
MAX_ROWS = 2**24  # ids are clamped in F32, which holds whole numbers up to here


def check_ids(ids: np.ndarray[Any, Any], table: Tensor) -> None:
    """Refuse ids that name no row of the table."""
    if ids.min() < 0 or ids.max() >= len(table):
        raise ShapeError(f"embedding: ids from {ids.min()} to {ids.max()} do not fit a table of shape {table.shape}")


def embedding(ids: Any, table: Any) -> Tensor:
    """Look up the rows `table[ids]`.

    Ids out of range are an error if they come from the host, and are clamped otherwise.
    """
    ids = checks.tensor("embedding", ids)
    table = checks.tensor("embedding", table)
    if ids.dtype.is_float or ids.dtype is BOOL:
        raise DTypeError(f"embedding: ids must be integers, got {ids.dtype} of shape {ids.shape}")
    if table.ndim != 2 or len(table) > MAX_ROWS:
        raise ShapeError(f"embedding: the table must be (rows, width) with at most 2**24 rows, got {table.shape}")
    if isinstance(ids, Weight):
        check_ids(ids.numpy(), table)
    if isinstance(table, ScaledWeight):
        codes = embedding(ids, table.codes_for_ggml())
        scales = embedding(ids, table.scales()[:, None])
        return balanced(rotate(codes * scales, table), table)
    shape = (*ids.shape, table.shape[1])
    return checks.apply(EMBEDDING, [cast(ids, "i32"), table], shape, activation_type(table.dtype))


def take(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """Pick positions along an axis, as `np.take` does.

    Negative indices count from the end only where they are constants.
    """
    x = checks.tensor("take", x)
    indices = checks.tensor("take", indices)
    axis = checks.axis_of("take", x, axis)
    if indices.dtype is BOOL:
        raise DTypeError("take: a mask would pick an unknown number of values; use ops.where")
    if indices.dtype.is_float:
        raise DTypeError(f"take: indices must be integers, got {indices.dtype} of shape {indices.shape}")
    if isinstance(indices, Weight):
        values = indices.numpy()
        size = x.shape[axis]
        if values.min() < -size or values.max() >= size:
            raise ShapeError(
                f"take: indices from {values.min()} to {values.max()} exceed axis {axis} of shape {x.shape}"
            )
        indices = Weight(values % size, "indices")

    # With that axis in front, x is a table of rows to look up.
    other_axes = [other for other in range(x.ndim) if other != axis]
    axis_first = transpose(x, [axis, *other_axes])
    table = reshape(axis_first, (len(axis_first), -1))
    rows = reshape(embedding(indices, table), indices.shape + axis_first.shape[1:])

    # The axes of the indices then go where that axis was.
    index_axes = range(indices.ndim)
    axes_before = range(indices.ndim, indices.ndim + axis)
    axes_after = range(indices.ndim + axis, rows.ndim)
    return transpose(rows, [*axes_before, *index_axes, *axes_after])


def index(x: Tensor, key: Any) -> Tensor:
    """Compute `x[key]`.

    The key is made of whole numbers, slices, None and an ellipsis, and at most one array of indices.
    """
    keys = list(key) if isinstance(key, tuple) else [key]
    arrays = [place for place, each in enumerate(keys) if isinstance(each, Tensor | np.ndarray | list)]
    if len(arrays) == 1 and not any(isinstance(each, numbers.Integral) for each in keys):
        [place] = arrays
        before, after = keys[:place], keys[place + 1 :]
        axis = -1 - len(after) if any(each is ... for each in before) else len(before)
        return take(index(x, (*before, slice(None), *after)), keys[place], axis)
    result = x
    shape = []
    axis = 0
    for subscript in _subscripts(x, key):
        if subscript is None:
            shape.append(1)
            continue
        positions = _positions(x, axis, subscript)
        result = _pick(result, axis, positions)
        if isinstance(subscript, slice):  # a whole number drops its axis
            shape.append(len(positions))
        axis += 1
    return reshape(result, shape)


def _pick(x: Tensor, axis: int, positions: range) -> Tensor:
    if positions.step < 0:  # a slice node can only rise
        return take(x, np.array(positions), axis)
    return slice_axis(x, axis, positions)


def _subscripts(x: Tensor, key: Any) -> list[Any]:
    """Check `key`, and expand it to a whole number or a slice for every axis. Nones stay."""
    subscripts = list(key) if isinstance(key, tuple) else [key]
    unnamed_axes = x.ndim
    for subscript in subscripts:
        if subscript is None or subscript is ...:
            continue
        if isinstance(subscript, bool) or not isinstance(subscript, slice | numbers.Integral):
            raise GraphError(
                f"index: cannot subscript shape {x.shape} with {subscript!r}; one array of indices may stand beside "
                "slices, and for more there are ops.take and ops.gather"
            )
        unnamed_axes -= 1
    if unnamed_axes < 0 or subscripts.count(...) > 1:
        raise ShapeError(f"index: {key!r} has too many indices or ellipses for shape {x.shape}")
    ellipsis = subscripts.index(...) if ... in subscripts else len(subscripts)
    subscripts[ellipsis : ellipsis + 1] = [slice(None)] * unnamed_axes
    return subscripts


def _positions(x: Tensor, axis: int, subscript: Any) -> range:
    """Return the positions that a whole number or a slice picks along an axis.

    There must be some.
    """
    if isinstance(subscript, slice) and any(isinstance(x, Tensor) for x in (subscript.start, subscript.stop)):
        raise GraphError(
            f"index: a slice of shape {x.shape} cannot have traced bounds, since shapes are fixed. "
            "Use ops.dynamic_slice for a fixed size, or mask with ops.where."
        )
    try:
        picked = range(x.shape[axis])[subscript]
    except (IndexError, TypeError, ValueError):
        picked = range(0)
    positions = picked if isinstance(picked, range) else range(picked, picked + 1)
    if not positions:
        raise ShapeError(f"index: {subscript!r} picks nothing from axis {axis} of shape {x.shape}")
    return positions
