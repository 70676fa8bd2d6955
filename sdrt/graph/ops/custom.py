"""Ops that users define."""

from collections.abc import Callable
from typing import Any

from sdrt.errors import DTypeError, GraphError
from sdrt.graph.dtypes import ACTIVATION_TYPES, DType, Shape, as_dtype
from sdrt.graph.op_registry import Op, declare
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Node, outputs_of

_users_ops: set[Op] = set()


def is_users(op: Op) -> bool:
    return op in _users_ops


def define_op(
    name: str,
    infer: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Define a new op, which is called as `op(*tensors, **attributes)`.

    `infer` takes the same arguments and returns the result's (shape, dtype), or a list of such
    pairs for several results. `reference` computes the op from other ops, and runs wherever no
    kernel takes it. Attributes are numbers, strings, None, and tuples of these.
    """
    op = declare(name, "", reference)
    _users_ops.add(op)

    def call(*operands: Any, **attrs: Any) -> Any:
        inputs = [None if value is None else checks.tensor(name, value) for value in operands]
        for key, value in attrs.items():
            if not _is_attribute(value):
                raise GraphError(f"{name}: attribute {key} must be a number, string or tuple, got {value!r:.80}")
        declared = infer(*inputs, **attrs)
        if isinstance(declared, list) and declared:
            results = [_checked_result(name, pair) for pair in declared]
            return tuple(outputs_of(Node(op, inputs, attrs, results)))
        [output] = outputs_of(Node(op, inputs, attrs, [_checked_result(name, declared)]))
        return output

    call.__name__ = name
    call.__qualname__ = name
    return call


def _is_attribute(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_attribute, value))
    return value is None or isinstance(value, str) or checks.is_scalar(value)


def _checked_result(name: str, pair: Any) -> tuple[Shape, DType]:
    """Check one (shape, dtype) that `infer` returned."""
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise GraphError(f"{name}: infer must return (shape, dtype) or a list of such pairs, got {pair!r}")
    sizes, type_name = pair
    dtype = as_dtype(type_name)
    if dtype not in ACTIVATION_TYPES:
        raise DTypeError(f"{name}: a result must be f32, f16, bf16 or i32, got {dtype}")
    shape = checks.integers(name, "shape", sizes)
    return checks.check_shape(name, shape), dtype
