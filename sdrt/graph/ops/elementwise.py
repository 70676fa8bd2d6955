"""Comparisons, logic, selection, rounding and integer arithmetic: what ggml lacks, or does not do exactly.

They are all one op, whose attribute `operation` is among OPERATIONS. Its operands have its shape, or one value.
"""

import math
import numbers
from typing import Any

import numpy as np

from sdrt.errors import DTypeError
from sdrt.graph.dtypes import BOOL, F32, I32, DType, activation_type, as_dtype, promote
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import broadcast_to, cast
from sdrt.graph.tensor import Tensor

# `enum operation` in the CPU's elementwise.cpp has them in this order.
OPERATIONS = (
    *("where", "less", "less_equal", "equal", "not_equal", "maximum", "minimum"),
    *("add", "subtract", "multiply", "floor_divide", "remainder"),  # of integers
    *("round", "erf"),  # of floats
)
_ELEMENTWISE = declare("sdrt.elementwise", "a b condition")


def is_whole(value: Any) -> bool:
    """Say whether a number, an array or a tensor is of integers or booleans."""
    if isinstance(value, Tensor):
        return not value.dtype.is_float
    if checks.is_scalar(value):
        return isinstance(value, numbers.Integral)
    return getattr(getattr(value, "dtype", None), "kind", "f") in "biu"


def _of_one_kind(name: str, *values: Any) -> tuple[list[Tensor], DType]:
    """Make tensors that are all floats or all whole, and return them with their result's type.

    As in PyTorch, a Python number does not widen a float, and integers beside floats become floats.
    """
    tensors = [checks.tensor(name, value) for value in values]
    if not any(tensor.dtype.is_float for tensor in tensors):
        return tensors, BOOL if all(tensor.dtype is BOOL for tensor in tensors) else I32
    typed = (tensor.dtype for tensor, value in zip(tensors, values, strict=True) if not checks.is_scalar(value))
    dtype = promote(*(each for each in typed if each.is_float))
    return [tensor if tensor.dtype.is_float else cast(tensor, F32) for tensor in tensors], dtype


def _apply(name: str, operation: str, operands: list[Tensor], dtype: DType) -> Tensor:
    shape = checks.broadcast(name, *(x.shape for x in operands))
    inputs: list[Tensor | None] = [x if x.size == 1 else broadcast_to(x, shape) for x in operands]
    return checks.apply(_ELEMENTWISE, [*inputs, None, None][:3], shape, dtype, operation=operation)


def _compare(name: str, operation: str, a: Any, b: Any) -> Tensor:
    return _apply(name, operation, _of_one_kind(name, a, b)[0], BOOL)


def less(a: Any, b: Any) -> Tensor:
    """Compute a < b."""
    return _compare("less", "less", a, b)


def less_equal(a: Any, b: Any) -> Tensor:
    """Compute a <= b."""
    return _compare("less_equal", "less_equal", a, b)


def greater(a: Any, b: Any) -> Tensor:
    """Compute a > b."""
    return _compare("greater", "less", b, a)


def greater_equal(a: Any, b: Any) -> Tensor:
    """Compute a >= b."""
    return _compare("greater_equal", "less_equal", b, a)


def equal(a: Any, b: Any) -> Tensor:
    """Compute a == b. NaN equals nothing."""
    return _compare("equal", "equal", a, b)


def not_equal(a: Any, b: Any) -> Tensor:
    """Compute a != b."""
    return _compare("not_equal", "not_equal", a, b)


def booleans(name: str, value: Any) -> Tensor:
    result = checks.tensor(name, value)
    if result.dtype is not BOOL:
        raise DTypeError(
            f"{name}: needs booleans, got {result.dtype} of shape {result.shape}; compare it, as in x != 0"
        )
    return result


def logical_and(a: Any, b: Any) -> Tensor:
    """Compute a & b, of booleans."""
    return _apply("logical_and", "minimum", [booleans("logical_and", x) for x in (a, b)], BOOL)


def logical_or(a: Any, b: Any) -> Tensor:
    """Compute a | b, of booleans."""
    return _apply("logical_or", "maximum", [booleans("logical_or", x) for x in (a, b)], BOOL)


def logical_xor(a: Any, b: Any) -> Tensor:
    """Compute a ^ b, of booleans."""
    return _apply("logical_xor", "not_equal", [booleans("logical_xor", x) for x in (a, b)], BOOL)


def logical_not(x: Any) -> Tensor:
    """Compute ~x, of booleans."""
    return equal(booleans("logical_not", x), False)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """Take a where the condition holds, and b elsewhere. What is not taken may be infinite or NaN."""
    choices, dtype = _of_one_kind("where", a, b)
    return _apply("where", "where", [*choices, booleans("where", condition)], dtype)


def maximum(a: Any, b: Any) -> Tensor:
    """Take the larger of each pair, or NaN if either is."""
    return _apply("maximum", "maximum", *_of_one_kind("maximum", a, b))


def minimum(a: Any, b: Any) -> Tensor:
    """Take the smaller of each pair, or NaN if either is."""
    return _apply("minimum", "minimum", *_of_one_kind("minimum", a, b))


def of_integers(operation: str, a: Any, b: Any) -> Tensor:
    """Apply one of the arithmetic operations. As in NumPy, results wrap around at 32 bits."""
    operands, dtype = _of_one_kind(operation, a, b)
    if dtype is not I32:
        remedy = "use & and |, or astype('i32')" if dtype is BOOL else "for floats, use ops.floor(a / b)"
        raise DTypeError(f"{operation}: needs integers, got {operands[0].dtype} and {operands[1].dtype}; {remedy}")
    return _apply(operation, operation, operands, I32)


def floor_divide(a: Any, b: Any) -> Tensor:
    """Compute a // b, of integers. Dividing by 0 gives 0."""
    return of_integers("floor_divide", a, b)


def remainder(a: Any, b: Any) -> Tensor:
    """Compute a % b, of integers, which has the sign of b. Dividing by 0 gives 0."""
    return of_integers("remainder", a, b)


def round(x: Any) -> Tensor:
    """Round to the nearest whole number, and a half to the even one."""
    x = checks.floats("round", x)
    return _apply("round", "round", [x], activation_type(x.dtype))


def erf(x: Any) -> Tensor:
    """Compute the error function."""
    x = checks.floats("erf", x)
    return _apply("erf", "erf", [x], activation_type(x.dtype))


def astype(x: Any, dtype: Any) -> Tensor:
    """Round to f32, f16 or bf16, truncate to i32, or make bool, which is x != 0."""
    return not_equal(x, 0) if as_dtype(dtype) is BOOL else cast(x, dtype)


def additive_mask(keeps: Tensor) -> Tensor:
    """Turn attention's boolean mask into 0 where a key counts, and -inf elsewhere."""
    return where(keeps, np.float32(0), np.float32(-math.inf))
