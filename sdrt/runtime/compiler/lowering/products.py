"""Products: linear layers, batched matrices, convolution and attention."""

import math
from collections.abc import Sequence

from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.graph.scaled import E4M3, ScaledWeight
from sdrt.graph.tensor import Node
from sdrt.kernels.formats import Format
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.compiler.lowering.arithmetic import scale_and_shift
from sdrt.runtime.compiler.lowering.context import MULTIPLY_IN_F16, Context, Dense
from sdrt.runtime.compiler.lowering.movement import broadcast, pad, read_weight_as_stored
from sdrt.runtime.compiler.lowering.rules import lowers, read_plain
from sdrt.runtime.compiler.value import Value

# Those that ggml's GPU kernels take without grouped queries.
_FLASH_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 256)
# In elements. ggml's direct convolution asserts that a patch and its results fit in 16 MiB.
_DIRECT_CONV_LIMIT = 1 << 20
MAX_PATCH_VALUES = 1 << 28  # that im2col makes at a time, which any device can hold in one buffer


def _has_no_lora(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    _x, _weight, _bias, lora_down, _lora_up = node.inputs
    return lora_down is None


def _is_plain_linear(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    weight = node.inputs[1]
    return _has_no_lora(node, device, precision) and not isinstance(weight, ScaledWeight)


def _mul_mat(ctx: Context, weight: CData, x: CData) -> CData:
    """Compute x @ weight.T with wide sums.

    Left to itself, ggml narrows activations to the weight's type, and cuBLAS sums in F16. Either can
    overflow.
    """
    if weight.type == E4M3.ggml or (ctx.is_cpu and not lib.ggml_is_quantized(weight.type)):
        weight = ctx.as_f32(weight)
    result = ctx.mul_mat(weight, x)
    if weight.type == lib.GGML_TYPE_F16 or ctx.multiplies_in_f16:
        lib.ggml_prec_set_acc(result, lib.GGML_PREC_F32)
    elif not ctx.is_cpu and lib.ggml_is_quantized(weight.type):
        lib.ggml_prec_set_acc(result, lib.GGML_PREC_BF16)
    return result


def _mul_mat_in_range(ctx: Context, weight: CData, x: CData) -> CData:
    """Compute x @ weight.T within F16's range.

    Where ggml holds activations, or their sums over a block, in F16, each row of x is first brought
    to unit size, and the result is scaled back.
    """
    if ctx.is_cpu:
        uses_f16 = lib.ggml_get_type_traits_cpu(weight.type).vec_dot_type == lib.GGML_TYPE_Q8_1
    elif ctx.multiplies_in_f16:
        uses_f16 = weight.type != BF16.ggml
    else:
        uses_f16 = weight.type == F16.ggml or lib.ggml_is_quantized(weight.type)
    if not uses_f16:
        return _mul_mat(ctx, weight, x)
    row_scale = _row_sizes(ctx, x)
    product = _mul_mat(ctx, weight, ctx.div(x, row_scale))
    return ctx.mul(product, row_scale)


def _row_sizes(ctx: Context, x: CData) -> CData:
    mean_magnitude = ctx.mean(ctx.abs(x))
    return ctx.scale_bias(mean_magnitude, 1, 1e-30)  # never 0


def _sample_sizes(ctx: Context, x: CData, batch: int) -> CData:
    """Compute each sample's root mean square, as (batch, 1, 1, 1). Divided by that, under 2**32 values fit F16."""
    mean_square = ctx.mean(ctx.shaped(ctx.mean(ctx.sqr(x)), batch, 1, 1, -1))
    return ctx.scale_bias(ctx.sqrt(mean_square), 1, 1e-20)


def _mul_f32(ctx: Context, b: CData, a: CData) -> CData:
    """Compute a @ b.T, of which either may be past F16's range."""
    if not ctx.multiplies_in_f16:
        return ctx.mul_mat(b, a)
    column_scale = _row_sizes(ctx, b)
    product = _mul_mat_in_range(ctx, ctx.div(b, column_scale), a)
    return ctx.mul(product, ctx.reshape_4d(column_scale, b.ne[1], 1, b.ne[2], b.ne[3]))


@lowers("linear", reads=read_weight_as_stored, when=_is_plain_linear)
def _linear(ctx: Context, out: Value, x: Dense, weight: Dense, bias: Dense | None, *_: None) -> CData:
    multiply = _mul_f32 if weight.data.type == F32.ggml else _mul_mat_in_range
    product = multiply(ctx, ctx.rows(weight), ctx.rows(x))
    return scale_and_shift(ctx, Dense(product, out.shape), None, bias)


def _suits_mul_mat_id(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    """On a GPU it cannot be captured. With some types of weight, it would hold activations or sums in F16."""
    stored = read_weight_as_stored(node, 1).dtype
    if device.kind != "cpu" or not stored.quantised:
        return device.kind == "cpu" and stored is F32
    return bool(lib.ggml_get_type_traits_cpu(stored.ggml).vec_dot_type != lib.GGML_TYPE_Q8_1)


@lowers("sdrt.expert_linear", reads=read_weight_as_stored, when=_suits_mul_mat_id)
def _expert_linear(ctx: Context, out: Value, x: Dense, weights: Dense, ids: Dense) -> CData:
    return ctx.mul_mat_id(
        ctx.shaped(weights.data, *weights.shape), ctx.shaped(x.data, -1, *x.shape[-2:]), ctx.rows(ids)
    )


def _read_second_transposed(node: Node, position: int) -> Format:
    """Ask for the second operand with its last two axes swapped, as ggml_mul_mat wants it."""
    if position == 0:
        return Format(F32)
    ndim = node.present_inputs[position].ndim
    return Format(F32, (*range(ndim - 2), ndim - 1, ndim - 2))


@lowers("matmul", reads=_read_second_transposed)
def _matmul(ctx: Context, out: Value, a: Dense, b: Dense) -> CData:
    if math.prod(b.shape[:-2]) == 1:
        return _mul_f32(ctx, ctx.rows(b), ctx.rows(a))

    def as_batch(x: Dense) -> CData:
        matrix_shape = x.shape[-2:]
        repeated = broadcast(ctx, x, out.shape[:-2] + matrix_shape)
        return ctx.shaped(repeated, -1, *matrix_shape)

    return _mul_f32(ctx, as_batch(b), as_batch(a))


def _read_unquantised(node: Node, position: int) -> Format:
    """Leave a weight in 16 bits, but ask for a quantised or FP8 one in F32."""
    stored = read_weight_as_stored(node, position)
    if stored.dtype.quantised or stored.dtype is E4M3:
        return read_plain(node, position)
    return stored


@lowers("conv2d", reads=_read_unquantised, when=_has_no_lora)
def _conv2d(
    ctx: Context,
    out: Value,
    x: Dense,
    weight: Dense,
    bias: Dense | None,
    *_: None,
    stride: Sequence[int],
    padding: Sequence[Sequence[int]],
    dilation: Sequence[int],
    groups: int,
) -> CData:
    """Convolve directly on the CPU where ggml can, and otherwise by im2col and a matrix product."""
    batch, out_channels, out_height, out_width = out.shape
    patch_size = math.prod(weight.shape[1:])
    is_direct = ctx.is_cpu and groups == 1 and patch_size + out_channels < _DIRECT_CONV_LIMIT
    band = out_height if is_direct else max(MAX_PATCH_VALUES // (batch * groups * out_width * patch_size), 1)

    # ggml pads both sides alike, so what one side has more is added first. Bands of rows take no padding from it.
    (top, bottom), (left, right) = padding
    pad_y = min(top, bottom) if band >= out_height else 0
    pad_x = min(left, right)
    x = pad(ctx, x, [(0, 0), (0, 0), (top - pad_y, bottom - pad_y), (left - pad_x, right - pad_x)])

    stride_y, stride_x = stride
    dilation_y, dilation_x = dilation
    geometry = (stride_x, stride_y, pad_x, pad_y, dilation_x, dilation_y)
    filters = ctx.shaped(weight.data, *weight.shape)
    pictures = ctx.shaped(x.data, *x.shape)
    if ctx.multiplies_in_f16:
        sizes = _sample_sizes(ctx, pictures, batch)
        pictures = ctx.div(pictures, sizes)
    pictures = ctx.shaped(pictures, batch * groups, -1, *x.shape[2:])

    def convolved(first: int) -> CData:
        """Make a band's results, as (batch, groups, channels of a group, pixels)."""
        part = pictures
        if band < out_height:
            height = (min(band, out_height - first) - 1) * stride_y + (weight.shape[2] - 1) * dilation_y + 1
            width, _, *outer = pictures.ne
            _, *strides = pictures.nb
            part = ctx.cont(ctx.view_4d(pictures, width, height, *outer, *strides, first * stride_y * strides[0]))
        is_2d = True
        patches = ctx.shaped(ctx.im2col(filters, part, *geometry, is_2d, F32.ggml), batch, groups, -1, patch_size)
        return ctx.cont(ctx.transpose(_mul_mat(ctx, ctx.shaped(filters, groups, -1, patch_size), patches)))

    if is_direct:
        result = ctx.conv_2d_direct(ctx.as_f32(filters), pictures, *geometry)
    else:
        result = _joined(ctx, [convolved(first) for first in range(0, out_height, band)])
    if ctx.multiplies_in_f16:
        result = ctx.mul(result, sizes)
    return scale_and_shift(ctx, Dense(result, out.shape), None, bias, trailing_axes=2)


def _joined(ctx: Context, parts: Sequence[CData]) -> CData:
    """Concatenate along the last axis, by halves."""
    half = len(parts) // 2
    return ctx.concat(_joined(ctx, parts[:half]), _joined(ctx, parts[half:]), 0) if half else parts[0]


def _suits_flash_attention(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    """Say whether ggml's flash attention can run a node.

    It narrows masks, and keys on a GPU, to F16.
    """
    q, _, v, *mask = node.present_inputs
    head_size = q.shape[-1]
    if mask or node.attrs["causal"] or "cap" in node.attrs or v.shape[-1] != head_size:
        return False
    if device.kind == "cpu":
        return True
    _, result_type = node.results[0]
    is_f16 = (precision or result_type) is F16 or device.kind in MULTIPLY_IN_F16
    return is_f16 and head_size in _FLASH_HEAD_SIZES


@lowers("attention", when=_suits_flash_attention, result_order=(0, 2, 1, 3))
def _attention(ctx: Context, out: Value, q: Dense, k: Dense, v: Dense, *_: None, scale: float, causal: bool) -> CData:
    queries = ctx.shaped(q.data, *q.shape)
    keys = ctx.shaped(k.data, *k.shape)
    values = ctx.shaped(v.data, *v.shape)
    if ctx.multiplies_in_f16:  # whatever the precision, which may have been chosen for its range
        key_sizes, value_sizes = (_sample_sizes(ctx, each, q.shape[0]) for each in (keys, values))
        queries, keys, values = ctx.mul(queries, key_sizes), ctx.div(keys, key_sizes), ctx.div(values, value_sizes)
    if not ctx.is_cpu:
        keys = ctx.cast(keys, F16.ggml)
        values = ctx.cast(values, F16.ggml)
    # No mask, no ALiBi bias and no soft cap.
    result = ctx.flash_attn_ext(queries, keys, values, ffi.NULL, scale, 0, 0)
    lib.ggml_prec_set_acc(result, lib.GGML_PREC_F32)
    return ctx.mul(result, value_sizes) if ctx.multiplies_in_f16 else result


@lowers("gated_delta")
def _gated_delta(
    ctx: Context, out: Value, q: Dense, k: Dense, v: Dense, decay: Dense, rate: Dense, zeros: Dense
) -> CData:
    queries = ctx.shaped(q.data, *q.shape)
    keys = ctx.shaped(k.data, *k.shape)
    values = ctx.shaped(v.data, *v.shape)
    decays = ctx.shaped(decay.data, *decay.shape, 1)
    rates = ctx.shaped(rate.data, *rate.shape, 1)
    initial_state = ctx.shaped(zeros.data, *zeros.shape)
    # ggml writes the final state after the outputs, and only those are wanted.
    outputs_and_state = ctx.gated_delta_net(queries, keys, values, decays, rates, initial_state, 1)
    return ctx.cont(ctx.view_1d(outputs_and_state, math.prod(out.shape), 0))
