"""Ops that users define."""

from collections.abc import Callable
from typing import Any

from sdrt.errors import DTypeError, GraphError
from sdrt.graph.dtypes import ACTIVATION_TYPES, DType, Shape, as_dtype
from sdrt.graph.node import Node, declare
from sdrt.graph.ops import checks
from sdrt.graph.tensor import outputs_of


def define_op(name: str, infer: Callable[..., Any], reference: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A new op, called as `op(*tensors, **attributes)`.

    `infer` takes the same arguments and returns the result's (shape, dtype), or a list of such pairs for several
    results. `reference` computes the op from other ops, and runs wherever no kernel takes it. Attributes are numbers,
    strings, None, and tuples of these.
    """
    op = declare(name, "", reference)

    def call(*operands: Any, **attrs: Any) -> Any:
        inputs = [None if value is None else checks.tensor(name, value) for value in operands]
        for key, value in attrs.items():
            if not _is_small(value):
                raise GraphError(f"{name}: attribute {key} must be a number, string or tuple, got {value!r:.80}")
        declared = infer(*inputs, **attrs)
        several = isinstance(declared, list)
        results = [_result(name, pair) for pair in (declared if several and declared else [declared])]
        outputs = outputs_of(Node(op, inputs, attrs, results))
        return tuple(outputs) if several else outputs[0]

    call.__name__ = call.__qualname__ = name
    return call


def _is_small(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_small, value))
    return value is None or isinstance(value, str) or checks.is_scalar(value)


def _result(name: str, pair: Any) -> tuple[Shape, DType]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise GraphError(f"{name}: infer must return (shape, dtype) or a list of such pairs, got {pair!r}")
    if (dtype := as_dtype(pair[1])) not in ACTIVATION_TYPES:
        raise DTypeError(f"{name}: a result must be f32, f16, bf16 or i32, got {dtype}")
    return checks.check_shape(name, checks.integers(name, "shape", pair[0])), dtype
