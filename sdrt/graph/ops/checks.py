"""What every op does first: turning arguments into tensors, checking them, and adding a node.

Throughout, `name` is the op's and `role` is the argument's. Both are for the error message.
"""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from sdrt.errors import DTypeError, GraphError, ShapeError
from sdrt.graph.dtypes import DType, Shape, as_host_array, promote
from sdrt.graph.op_registry import Op
from sdrt.graph.tensor import Node, Tensor
from sdrt.graph.weight import Weight

MAX_AXIS = 2**31 - 1  # ggml's kernels count along an axis in 32 bits
MAX_SIZE = 2**40


def check_shape(name: str, shape: Shape) -> Shape:
    """Return `shape`, unless it is empty or too large for ggml."""
    if shape and min(shape) < 1:
        raise ShapeError(f"{name}: shape {shape} is empty; every axis needs at least one element")
    if math.prod(shape) > MAX_SIZE or (shape and max(shape) > MAX_AXIS):
        raise ShapeError(f"{name}: shape {shape} is too large; the limits are 2**31 - 1 an axis and 2**40 in all")
    return shape


def tensor(name: str, value: Any) -> Tensor:
    """Return `value` if it is a tensor, or else a constant that holds it."""
    if type(value) is Tensor:  # it was checked when it was made
        return value
    result = value if isinstance(value, Tensor) else Weight(as_host_array(value, name), "constant")
    check_shape(name, result.shape)
    return result


def floats(name: str, value: Any) -> Tensor:
    """Return `value` as a tensor, which must hold floats."""
    result = tensor(name, value)
    if not result.dtype.is_float:
        raise DTypeError(
            f"{name}: needs floats, got {result.dtype} of shape {result.shape}; convert with astype('f32')"
        )
    return result


def optional_floats(name: str, role: str, value: Any, shape: Shape, beside: Tensor) -> Tensor | None:
    """Return None, or `value` as floats, which must have `shape` to go with `beside`."""
    if value is None:
        return None
    result = floats(name, value)
    if result.shape != shape:
        raise ShapeError(f"{name}: {role} must have shape {shape} to go with {beside.shape}, got {result.shape}")
    return result


def is_scalar(value: Any) -> TypeGuard[float]:
    """Tell whether `value` is a real number of Python's or NumPy's."""
    return not isinstance(value, Tensor) and isinstance(value, numbers.Real)


def number(name: str, role: str, value: Any, least: float = -math.inf) -> float:
    """Return `value` as a float, which must not be NaN or below `least`."""
    if not is_scalar(value) or not value >= least:
        bound = f" of at least {least}" if least > -math.inf else ""
        raise GraphError(f"{name}: {role} must be a Python number{bound}, got {value!r}")
    return float(value)


def integer(name: str, role: str, value: Any, least: int = -MAX_AXIS) -> int:
    """Return `value` as an int, which must fit in 32 bits and not be below `least`."""
    is_whole = type(value) is int or isinstance(value, numbers.Integral)  # the first is quicker
    if not is_whole or not least <= operator.index(value) <= MAX_AXIS:
        bound = f" of at least {least}" if least > -MAX_AXIS else ""
        raise GraphError(f"{name}: {role} must be a 32-bit whole number{bound}, got {value!r}")
    return operator.index(value)


def integers(
    name: str,
    role: str,
    values: Any,
    least: int = -MAX_AXIS,
    count: int | None = None,
) -> tuple[int, ...]:
    """Return `values` as a tuple of ints. A single one stands for `count` of them."""
    if isinstance(values, (tuple, Sequence, np.ndarray)) and np.iterable(values):
        items = list(values)
    else:
        items = [values] * (count or 1)
    if count is not None and len(items) != count:
        raise GraphError(f"{name}: {role} takes one number or {count}, got {values!r}")
    return tuple(integer(name, role, item, least) for item in items)


def choice(name: str, role: str, value: Any, allowed: Sequence[str]) -> str:
    """Return `value`, which must be one of `allowed`."""
    if not isinstance(value, str) or value not in allowed:
        raise GraphError(f"{name}: {role} must be one of {', '.join(allowed)}; got {value!r}")
    return value


def axis_of(name: str, x: Tensor, axis: Any, extra: int = 0) -> int:
    """Return an axis of x, counted from the front.

    `extra` is how many axes the op is about to add.
    """
    index = integer(name, "axis", axis)
    count = x.ndim + extra
    if not -count <= index < count:
        raise ShapeError(f"{name}: shape {x.shape} has no axis {axis}")
    return index % count


def broadcast(name: str, *shapes: Shape, of: Sequence[Tensor] = ()) -> Shape:
    """Return the shape that `shapes` broadcast to.

    An error shows the whole shapes `of` these tensors, if any.
    """
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = [x.shape for x in of] if of else shapes
        raise ShapeError(f"{name}: shapes {' and '.join(map(str, shown))} do not broadcast") from None


def apply(
    op: Op,
    inputs: Sequence[Tensor | None],
    shape: Shape,
    dtype: DType | None = None,
    /,
    **attrs: Any,
) -> Tensor:
    """Add a node to the graph, and return its one result.

    Its type is by default that of the operands.
    """
    dtype = dtype or promote(*(x.dtype for x in inputs if x is not None))
    check_shape(op.name, shape)
    node = Node(op, inputs, attrs, [(shape, dtype)])
    return Tensor(shape, dtype, node)
