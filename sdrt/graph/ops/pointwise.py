"""Arithmetic and activations, element by element, with NumPy's broadcasting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.dtypes import F32, promote
from sdrt.graph.op_registry import Op, declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.elementwise import is_whole, of_integers
from sdrt.graph.ops.shapes import cast, split
from sdrt.graph.tensor import Tensor

_ADD = declare("add", "a b", commutative=True)
_SUBTRACT = declare("subtract", "a b")
_MULTIPLY = declare("multiply", "a b", commutative=True)
_DIVIDE = declare("divide", "a b")
_AFFINE = declare("affine", "x")
_CLIP = declare("clip", "x")
_LEAKY_RELU = declare("leaky_relu", "x")
_GELU = declare("gelu", "x")


def _apply_unary(op: Op, x: Any, **attrs: float) -> Tensor:
    x = checks.floats(op.name, x)
    return checks.apply(op, [x], x.shape, **attrs)


def _as_floats(name: str, value: Any, beside: Any = None) -> Tensor:
    """Integers and booleans take the type of the floats beside them, or else F32."""
    x = checks.tensor(name, value)
    if x.dtype.is_float:
        return x
    return cast(x, promote(beside.dtype) if isinstance(beside, Tensor) and beside.dtype.is_float else F32)


def _apply_binary(op: Op, a: Any, b: Any) -> Tensor:
    a = _as_floats(op.name, a, beside=b)
    b = _as_floats(op.name, b, beside=a)
    return checks.apply(op, [a, b], checks.broadcast(op.name, a.shape, b.shape))


def _affine(name: str, x: Any, scale: float, shift: float) -> Tensor:
    """Compute x * scale + shift, for the op `name`.

    A Python number joins a tensor in this way, as an attribute, and leaves its type as it is.
    """
    return _apply_unary(_AFFINE, _as_floats(name, x), scale=float(scale), shift=float(shift))


def _define_unary(
    name: str,
    doc: str,
    reference: Callable[[Tensor], Tensor] | None = None,
    node_name: str = "",
) -> Callable[[Any], Tensor]:
    """Declare an op of one operand and no attributes, and return the function that applies it."""
    op = declare(node_name or name, "x", reference)

    def function(x: Any) -> Tensor:
        return _apply_unary(op, x)

    function.__name__ = name
    function.__qualname__ = name
    function.__doc__ = doc
    return function


def _gelu_tanh_reference(x: Tensor) -> Tensor:
    """Compute x (1 + tanh z) / 2, where z = sqrt(2 / π) (x + 0.044715 x³).

    That is x sigmoid(2z). ggml's own op reads a table of F16 values on the CPU.
    """
    slope = 2 * math.sqrt(2 / math.pi)
    twice_z = x * _apply_unary(_AFFINE, square(x), scale=slope * 0.044715, shift=slope)
    return x * sigmoid(twice_z)


abs = _define_unary("abs", "Compute |x|.")
floor = _define_unary("floor", "Round down to a whole number.", node_name="sdrt.floor")
exp = _define_unary("exp", "Compute e to the power x.")
log = _define_unary("log", "Compute the natural logarithm.")
sqrt = _define_unary("sqrt", "Compute the square root.")
square = _define_unary("square", "Compute x * x.")
sin = _define_unary("sin", "Compute the sine.")
cos = _define_unary("cos", "Compute the cosine.")
tanh = _define_unary("tanh", "Compute the hyperbolic tangent.")
sigmoid = _define_unary("sigmoid", "Compute 1 / (1 + exp(-x)).")
relu = _define_unary("relu", "Compute max(x, 0).")
silu = _define_unary("silu", "Compute x * sigmoid(x).")
softplus = _define_unary("softplus", "Compute log(1 + exp(x)).")
rsqrt = _define_unary("rsqrt", "Compute 1 / sqrt(x).", lambda x: 1 / sqrt(x))
quick_gelu = _define_unary("quick_gelu", "Compute x * sigmoid(1.702 x).", lambda x: x * sigmoid(x * 1.702))
_gelu_tanh = _define_unary("gelu_tanh", "Compute GELU's tanh approximation.", _gelu_tanh_reference)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """Compute x * Φ(x), exactly or with `approximate="tanh"`."""
    checks.choice("gelu", "approximate", approximate, ["none", "tanh"])
    return _gelu_tanh(x) if approximate == "tanh" else _apply_unary(_GELU, x)


def leaky_relu(x: Any, slope: float = 0.01) -> Tensor:
    """Compute x where it is positive, and slope * x elsewhere."""
    return _apply_unary(_LEAKY_RELU, x, slope=checks.number("leaky_relu", "slope", slope))


def clip(x: Any, low: float | None = None, high: float | None = None) -> Tensor:
    """Clamp x between `low` and `high`. None leaves that side open."""
    low = checks.number("clip", "low", -math.inf if low is None else low)
    high = checks.number("clip", "high", math.inf if high is None else high, least=low)
    return _apply_unary(_CLIP, x, low=low, high=high)


def add(a: Any, b: Any) -> Tensor:
    """Compute a + b."""
    if is_whole(a) and is_whole(b):
        return of_integers("add", a, b)
    if checks.is_scalar(a):
        a, b = b, a
    if checks.is_scalar(b):
        return _affine("add", a, scale=1, shift=b)
    return _apply_binary(_ADD, a, b)


def subtract(a: Any, b: Any) -> Tensor:
    """Compute a - b."""
    if is_whole(a) and is_whole(b):
        return of_integers("subtract", a, b)
    if checks.is_scalar(b):
        return _affine("subtract", a, scale=1, shift=-float(b))
    if checks.is_scalar(a):
        return _affine("subtract", b, scale=-1, shift=a)
    return _apply_binary(_SUBTRACT, a, b)


def multiply(a: Any, b: Any) -> Tensor:
    """Compute a * b."""
    if is_whole(a) and is_whole(b):
        return of_integers("multiply", a, b)
    if checks.is_scalar(a):
        a, b = b, a
    if checks.is_scalar(b):
        return _affine("multiply", a, scale=b, shift=0)
    return _apply_binary(_MULTIPLY, a, b)


def divide(a: Any, b: Any) -> Tensor:
    """Compute a / b."""
    if checks.is_scalar(b):
        reciprocal = 1 / float(b) if b else math.copysign(math.inf, b)
        return _affine("divide", a, scale=reciprocal, shift=0)
    if checks.is_scalar(a):
        b = _as_floats("divide", b)
        numerator = checks.tensor("divide", np.float32(a))
        return checks.apply(_DIVIDE, [numerator, b], b.shape, promote(b.dtype))
    return _apply_binary(_DIVIDE, a, b)


def power(x: Any, exponent: float) -> Tensor:
    """Raise x to a constant power. Whole powers are products, so they take negative x."""
    x = checks.floats("power", x)
    exponent = checks.number("power", "exponent", exponent)
    if not math.isfinite(exponent):
        raise GraphError(f"power: the exponent for shape {x.shape} must be finite, got {exponent}")
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent == 0.5:
        return sqrt(x)
    if not exponent.is_integer():
        return exp(log(x) * exponent)
    if exponent == 0:
        return checks.tensor("power", np.ones(x.shape, promote(x.dtype).numpy))
    # Square and multiply, for each of the exponent's bits after the first.
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = square(result)
        if bit == "1":
            result = result * x
    return result


_GATE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": sigmoid,
    "silu": silu,
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": _gelu_tanh,
}


def _glu_reference(x: Tensor, *, activation: str, gate_first: bool) -> Tensor:
    if gate_first:
        gate, value = split(x, 2, -1)
    else:
        value, gate = split(x, 2, -1)
    return value * _GATE_ACTIVATIONS[activation](gate)


_GLU = declare("glu", "x", _glu_reference)


def glu(x: Any, activation: str = "sigmoid", gate_first: bool = False) -> Tensor:
    """Apply a gated linear unit, such as GEGLU or SwiGLU: value * activation(gate).

    The last axis holds the values and then the gates, or with `gate_first` the reverse.
    """
    x = checks.floats("glu", x)
    activation = checks.choice("glu", "activation", activation, list(_GATE_ACTIVATIONS))
    if not x.shape or x.shape[-1] % 2:
        raise ShapeError(f"glu: the last axis of shape {x.shape} must have an even size")
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    return checks.apply(_GLU, [x], shape, activation=activation, gate_first=bool(gate_first))
