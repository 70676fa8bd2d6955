"""Arithmetic and activations, element by element, with NumPy's broadcasting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.dtypes import promote
from sdrt.graph.node import Op, declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import split
from sdrt.graph.tensor import Tensor

_ADD, _SUBTRACT = declare("add", "a b", commutative=True), declare("subtract", "a b")
_MULTIPLY, _DIVIDE = declare("multiply", "a b", commutative=True), declare("divide", "a b")
_AFFINE, _CLIP, _LEAKY_RELU = declare("affine", "x"), declare("clip", "x"), declare("leaky_relu", "x")
_GELU = declare("gelu", "x")


def _unary(name: str, doc: str, reference: Callable[[Tensor], Tensor] | None = None) -> Callable[[Any], Tensor]:
    op = declare(name, "x", reference)

    def function(x: Any) -> Tensor:
        return _same_shape(op, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _same_shape(op: Op, x: Any, **attrs: float) -> Tensor:
    x = checks.floats(op.name, x)
    return checks.apply(op, [x], x.shape, **attrs)


def _gelu_tanh(x: Tensor) -> Tensor:
    # ggml's own reads a table of F16 values on the CPU. (1 + tanh z) / 2 is sigmoid(2z).
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * _same_shape(_AFFINE, square(x), scale=slope * 0.044715, shift=slope))


abs = _unary("abs", "|x|")
exp = _unary("exp", "e to the power x")
log = _unary("log", "The natural logarithm.")
sqrt = _unary("sqrt", "The square root.")
square = _unary("square", "x * x")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x))")
relu = _unary("relu", "max(x, 0)")
silu = _unary("silu", "x * sigmoid(x)")
softplus = _unary("softplus", "log(1 + exp(x))")
rsqrt = _unary("rsqrt", "1 / sqrt(x)", lambda x: 1 / sqrt(x))
quick_gelu = _unary("quick_gelu", "x * sigmoid(1.702 x)", lambda x: x * sigmoid(x * 1.702))
_tanh_gelu = _unary("gelu_tanh", "GELU's tanh approximation.", _gelu_tanh)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x * Φ(x), exactly or with `approximate="tanh"`."""
    exact = checks.choice("gelu", "approximate", approximate, ["none", "tanh"]) == "none"
    return _same_shape(_GELU, x) if exact else _tanh_gelu(x)


def leaky_relu(x: Any, slope: float = 0.01) -> Tensor:
    return _same_shape(_LEAKY_RELU, x, slope=checks.number("leaky_relu", "slope", slope))


def clip(x: Any, low: float | None = None, high: float | None = None) -> Tensor:
    low = checks.number("clip", "low", -math.inf if low is None else low)
    high = checks.number("clip", "high", math.inf if high is None else high, least=low)
    return _same_shape(_CLIP, x, low=low, high=high)


def _binary(op: Op, a: Any, b: Any) -> Tensor:
    a, b = checks.floats(op.name, a), checks.floats(op.name, b)
    return checks.apply(op, [a, b], checks.broadcast(op.name, a.shape, b.shape))


def _affine(name: str, x: Any, scale: float, shift: float) -> Tensor:
    """A Python number joins a tensor as an attribute, and leaves its type as it is."""
    return _same_shape(_AFFINE, checks.floats(name, x), scale=float(scale), shift=float(shift))


def add(a: Any, b: Any) -> Tensor:
    a, b = (b, a) if checks.is_scalar(a) else (a, b)
    return _affine("add", a, 1, b) if checks.is_scalar(b) else _binary(_ADD, a, b)


def subtract(a: Any, b: Any) -> Tensor:
    if checks.is_scalar(b):
        return _affine("subtract", a, 1, -float(b))
    return _affine("subtract", b, -1, a) if checks.is_scalar(a) else _binary(_SUBTRACT, a, b)


def multiply(a: Any, b: Any) -> Tensor:
    a, b = (b, a) if checks.is_scalar(a) else (a, b)
    return _affine("multiply", a, b, 0) if checks.is_scalar(b) else _binary(_MULTIPLY, a, b)


def divide(a: Any, b: Any) -> Tensor:
    if checks.is_scalar(b):
        return _affine("divide", a, 1 / float(b) if b else math.copysign(math.inf, b), 0)
    if checks.is_scalar(a):
        b = checks.floats("divide", b)
        return checks.apply(_DIVIDE, [checks.tensor("divide", np.float32(a)), b], b.shape, promote(b.dtype))
    return _binary(_DIVIDE, a, b)


def power(x: Any, exponent: float) -> Tensor:
    """x to a constant power. Whole powers are products, so they take negative x."""
    x, exponent = checks.floats("power", x), checks.number("power", "exponent", exponent)
    if not math.isfinite(exponent):
        raise GraphError(f"power: the exponent for shape {x.shape} must be finite, got {exponent}")
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent == 0.5:
        return sqrt(x)
    if exponent % 1:
        return exp(log(x) * exponent)
    if exponent == 0:
        return checks.tensor("power", np.ones(x.shape, promote(x.dtype).numpy))
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = square(result) * x if bit == "1" else square(result)
    return result


_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": sigmoid,
    "silu": silu,
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": _tanh_gelu,
}


def _glu(x: Tensor, *, activation: str, gate_first: bool) -> Tensor:
    value, gate = split(x, 2, -1)[:: -1 if gate_first else 1]
    return value * _GATES[activation](gate)


_GLU = declare("glu", "x", _glu)


def glu(x: Any, activation: str = "sigmoid", gate_first: bool = False) -> Tensor:
    """value * activation(gate), where the last axis holds the values and then the gates."""
    x, activation = checks.floats("glu", x), checks.choice("glu", "activation", activation, list(_GATES))
    if not x.shape or x.shape[-1] % 2:
        raise ShapeError(f"glu: the last axis of shape {x.shape} must have an even size")
    return checks.apply(
        _GLU, [x], (*x.shape[:-1], x.shape[-1] // 2), activation=activation, gate_first=bool(gate_first)
    )
