"""The rest of op_cases.py's CASES: sums, norms, products, attention and the ops on pictures."""

import numpy as np
import torch
import torch.nn.functional as F
from op_cases import CASES, Case, any_shape, broadcastable, case, same_for_both

from sdrt import ops


@case
def sum_and_mean(draw):
    x = draw(*any_shape(draw, least=1)) + 1
    keep = bool(draw.size(0, 1))
    axes = tuple(draw.rng.permutation(x.ndim)[: draw.size(1, x.ndim)].tolist())
    return same_for_both(lambda x: x.sum(axes, keep) + x.mean(axes, keep) + x.mean(), [x])


@case
def softmax(draw):
    x = draw(*any_shape(draw, least=1)) * 9
    axis = draw.size(-x.ndim, x.ndim - 1)
    return Case(lambda x: ops.softmax(x, axis), lambda x: x.softmax(axis), [x])


@case
def layer_norm(draw):
    width = draw.size(3, 70)
    arguments = [draw(*any_shape(draw, most=4), width) + 2, draw(width), draw(width)]
    return Case(ops.layer_norm, lambda x, w, b: F.layer_norm(x, [width], w, b), arguments)


@case
def rms_norm(draw):
    width = draw.size(1, 70)
    return Case(
        ops.rms_norm,
        lambda x, w: F.rms_norm(x, [width], w, 1e-6),
        [draw(*any_shape(draw, most=4), width), draw(width)],
    )


@case
def group_norm(draw):
    groups = draw.size(1, 4)
    channels = draw.size(3, 9)
    x = draw(draw.size(1, 3), groups * channels, *any_shape(draw, most=3)) + 3
    arguments = [x, draw(groups * channels), draw(groups * channels)]
    ours = lambda x, w, b: ops.group_norm(x, groups, w, b)
    oracle = lambda x, w, b: F.group_norm(x, groups, w, b)
    return Case(ours, oracle, arguments)


@case
def linear(draw):
    outputs, inputs = draw.sizes(2, 1, 70)
    x = draw(*any_shape(draw, most=4), inputs)
    return Case(ops.linear, F.linear, [x, draw(outputs, inputs), draw(outputs)])


@case
def linear_low_rank(draw):
    outputs, inputs, rank = draw.sizes(3, 1, 30)
    arguments = [draw(3, inputs), draw(outputs, inputs), draw(rank, inputs), draw(outputs, rank)]
    return Case(
        lambda x, w, *pair: ops.linear(x, w, low_rank=pair),
        lambda x, w, down, up: F.linear(x, w + up @ down),
        arguments,
    )


@case
def matmul(draw):
    batch = any_shape(draw, most=3)
    rows, depth, columns = draw.sizes(3, 1, 20)
    a = draw(*broadcastable(draw, batch), rows, depth) if draw.size(0, 4) else draw(depth)
    b = draw(*broadcastable(draw, batch), depth, columns) if draw.size(0, 4) else draw(depth)
    return same_for_both(lambda a, b: a @ b, [a, b])


@case
def conv2d(draw):
    groups = draw.size(1, 2)
    stride = draw.sizes(2, 1, 3)
    dilation = draw.sizes(2, 1, 2)
    padding = draw.sizes(2, 0, 3), draw.sizes(2, 0, 3)
    weight = draw(groups * draw.size(1, 20), draw.size(), *draw.sizes(2, 1, 4))
    x = draw(draw.size(1, 3), groups * weight.shape[1], *draw.sizes(2, 7, 15))
    return Case(
        lambda x, w, b: ops.conv2d(x, w, b, stride, padding, dilation, groups),
        lambda x, w, b: F.conv2d(F.pad(x, padding[1] + padding[0]), w, b, stride, 0, dilation, groups),
        [x, weight, draw(len(weight))],
    )


@case
def conv2d_low_rank(draw):
    outputs, inputs, rank = draw.sizes(3)
    return Case(
        lambda x, w, *pair: ops.conv2d(x, w, stride=2, padding=1, low_rank=pair),
        lambda x, w, down, up: F.conv2d(x, w + torch.einsum("or,rikl->oikl", up, down), stride=2, padding=1),
        [draw(2, inputs, 5, 6), draw(outputs, inputs, 3, 3), draw(rank, inputs, 3, 3), draw(outputs, rank)],
    )


@case
def upsample(draw):
    x = draw(*draw.sizes(4))
    scale = draw.size(1, 7)
    size = draw.sizes(2, 1, 30)
    ours = lambda x: (ops.upsample(x, scale), ops.upsample(x, size=size))
    oracle = lambda x: (F.interpolate(x, scale_factor=scale), F.interpolate(x.float(), size))
    return Case(ours, oracle, [x])


@case
def avg_pool2d(draw):
    size = draw.size(1, 3)
    return Case(
        lambda x: ops.avg_pool2d(x, size),
        lambda x: F.avg_pool2d(x, size),
        [draw(*draw.sizes(4, 3))],
    )


@case
def max_pool2d(draw):
    size, stride = (draw.size(2, 3), draw.size(2, 3)), (draw.size(1, 3), draw.size(1, 2))
    options = size, stride, (draw.size(0, 1), draw.size(0, 1))
    return Case(lambda x: ops.max_pool2d(x, *options), lambda x: F.max_pool2d(x, *options), [draw(*draw.sizes(4, 3))])


@case
def glu(draw):
    def oracle(x):
        a, b = x.chunk(2, -1)
        return F.glu(x), F.silu(a) * b, a * F.gelu(b)

    ours = lambda x: (ops.glu(x), ops.glu(x, "silu", gate_first=True), ops.glu(x, "gelu"))
    return Case(ours, oracle, [draw(*any_shape(draw, most=3), 2 * draw.size())])


def attention_case(name, masked=False, causal=False):
    def build(draw):
        batch = any_shape(draw, most=2)
        kv_heads = draw.size(1, 3)
        queries, keys, size = draw.sizes(3, 1, 70)
        heads = kv_heads * draw.size(1, 2)
        value_size = draw.size() if masked else size
        arguments = [
            draw(*batch, heads, queries, size),
            draw(*batch, kv_heads, keys, size),
            draw(*batch, kv_heads, keys, value_size),
        ]
        if masked:
            mask = draw(*broadcastable(draw, (*batch, heads)), queries, keys)
            mask[..., : keys // 2] = -np.inf
            arguments.append(mask)
        oracle = lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True)
        return Case(lambda *x: ops.attention(*x, causal=causal), oracle, arguments)

    CASES[name] = build


attention_case("attention")
attention_case("attention_masked", masked=True)
attention_case("attention_causal", causal=True)


@case
def rope(draw):
    tokens = draw.size()
    pairs = draw.size()
    spare = draw.size(0, 3)

    def oracle(x, angle):
        turn = torch.exp(1j * angle)
        head = x[..., : 2 * pairs]
        rest = x[..., 2 * pairs :]
        halves = torch.complex(*head.chunk(2, -1)) * turn
        neighbours = torch.view_as_real(torch.complex(head[..., ::2], head[..., 1::2]) * turn).flatten(-2)
        return torch.cat([halves.real, halves.imag, rest], -1), torch.cat([neighbours, rest], -1)

    ours = lambda x, angle: [ops.rope(x, ops.cos(angle), ops.sin(angle), flag) for flag in (False, True)]
    return Case(ours, oracle, [draw(2, 3, tokens, 2 * pairs + spare), draw(tokens, pairs)])


@case
def timestep_embedding(draw):
    half = draw.size(2, 40)
    shift = draw.size(0, 1)

    def oracle(t):
        angle = t[:, None] * 10000 ** (-torch.arange(half).double() / (half - shift))
        return torch.cat([angle.sin(), angle.cos()], -1)

    ours = lambda t: ops.timestep_embedding(t, 2 * half, shift=shift, cos_first=False)
    return Case(ours, oracle, [np.abs(draw(3)) * 5])
