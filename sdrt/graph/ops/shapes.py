"""Ops that rearrange values without changing them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from sdrt.errors import DTypeError, GraphError, ShapeError
from sdrt.graph.dtypes import ACTIVATION_TYPES, activation_type, as_dtype
from sdrt.graph.node import declare
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Tensor

_RESHAPE, _TRANSPOSE, _SLICE = declare("reshape", "x"), declare("transpose", "x"), declare("slice", "x")
_BROADCAST, _PAD, _CAST = declare("broadcast_to", "x"), declare("pad", "x"), declare("cast", "x")
_CONCAT = declare("concat", "")


def reshape(x: Any, shape: int | Sequence[int]) -> Tensor:
    """One size may be -1."""
    x, sizes = checks.tensor("reshape", x), checks.integers("reshape", "shape", shape)
    known = math.prod(size for size in sizes if size != -1)
    full = tuple(x.size // max(known, 1) if size == -1 else size for size in sizes)
    if sizes.count(-1) > 1 or min(full, default=1) < 1 or math.prod(full) != x.size:
        raise ShapeError(f"reshape: cannot turn shape {x.shape} into {sizes}")
    return x if full == x.shape else checks.apply(_RESHAPE, [x], full, activation_type(x.dtype))


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """Axis i of the result is axis `axes[i]` of x. By default the axes are reversed."""
    x = checks.tensor("transpose", x)
    given = range(x.ndim)[::-1] if axes is None else checks.integers("transpose", "axes", axes)
    order = tuple(checks.axis_of("transpose", x, axis) for axis in given)
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"transpose: {axes} must name each axis of shape {x.shape} once; to swap two, use swapaxes")
    if order == tuple(range(x.ndim)):
        return x
    return checks.apply(_TRANSPOSE, [x], tuple(x.shape[axis] for axis in order), activation_type(x.dtype), axes=order)


def swapaxes(x: Any, first: int, second: int) -> Tensor:
    x = checks.tensor("swapaxes", x)
    first, second = (checks.axis_of("swapaxes", x, axis) for axis in (first, second))
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def expand_dims(x: Any, axis: int) -> Tensor:
    x = checks.tensor("expand_dims", x)
    axis = checks.axis_of("expand_dims", x, axis, extra=1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Any, axis: int) -> Tensor:
    x = checks.tensor("squeeze", x)
    axis = checks.axis_of("squeeze", x, axis)
    if x.shape[axis] != 1:
        raise ShapeError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1")
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def broadcast_to(x: Any, shape: Sequence[int]) -> Tensor:
    x, sizes = checks.tensor("broadcast_to", x), checks.integers("broadcast_to", "shape", shape, least=1)
    if checks.broadcast("broadcast_to", x.shape, checks.check_shape("broadcast_to", sizes)) != sizes:
        raise ShapeError(f"broadcast_to: shape {x.shape} does not broadcast to {sizes}")
    return x if sizes == x.shape else checks.apply(_BROADCAST, [x], sizes, activation_type(x.dtype))


def slice_axis(x: Tensor, axis: int, picked: range) -> Tensor:
    """The rising positions `picked` along one axis."""
    if len(picked) == x.shape[axis]:
        return x
    shape = (*x.shape[:axis], len(picked), *x.shape[axis + 1 :])
    step = picked.step if len(picked) > 1 else 1
    return checks.apply(_SLICE, [x], shape, activation_type(x.dtype), axis=axis, start=picked.start, step=step)


def split(x: Any, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """As in NumPy: a number of equal parts, or the positions to cut at."""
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


def _tensors(name: str, values: Any) -> list[Tensor]:
    if not isinstance(values, Sequence) or not values:
        raise GraphError(f"{name}: expected a list of at least one tensor, got {values!r}")
    return [checks.tensor(name, value) for value in values]


def concat(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    parts = _tensors("concat", tensors)
    axis = checks.axis_of("concat", parts[0], axis)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ShapeError(f"concat: shapes {[x.shape for x in parts]} may differ only along axis {axis}")
    if len({x.dtype.is_float for x in parts}) > 1:
        raise DTypeError(f"concat: cannot join types {[x.dtype for x in parts]}; convert the integers with astype")
    shape = (*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :])
    dtype = None if parts[0].dtype.is_float else activation_type(parts[0].dtype)
    return parts[0] if len(parts) == 1 else checks.apply(_CONCAT, parts, shape, dtype, axis=axis)


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    parts = _tensors("stack", tensors)
    if len({x.shape for x in parts}) > 1:
        raise ShapeError(f"stack: shapes {[x.shape for x in parts]} must be equal")
    axis = checks.axis_of("stack", parts[0], axis, extra=1)
    return concat([expand_dims(x, axis) for x in parts], axis)


def pad(x: Any, widths: Sequence[Sequence[int]]) -> Tensor:
    """Zeros before and after each axis: one (before, after) pair an axis."""
    x = checks.floats("pad", x)
    if not isinstance(widths, Sequence) or len(widths) != x.ndim:
        raise ShapeError(f"pad: shape {x.shape} needs {x.ndim} (before, after) pairs, got {widths!r}")
    pairs = tuple(checks.integers("pad", "a width", pair, least=0, count=2) for pair in widths)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    return x if shape == x.shape else checks.apply(_PAD, [x], shape, widths=pairs)


def cast(x: Any, dtype: Any) -> Tensor:
    """Round to f32, f16 or bf16, or truncate to i32."""
    x, target = checks.tensor("cast", x), as_dtype(dtype)
    if target not in ACTIVATION_TYPES:
        raise DTypeError(f"cast: cannot convert shape {x.shape} to {target}; a graph holds f32, f16, bf16 and i32")
    return x if x.dtype is target else checks.apply(_CAST, [x], x.shape, target)
