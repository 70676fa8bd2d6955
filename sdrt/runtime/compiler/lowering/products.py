"""Products: linear layers, batched matrices, convolution and attention."""

import math
from collections.abc import Sequence

from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.dtypes import F16, F32, DType
from sdrt.graph.node import Node
from sdrt.graph.scaled import E4M3, ScaledWeight
from sdrt.kernels.formats import Format
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.compiler.lowering.arithmetic import scale_and_shift
from sdrt.runtime.compiler.lowering.context import Context, Dense
from sdrt.runtime.compiler.lowering.movement import broadcast, pad, read_weight_as_stored
from sdrt.runtime.compiler.lowering.rules import lowers, read_plain
from sdrt.runtime.compiler.value import Value

_FLASH_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 256)  # those that ggml's GPU kernels take without grouped queries
_DIRECT_LIMIT = 1 << 20  # ggml's direct convolution asserts that a patch and its results fit in 16 MiB


def _without_low_rank(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    return node.inputs[3] is None


def _is_plain_linear(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    return _without_low_rank(node, device, precision) and not isinstance(node.inputs[1], ScaledWeight)


def _product(c: Context, weight: CData, x: CData) -> CData:
    """Left to itself, ggml narrows activations to the weight's type, and cuBLAS sums in F16. Either can overflow."""
    if weight.type == E4M3.ggml or (c.is_cpu and not lib.ggml_is_quantized(weight.type)):
        weight = c.widened(weight)
    result = c.mul_mat(weight, x)
    if weight.type == lib.GGML_TYPE_F16:
        lib.ggml_prec_set_acc(result, lib.GGML_PREC_F32)
    elif not c.is_cpu and lib.ggml_is_quantized(weight.type):
        lib.ggml_prec_set_acc(result, lib.GGML_PREC_BF16)
    return result


def _product_in_range(c: Context, weight: CData, x: CData) -> CData:
    """Where activations, or their sums over a block, are held in F16, each row is first brought to unit size."""
    if c.is_cpu:
        narrows = lib.ggml_get_type_traits_cpu(weight.type).vec_dot_type == lib.GGML_TYPE_Q8_1
    else:
        narrows = weight.type == F16.ggml or lib.ggml_is_quantized(weight.type)
    if not narrows:
        return _product(c, weight, x)
    size = c.scale_bias(c.mean(c.abs(x)), 1, 1e-30)
    return c.mul(_product(c, weight, c.div(x, size)), size)


@lowers("linear", reads=read_weight_as_stored, when=_is_plain_linear)
def _linear(c: Context, out: Value, x: Dense, weight: Dense, bias: Dense | None, *_: None) -> CData:
    return scale_and_shift(c, Dense(_product_in_range(c, c.rows(weight), c.rows(x)), out.shape), None, bias)


def _read_second_transposed(node: Node, position: int) -> Format:
    ndim = node.present_inputs[position].ndim
    return Format(F32, (*range(ndim - 2), ndim - 1, ndim - 2) if position else None)


@lowers("matmul", reads=_read_second_transposed)
def _matmul(c: Context, out: Value, a: Dense, b: Dense) -> CData:
    if math.prod(b.shape[:-2]) == 1:
        return c.mul_mat(c.rows(b), c.rows(a))
    full = (c.shaped(broadcast(c, x, out.shape[:-2] + x.shape[-2:]), -1, *x.shape[-2:]) for x in (b, a))
    return c.mul_mat(*full)


def _read_unquantised(node: Node, position: int) -> Format:
    stored = read_weight_as_stored(node, position)
    return read_plain(node, position) if stored.dtype.quantised or stored.dtype is E4M3 else stored


@lowers("conv2d", reads=_read_unquantised, when=_without_low_rank)
def _conv2d(
    c: Context,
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
    even = [min(sides) for sides in padding]
    x = pad(
        c, x, [(0, 0), (0, 0), *((before - n, after - n) for (before, after), n in zip(padding, even, strict=True))]
    )
    geometry = (*stride[::-1], *even[::-1], *dilation[::-1])
    (batch, out_channels, *size), patch = out.shape, math.prod(weight.shape[1:])
    kernel, picture = c.shaped(weight.data, *weight.shape), c.shaped(x.data, batch * groups, -1, *x.shape[2:])
    if c.is_cpu and groups == 1 and patch + out_channels < _DIRECT_LIMIT:
        result = c.conv_2d_direct(c.widened(kernel), picture, *geometry)
    else:
        patches = c.shaped(c.im2col(kernel, picture, *geometry, True, F32.ggml), batch, groups, math.prod(size), patch)
        result = c.cont(c.transpose(_product(c, c.shaped(kernel, groups, -1, patch), patches)))
    return scale_and_shift(c, Dense(result, out.shape), None, bias, trailing_axes=2)


def _is_flash(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    """Masks, and keys on a GPU, would be narrowed to F16."""
    q, _, v, *mask = node.present_inputs
    narrow = (precision or node.results[0][1]) is F16 and q.shape[-1] in _FLASH_HEAD_SIZES
    plain = not mask and not node.attrs["causal"] and "cap" not in node.attrs
    return plain and q.shape[-1] == v.shape[-1] and (device.kind == "cpu" or narrow)


@lowers("attention", when=_is_flash, result_order=(0, 2, 1, 3))
def _attention(c: Context, out: Value, q: Dense, k: Dense, v: Dense, *_: None, scale: float, causal: bool) -> CData:
    query, keys, values = (c.shaped(x.data, *x.shape) for x in (q, k, v))
    if not c.is_cpu:
        keys, values = c.cast(keys, F16.ggml), c.cast(values, F16.ggml)
    result = c.flash_attn_ext(query, keys, values, ffi.NULL, scale, 0, 0)
    lib.ggml_prec_set_acc(result, lib.GGML_PREC_F32)
    return result


@lowers("gated_delta")
def _gated_delta(
    c: Context, out: Value, q: Dense, k: Dense, v: Dense, decay: Dense, rate: Dense, zeros: Dense
) -> CData:
    vectors = (c.shaped(x.data, *x.shape) for x in (q, k, v))
    scalars = (c.shaped(x.data, *x.shape, 1) for x in (decay, rate))
    with_state = c.gated_delta_net(*vectors, *scalars, c.shaped(zeros.data, *zeros.shape), 1)
    return c.cont(c.view_1d(with_state, math.prod(out.shape), 0))
