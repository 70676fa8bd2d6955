"""Pointwise ops, sums and norms."""

import functools
import math

from sdrt.ggml.library import CData
from sdrt.graph.dtypes import Shape
from sdrt.runtime.compiler.lowering.context import Context, Dense
from sdrt.runtime.compiler.lowering.movement import broadcast, merge_broadcast_axes
from sdrt.runtime.compiler.lowering.rules import Emit, lowers
from sdrt.runtime.compiler.value import Value

# Ops that are one op of ggml: our name, and ggml's.
_POINTWISE = {
    "abs": "abs",
    "exp": "exp",
    "log": "log",
    "sqrt": "sqrt",
    "sin": "sin",
    "cos": "cos",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "softplus": "softplus",
    "square": "sqr",
    "sdrt.floor": "floor",
    "gelu": "gelu_erf",
}
_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_OVER_ROWS = {"sum": "sum_rows", "mean": "mean", "softmax": "soft_max"}


def _broadcasting(ggml_op: str, ctx: Context, shape: Shape, a: Dense, b: Dense) -> CData:
    """Apply a binary op of ggml to operands that broadcast to `shape`.

    ggml repeats only the second operand, and along four axes at most.
    """
    apply = getattr(ctx, ggml_op)
    if ggml_op in ("add", "mul") and math.prod(a.shape) < math.prod(b.shape):
        a, b = b, a
    full_a = broadcast(ctx, a, shape)
    b_sizes, full_sizes = merge_broadcast_axes(b.shape, shape)
    if len(full_sizes) > 4 or b_sizes == full_sizes:
        full_b = broadcast(ctx, b, shape)
        # In rows, which are what ggml shares among threads.
        return apply(ctx.rows(Dense(full_a, shape)), ctx.rows(Dense(full_b, shape)))
    return apply(ctx.shaped(full_a, *full_sizes), ctx.shaped(b.data, *b_sizes))


def _lower_unary(ggml_op: str, ctx: Context, out: Value, x: Dense) -> CData:
    apply = getattr(ctx, ggml_op)
    return apply(ctx.rows(x))


def _lower_binary(ggml_op: str, ctx: Context, out: Value, a: Dense, b: Dense) -> CData:
    return _broadcasting(ggml_op, ctx, out.shape, a, b)


def _register_all(table: dict[str, str], emit: Emit, any_order: bool) -> None:
    for op, ggml_op in table.items():
        register = lowers(op, any_order=any_order)
        register(functools.partial(emit, ggml_op))


_register_all(_POINTWISE, _lower_unary, any_order=True)
_register_all(_BINARY, _lower_binary, any_order=True)
_register_all(_OVER_ROWS, _lower_unary, any_order=False)


@lowers("sdrt.cumsum", when=lambda node, *_: node.present_inputs[0].dtype.is_float)
def _cumsum(ctx: Context, out: Value, x: Dense) -> CData:
    return ctx.cumsum(ctx.rows(x))


@lowers("affine", any_order=True)
def _affine(ctx: Context, out: Value, x: Dense, scale: float, shift: float) -> CData:
    return ctx.scale_bias(ctx.rows(x), scale, shift)


def _keeping_nan(ctx: Context, x: Dense, result: CData) -> CData:
    """Put the NaNs of `x` back into a result, since ggml's comparisons turn NaN into a number.

    sigmoid(x) * 0 is NaN where x is, and 0 elsewhere, at infinities too.
    """
    nan_or_zero = ctx.scale(ctx.sigmoid(ctx.rows(x)), 0)
    return ctx.add(result, nan_or_zero)


@lowers("relu", any_order=True)
def _relu(ctx: Context, out: Value, x: Dense) -> CData:
    return _keeping_nan(ctx, x, ctx.relu(ctx.rows(x)))


@lowers("clip", any_order=True)
def _clip(ctx: Context, out: Value, x: Dense, low: float, high: float) -> CData:
    return _keeping_nan(ctx, x, ctx.clamp(ctx.rows(x), low, high))


@lowers("leaky_relu", any_order=True)
def _leaky_relu(ctx: Context, out: Value, x: Dense, slope: float) -> CData:
    in_place = False
    return _keeping_nan(ctx, x, ctx.leaky_relu(ctx.rows(x), slope, in_place))


def scale_and_shift(ctx: Context, x: Dense, weight: Dense | None, bias: Dense | None, trailing_axes: int = 0) -> CData:
    """Compute x * weight + bias, with either absent.

    They repeat along the last `trailing_axes` of x.
    """
    for ggml_op, operand in (("mul", weight), ("add", bias)):
        if operand:
            per_channel = Dense(operand.data, operand.shape + (1,) * trailing_axes)
            x = Dense(_broadcasting(ggml_op, ctx, x.shape, x, per_channel), x.shape)
    return x.data


def _standardised(ctx: Context, rows: CData, eps: float) -> CData:
    """Bring each row to mean 0 and variance 1.

    On a GPU, ggml's own norm takes the variance as mean(x²) - mean(x)², which a near-constant row
    makes negative.
    """
    if ctx.is_cpu:
        return ctx.norm(rows, eps)
    centred = ctx.sub(rows, ctx.mean(rows))
    return _at_unit_size(ctx, centred, eps)


def _at_unit_size(ctx: Context, rows: CData, eps: float) -> CData:
    """Divide each row by its root mean square. Some of Vulkan's drivers take more than 65,535 only as a batch."""
    if ctx.kind == "vulkan" and rows.ne[1] > 65535:
        rows = ctx.shaped(rows, -1, 1, rows.ne[0])
    return ctx.rms_norm(rows, eps)


@lowers("layer_norm")
def _layer_norm(ctx: Context, out: Value, x: Dense, weight: Dense | None, bias: Dense | None, eps: float) -> CData:
    normalised = _standardised(ctx, ctx.rows(x), eps)
    return scale_and_shift(ctx, Dense(normalised, x.shape), weight, bias)


@lowers("rms_norm")
def _rms_norm(ctx: Context, out: Value, x: Dense, weight: Dense | None, bias: Dense | None, eps: float) -> CData:
    normalised = _at_unit_size(ctx, ctx.rows(x), eps)
    return scale_and_shift(ctx, Dense(normalised, x.shape), weight, bias)


@lowers("group_norm")
def _group_norm(
    ctx: Context, out: Value, x: Dense, weight: Dense | None, bias: Dense | None, eps: float, groups: int
) -> CData:
    batch, _, *spatial = x.shape
    one_row_per_group = ctx.shaped(x.data, batch * groups, -1)
    normalised = _standardised(ctx, one_row_per_group, eps)
    return scale_and_shift(ctx, Dense(normalised, x.shape), weight, bias, trailing_axes=len(spatial))
