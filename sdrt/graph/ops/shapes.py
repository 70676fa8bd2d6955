"""Ops that rearrange values without changing them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdrt.errors import DTypeError, GraphError, ShapeError
from sdrt.graph.dtypes import ACTIVATION_TYPES, BOOL, I32, activation_type, as_dtype
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Tensor

_RESHAPE = declare("reshape", "x")
_TRANSPOSE = declare("transpose", "x")
_SLICE = declare("slice", "x")
_BROADCAST = declare("broadcast_to", "x")
_PAD = declare("pad", "x")
_CAST = declare("cast", "x")
_CONCAT = declare("concat", "")


def reshape(x: Any, shape: int | Sequence[int]) -> Tensor:
    """Give x another shape of the same size. One of its sizes may be -1, for whatever is left."""
    x = checks.tensor("reshape", x)
    sizes = checks.integers("reshape", "shape", shape)
    known_size = math.prod(size for size in sizes if size != -1)
    new_shape = tuple(x.size // max(known_size, 1) if size == -1 else size for size in sizes)
    if sizes.count(-1) > 1 or min(new_shape, default=1) < 1 or math.prod(new_shape) != x.size:
        raise ShapeError(f"reshape: cannot turn shape {x.shape} into {sizes}")
    if new_shape == x.shape:
        return x
    return checks.apply(_RESHAPE, [x], new_shape, activation_type(x.dtype))


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """Permute the axes: axis i of the result is axis `axes[i]` of x.

    By default they are reversed.
    """
    x = checks.tensor("transpose", x)
    requested = range(x.ndim)[::-1] if axes is None else checks.integers("transpose", "axes", axes)
    order = tuple(checks.axis_of("transpose", x, axis) for axis in requested)
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"transpose: {axes} must name each axis of shape {x.shape} once; to swap two, use swapaxes")
    if order == tuple(range(x.ndim)):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    return checks.apply(_TRANSPOSE, [x], shape, activation_type(x.dtype), axes=order)


def swapaxes(x: Any, first: int, second: int) -> Tensor:
    """Exchange two axes."""
    x = checks.tensor("swapaxes", x)
    first = checks.axis_of("swapaxes", x, first)
    second = checks.axis_of("swapaxes", x, second)
    order = list(range(x.ndim))
    order[first] = second
    order[second] = first
    return transpose(x, order)


def expand_dims(x: Any, axis: int) -> Tensor:
    """Insert an axis of size one."""
    x = checks.tensor("expand_dims", x)
    axis = checks.axis_of("expand_dims", x, axis, extra=1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Any, axis: int) -> Tensor:
    """Remove an axis of size one."""
    x = checks.tensor("squeeze", x)
    axis = checks.axis_of("squeeze", x, axis)
    if x.shape[axis] != 1:
        raise ShapeError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1")
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def broadcast_to(x: Any, shape: Sequence[int]) -> Tensor:
    """Repeat x to fill `shape`, by NumPy's rules of broadcasting."""
    x = checks.tensor("broadcast_to", x)
    sizes = checks.integers("broadcast_to", "shape", shape, least=1)
    checks.check_shape("broadcast_to", sizes)
    if checks.broadcast("broadcast_to", x.shape, sizes) != sizes:
        raise ShapeError(f"broadcast_to: shape {x.shape} does not broadcast to {sizes}")
    return x if sizes == x.shape else checks.apply(_BROADCAST, [x], sizes, activation_type(x.dtype))


def slice_axis(x: Tensor, axis: int, positions: range) -> Tensor:
    """Pick a rising range of positions along one axis."""
    if len(positions) == x.shape[axis]:
        return x
    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    dtype = activation_type(x.dtype)
    step = positions.step if len(positions) > 1 else 1
    return checks.apply(_SLICE, [x], shape, dtype, axis=axis, start=positions.start, step=step)


def split(x: Any, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut x along an axis.

    As in NumPy, `sections` is a number of equal parts, or the positions to cut at.
    """
    x = checks.tensor("split", x)
    axis = checks.axis_of("split", x, axis)
    size = x.shape[axis]
    if isinstance(sections, Sequence):
        cuts = [0, *checks.integers("split", "sections", sections), size]
    elif size % checks.integer("split", "sections", sections, least=1):
        raise ShapeError(f"split: axis {axis} of shape {x.shape} does not divide into {sections} equal parts")
    else:
        cuts = list(range(0, size + 1, size // sections))
    parts = [range(size)[start:stop] for start, stop in itertools.pairwise(cuts)]
    if not all(parts):
        raise ShapeError(f"split: cutting axis {axis} of shape {x.shape} at {sections} leaves an empty part")
    return [slice_axis(x, axis, part) for part in parts]


def _tensor_list(name: str, values: Any) -> list[Tensor]:
    if not isinstance(values, Sequence) or not values:
        raise GraphError(f"{name}: expected a list of at least one tensor, got {values!r}")
    return [checks.tensor(name, value) for value in values]


def concat(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    parts = _tensor_list("concat", tensors)
    first = parts[0]
    axis = checks.axis_of("concat", first, axis)
    other_sizes = {(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    if len(other_sizes) > 1:
        raise ShapeError(f"concat: shapes {[x.shape for x in parts]} may differ only along axis {axis}")
    if len({x.dtype.is_float for x in parts}) > 1:
        raise DTypeError(f"concat: cannot join types {[x.dtype for x in parts]}; convert the integers with astype")
    if len(parts) == 1:
        return first
    length = sum(x.shape[axis] for x in parts)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    whole_type = BOOL if all(x.dtype is BOOL for x in parts) else I32
    dtype = None if first.dtype.is_float else whole_type  # floats are promoted
    return checks.apply(_CONCAT, parts, shape, dtype, axis=axis)


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _tensor_list("stack", tensors)
    if len({x.shape for x in parts}) > 1:
        raise ShapeError(f"stack: shapes {[x.shape for x in parts]} must be equal")
    axis = checks.axis_of("stack", parts[0], axis, extra=1)
    return concat([expand_dims(x, axis) for x in parts], axis)


def pad_widths(x: Tensor, widths: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    are_pairs = isinstance(widths, Sequence) and all(map(np.iterable, widths))
    if not are_pairs or len(widths) != x.ndim:
        raise ShapeError(f"pad: shape {x.shape} needs {x.ndim} (before, after) pairs, got {widths!r}")
    return tuple(checks.integers("pad", "a width", pair, least=0, count=2) for pair in widths)


def pad(x: Any, widths: Sequence[Sequence[int]]) -> Tensor:
    """Pad with zeros. `widths` has one (before, after) pair for each axis."""
    x = checks.floats("pad", x)
    pairs = pad_widths(x, widths)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return x if shape == x.shape else checks.apply(_PAD, [x], shape, widths=pairs)


def cast(x: Any, dtype: Any) -> Tensor:
    """Round to f32, f16 or bf16, or truncate to i32."""
    x = checks.tensor("cast", x)
    target = as_dtype(dtype)
    if target not in ACTIVATION_TYPES:
        raise DTypeError(f"cast: cannot convert shape {x.shape} to {target}; a graph holds f32, f16, bf16 and i32")
    if x.dtype is BOOL and target is I32:  # which it is held as
        return checks.apply(_RESHAPE, [x], x.shape, I32)
    return x if x.dtype is target else checks.apply(_CAST, [x], x.shape, target)
