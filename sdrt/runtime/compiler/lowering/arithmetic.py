"""Pointwise ops, sums and norms."""

import functools
import math

from sdrt.ggml.library import CData
from sdrt.graph.dtypes import Shape
from sdrt.runtime.compiler.lowering.context import Context, Dense
from sdrt.runtime.compiler.lowering.movement import broadcast, broadcast_runs
from sdrt.runtime.compiler.lowering.rules import Emit, lowers
from sdrt.runtime.compiler.value import Value

_SAME_NAME = "abs exp log sqrt sin cos tanh sigmoid silu softplus"
_POINTWISE = {**{name: name for name in _SAME_NAME.split()}, "square": "sqr", "gelu": "gelu_erf"}
_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_OVER_ROWS = {"sum": "sum_rows", "mean": "mean", "softmax": "soft_max"}


def _on_rows(op: str, c: Context, out: Value, x: Dense) -> CData:
    return getattr(c, op)(c.rows(x))


def binary(op: str, c: Context, shape: Shape, a: Dense, b: Dense) -> CData:
    """ggml repeats only the second operand, and along four axes at most."""
    if op in ("add", "mul") and math.prod(a.shape) < math.prod(b.shape):
        a, b = b, a
    first, (small, full) = broadcast(c, a, shape), broadcast_runs(b.shape, shape)
    if len(full) > 4 or small == full:  # in rows, which are what ggml shares among threads
        first, second = (c.rows(Dense(data, shape)) for data in (first, broadcast(c, b, shape)))
        return getattr(c, op)(first, second)
    return getattr(c, op)(c.shaped(first, *full), c.shaped(b.data, *small))


def _binary(op: str, c: Context, out: Value, a: Dense, b: Dense) -> CData:
    return binary(op, c, out.shape, a, b)


def _lower_all(table: dict[str, str], emit: Emit, any_order: bool) -> None:
    for name, op in table.items():
        lowers(name, any_order=any_order)(functools.partial(emit, op))


_lower_all(_POINTWISE, _on_rows, any_order=True)
_lower_all(_BINARY, _binary, any_order=True)
_lower_all(_OVER_ROWS, _on_rows, any_order=False)


@lowers("affine", any_order=True)
def _affine(c: Context, out: Value, x: Dense, scale: float, shift: float) -> CData:
    return c.scale_bias(c.rows(x), scale, shift)


def _keeping_nan(c: Context, x: Dense, result: CData) -> CData:
    """ggml's comparisons turn NaN into a number. sigmoid(x) * 0 is NaN where x is, and 0 elsewhere, infinities too."""
    return c.add(result, c.scale(c.sigmoid(c.rows(x)), 0))


@lowers("relu", any_order=True)
def _relu(c: Context, out: Value, x: Dense) -> CData:
    return _keeping_nan(c, x, c.relu(c.rows(x)))


@lowers("clip", any_order=True)
def _clip(c: Context, out: Value, x: Dense, low: float, high: float) -> CData:
    return _keeping_nan(c, x, c.clamp(c.rows(x), low, high))


@lowers("leaky_relu", any_order=True)
def _leaky_relu(c: Context, out: Value, x: Dense, slope: float) -> CData:
    return _keeping_nan(c, x, c.leaky_relu(c.rows(x), slope, False))


def scale_and_shift(c: Context, x: Dense, weight: Dense | None, bias: Dense | None, trailing_axes: int = 0) -> CData:
    for op, factor in (("mul", weight), ("add", bias)):
        if factor:
            x = Dense(binary(op, c, x.shape, x, Dense(factor.data, factor.shape + (1,) * trailing_axes)), x.shape)
    return x.data


def _standardised(c: Context, rows: CData, eps: float) -> CData:
    """On a GPU, ggml's own norm takes the variance as mean(x²) - mean(x)², which a near-constant row makes negative."""
    return c.norm(rows, eps) if c.is_cpu else c.rms_norm(c.sub(rows, c.mean(rows)), eps)


@lowers("layer_norm")
def _layer_norm(c: Context, out: Value, x: Dense, weight: Dense | None, bias: Dense | None, eps: float) -> CData:
    return scale_and_shift(c, Dense(_standardised(c, c.rows(x), eps), x.shape), weight, bias)


@lowers("rms_norm")
def _rms_norm(c: Context, out: Value, x: Dense, weight: Dense | None, bias: Dense | None, eps: float) -> CData:
    return scale_and_shift(c, Dense(c.rms_norm(c.rows(x), eps), x.shape), weight, bias)


@lowers("group_norm")
def _group_norm(
    c: Context, out: Value, x: Dense, weight: Dense | None, bias: Dense | None, eps: float, groups: int
) -> CData:
    normal = _standardised(c, c.shaped(x.data, x.shape[0] * groups, -1), eps)
    return scale_and_shift(c, Dense(normal, x.shape), weight, bias, trailing_axes=len(x.shape) - 2)
