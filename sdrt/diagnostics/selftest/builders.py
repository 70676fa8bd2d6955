"""Functions that build the test cases in cases.py.

A linear layer has `rows` of input, `width` outputs and `depth` inputs.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sdrt import ops
from sdrt.diagnostics.selftest.case import Case
from sdrt.graph.dtypes import F32, Shape
from sdrt.graph.scaled import RequantisedWeight
from sdrt.graph.tensor import Node, Tensor, outputs_of
from sdrt.kernels.formats import QUANTISE_ROWS
from sdrt.nets.blocks import QKV, attend, split_heads
from sdrt.nets.positions import Rope


def convolution(x: Shape, weight: Shape, addend: Shape = (), upsample: bool = False, **options: Any) -> Case:
    """Build a convolution. A norm comes first, so that the picture arrives in 16 bits."""
    options = {"padding": 1, **options}

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = ops.group_norm(x, 1)
        if upsample:
            x = ops.upsample(x)
        return ops.conv2d(x, weight, bias, **options)

    def convolve_and_add(x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return addend + convolve(x, weight, bias)

    weights = [weight, weight[:1]]
    if addend:
        return Case("group_norm conv2d", convolve_and_add, [x, addend], weights)
    return Case("group_norm conv2d", convolve, [x], weights)


def frames_convolution(frame: Shape, out_channels: int) -> Case:
    """Build a video VAE's convolution of three frames, which are kept in 16 bits."""

    def function(earliest: Tensor, earlier: Tensor, x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        frames = [each.astype("f16") for each in (earliest, earlier, x)]
        return addend + ops.conv2d(ops.concat(frames, 1), weight, bias, padding=1)

    inputs = [frame, frame, frame, (frame[0], out_channels, *frame[2:])]
    weights = [(out_channels, 3 * frame[1], 3, 3), (out_channels,)]
    return Case("conv2d_of_frames", function, inputs, weights, precise=True, precision="f16")


def stream_convolution(x: Shape, weight: Shape, upsample: bool = False, **options: Any) -> Case:
    """Build a convolution of a residual stream that lies past F16's range, as in a VAE."""

    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.conv2d(ops.upsample(x) if upsample else x, weight, bias, **options)

    return Case("conv2d", function, [x], [weight, weight[:1]], gain=1e6, precise=True)


def group_norm(x: Shape, groups: int, offset: float = 0) -> Case:
    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.silu(ops.group_norm(x, groups, weight, bias))

    channels = x[1]
    return Case("group_norm", function, [x], [(channels,), (channels,)], offset=offset)


def attention(q: Shape, keys: int, kv_heads: int = 0, mask: Shape = (), by_head: bool = False, **options: Any) -> Case:
    """Build attention with tokens before heads, as a linear layer leaves them.

    With `by_head`, each head has a slope and a sink.
    """
    batch, _, heads, head_size = q
    kv = (batch, keys, kv_heads or heads, head_size)
    inputs = [q, kv, kv]
    weights: list[Shape] = []
    extra_names = []
    if mask:
        inputs.append(mask)
        extra_names.append("mask")
    if by_head:
        weights += [(heads,), (heads,)]
        extra_names += ["slopes", "sinks"]

    def function(q: Tensor, k: Tensor, v: Tensor, *extras: Tensor) -> Tensor:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        named: dict[str, Any] = dict(zip(extra_names, extras, strict=True))
        return ops.attention(q, k, v, **named, **options).swapaxes(1, 2)

    return Case("attention", function, inputs, weights)


def cached_attention(tokens: int) -> Case:
    """Build grouped attention over a cache that is partly in use."""
    shapes: list[Shape] = [(tokens, 4, 64), (tokens, 2, 64), (tokens, 2, 64), (300, 2, 64), (300, 2, 64)]
    return Case(
        "cached_attention", lambda q, k, v, keys, values: ops.cached_attention(q, k, v, keys, values, 211), shapes
    )


def sage(mode: str, q: Shape, keys: int, kv_heads: int = 0, v_mean: float = 0) -> Case:
    """Build Sage attention, on keys whose channels have means far from zero."""
    exact = attention(q, keys, kv_heads)
    offsets = np.linspace(-8, 8, q[3], dtype=np.float32)

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return exact.function(q, k + offsets, v + v_mean)

    return replace(exact, kernels="sage_attention", function=function, attention=mode)


def modulated_norm(x: Tensor, modulation: Tensor) -> Tensor:
    shift, scale = ops.split(modulation, 2, -1)
    return ops.layer_norm(x) * (1 + scale) + shift


def _after_norm(rows: int, depth: int, layer: Callable[..., Tensor], weights: list[Shape], *inputs: Shape) -> Case:
    """Build layer(x, *inputs, *weights), where x comes from a modulated norm."""

    def function(x: Tensor, modulation: Tensor, *others: Tensor) -> Tensor:
        return layer(modulated_norm(x, modulation), *others)

    return Case("rows linear", function, [(rows, depth), (1, 2 * depth), *inputs], weights)


def linear_gelu(rows: int, width: int, depth: int) -> Case:
    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.gelu(ops.linear(x, weight, bias), "tanh")

    return _after_norm(rows, depth, layer, [(width, depth), (width,)])


def linear_geglu(rows: int, width: int, depth: int) -> Case:
    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.glu(ops.linear(x, weight, bias), "gelu")

    return _after_norm(rows, depth, layer, [(width, depth), (width,)])


def linear_gated(rows: int, width: int, depth: int, gating: Callable[..., Tensor]) -> Case:
    """Build two linear layers of one input, which `gating` combines."""

    def layer(x: Tensor, up: Tensor, gate: Tensor) -> Tensor:
        return gating(ops.linear(x, up), ops.linear(x, gate))

    return _after_norm(rows, depth, layer, [(width, depth), (width, depth)])


def linear_residual(rows: int, width: int, depth: int) -> Case:
    def layer(x: Tensor, stream: Tensor, gate: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return stream + gate * ops.linear(x, weight, bias)

    return _after_norm(rows, depth, layer, [(width, depth), (width,)], (rows, width), (1, width))


def linear_heads(rows: int, heads: int, size: int, depth: int, interleaved: bool) -> Case:
    """Build a linear layer whose heads are normed and rotated, as queries and keys are."""

    def layer(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
        x = ops.linear(x, weight).reshape(rows, heads, size)
        return ops.rope(ops.rms_norm(x, gain), cos, sin, interleaved)

    table = (rows, 1, size // 2)
    return _after_norm(rows, depth, layer, [(heads * size, depth), (size,)], table, table)


def linear_of_concat(rows: int, width: int, first_depth: int, second_depth: int) -> Case:
    def function(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        return ops.linear(ops.concat([ops.rms_norm(a), ops.rms_norm(b)], -1), weight)

    inputs: list[Shape] = [(rows, first_depth), (rows, second_depth)]
    return Case("rows rows linear", function, inputs, [(width, first_depth + second_depth)])


def linear_lora(rows: int, width: int, depth: int, stored: str, rank: int = 20) -> Case:
    """Build a quantised linear layer with an unquantised low-rank term."""

    def layer(x: Tensor, weight: Tensor, bias: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return ops.silu(ops.linear(x, weight, bias, (down, up)))

    case = _after_norm(rows, depth, layer, [(width, depth), (width,), (rank, depth), (width, rank)])
    kernels = "rows rows linear linear" if stored == "int8" else "rows linear linear"
    return replace(case, kernels=kernels, stored=stored, stored_count=1, quantises=stored == "int8")


def in_8_bits(case: Case, stored: str = "int8", kernels: str = "rows linear") -> Case:
    """Give a case 8-bit weights and activations."""
    return replace(case, kernels=kernels, stored=stored, quantises=True)


def requantised(case: Case, stored: str) -> Case:
    """Give a case of one matrix an INT8 product, for which that is requantised from blocks of the type `stored`."""

    def function(*operands: Any) -> Tensor:
        return case.function(*(RequantisedWeight(x) if x.dtype.quantised else x for x in operands))

    return replace(in_8_bits(case, stored, "rows requantise linear"), function=function, partner="requantise")


def int8_lora(rows: int, width: int, depth: int, rank: int = 20) -> Case:
    """Build an INT8 layer with a low-rank term whose first factor is INT8 too, and so shares its input."""

    def layer(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return ops.linear(x, weight, None, (down, up))

    case = _after_norm(rows, depth, layer, [(width, depth), (rank, depth), (width, rank)])
    return replace(in_8_bits(case, kernels="rows linear linear"), stored_count=2)


def gated_int8_loras(rows: int, width: int, depth: int, ranks: tuple[int, int]) -> Case:
    """Build SwiGLU of two such layers."""

    def layer(x: Tensor, up: Tensor, gate: Tensor, *factors: Tensor) -> Tensor:
        first, second = zip(factors[:2], factors[2:], strict=True)
        return ops.linear(x, up, None, first) * ops.silu(ops.linear(x, gate, None, second))

    weights: list[Shape] = [(width, depth), (width, depth)]
    weights += [(rank, depth) for rank in ranks] + [(width, rank) for rank in ranks]
    case = _after_norm(rows, depth, layer, weights)
    return replace(in_8_bits(case, kernels="rows linear linear linear"), stored_count=4)


def projected_sage(
    lengths: tuple[int, ...], heads: int, kv_heads: int, depth: int, rank: int = 0, gain: float = 2
) -> Case:
    """Build Sage attention over joined sequences, each with its own INT8 layers for q, k and v.

    Keys have a large mean, which RoPE leaves in the channels that it turns slowly. With a `rank`, the k and v of a
    single sequence have a LoRA. `gain` is that of the queries.
    """

    def project(x: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *factors: Tensor) -> QKV:
        low_rank = (factors[0], factors[1]) if factors else None
        rope = Rope(np.arange(len(x))[:, None], [128], 1e8, interleaved=True)
        biased = ops.linear(x, k, None, low_rank) + 4 * bias
        projected = gain * ops.linear(x, q), biased, ops.linear(x, v, None, low_rank)
        queries, keys, values = (split_heads(each, 128) for each in projected)
        return QKV(rope(queries), rope(ops.rms_norm(keys)), values)

    def function(*operands: Tensor) -> Tensor:
        weights = iter(operands[len(lengths) :])
        parts = [project(x, *itertools.islice(weights, len(shapes))) for x in operands[: len(lengths)]]
        return attend(functools.reduce(QKV.concat, parts))

    width = kv_heads * 128
    shapes: list[Shape] = [(heads * 128, depth), (width, depth), (width, depth), (width,)]
    if rank:
        shapes += [(rank, depth), (width, rank)]
    inputs: list[Shape] = [(length, depth) for length in lengths]
    case = Case("projected_sage", function, inputs, shapes * len(lengths), attention="sage2", precision="bf16")
    return replace(in_8_bits(case, kernels=case.kernels), stored_count=len(case.weights) - bool(rank))


def then_int8(case: Case, width: int, kernels: str, parts: Callable[..., list[Tensor]] = lambda y, x: [y]) -> Case:
    """Follow a case of INT8 weights by a layer of `width` inputs, on each of parts(its result, its first input)."""

    def function(*operands: Tensor) -> Tensor:
        result = case.function(*operands[:-1])
        return ops.concat([ops.linear(part, operands[-1]) for part in parts(result, operands[0])])

    weights = [*case.weights, (64, width)]
    return replace(case, kernels=kernels, function=function, weights=weights, stored_count=len(weights))


def through_int8_rows(x: Tensor) -> Tensor:
    """Quantise to INT8 rows, which no op asks for. Reading the result takes the conversion back.

    The case gives it a weight: the result could reuse an input's memory, and so look right without
    being written. That weight is F32, because BF16 values fall exactly between two codes, where
    either rounding is right.
    """
    return outputs_of(Node(QUANTISE_ROWS, [x], {}, [(x.shape, F32)]))[0]


def every_formula(x: Tensor, y: Tensor) -> Tensor:
    """Use each pointwise op that no other case has."""
    total = ops.softplus(x) + ops.gelu(x) * ops.quick_gelu(y)
    total = total - ops.sin(x) * ops.cos(y) / ops.sqrt(ops.exp(y))
    total = total + ops.log(abs(ops.clip(x, 0.5))) * ops.leaky_relu(y)
    return total + ops.relu(x) * ops.rsqrt(ops.square(y) + 1)
