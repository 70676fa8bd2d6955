"""For every op: a function that draws (sdrt function, oracle, arguments). Oracles get F64 PyTorch tensors."""

import numpy as np
import torch
import torch.nn.functional as F

from sdrt import ops

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def any_shape(draw, least=0, most=6):
    return draw.sizes(draw.size(least, most), 1, 5)


def thinned(draw, shape):
    """A shape that broadcasts to `shape`."""
    return tuple(size if draw.size(0, 1) else 1 for size in shape)[draw.size(0, len(shape)) // 2 :]


def shuffled(draw, x):
    """Functions that give x in another order in memory, by way of a transposed argument."""
    axes = tuple(draw.rng.permutation(x.ndim).tolist())
    back = tuple(np.argsort(axes).tolist())
    return x.transpose(
        axes
    ).copy(), lambda y: y.permute(back) if isinstance(y, torch.Tensor) else ops.transpose(y, back)


def _unary(name, ours, oracle, positive=False):
    def build(draw):
        x = draw(*any_shape(draw), draw.size(9, 40)) * 3  # enough values that not all are in a flat tail
        return ours, oracle, [np.abs(x) + 0.1 if positive else x]

    CASES[name] = build


for _name in ["abs", "exp", "sin", "cos", "tanh", "sigmoid", "relu", "square"]:
    _unary(_name, getattr(ops, _name), getattr(torch, _name))
for _name in ["log", "sqrt", "rsqrt"]:
    _unary(_name, getattr(ops, _name), getattr(torch, _name), positive=True)
for _name in ["silu", "gelu", "softplus", "leaky_relu"]:
    _unary(_name, getattr(ops, _name), getattr(F, _name))
_unary("gelu_tanh", lambda x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"))
_unary("quick_gelu", ops.quick_gelu, lambda x: x * torch.sigmoid(1.702 * x))
_unary("clip", lambda x: ops.clip(x, -1, 2) + ops.clip(x, high=0), lambda x: x.clip(-1, 2) + x.clip(max=0))
_unary("scalars", *[lambda x: (2 - x) * 3 / 7 + 1 - (-x) * np.float32(0.5) + 1 / (abs(x) + 1)] * 2)
_unary("power", *[lambda x: x**2 + x**5 + x**0 + x**1] * 2)
_unary("power_fractional", *[lambda x: x**0.5 + x**-1.5 + x**-2] * 2, positive=True)
_unary(
    "cast", lambda x: (x * 9).astype("i32").astype("f32") + x.astype(np.float32), lambda x: (x.float() * 9).trunc() + x
)


def _binary(name, function):
    def build(draw):
        shape = any_shape(draw, most=7)
        a, b = draw(*thinned(draw, shape)), np.asarray(np.abs(draw(*thinned(draw, shape))) + 0.5)
        (a, restore_a), (b, restore_b) = shuffled(draw, a), shuffled(draw, b)
        return *[lambda a, b: function(restore_a(a), restore_b(b))] * 2, [a, b]

    CASES[name] = build


_binary("add", lambda a, b: a + b)
_binary("subtract", lambda a, b: a - b)
_binary("multiply", lambda a, b: a * b)
_binary("divide", lambda a, b: a / b)


@case
def transpose(draw):
    x, restore = shuffled(draw, draw(*draw.sizes(draw.size(4, 8), 1, 3)))
    return restore, restore, [x]


@case
def swapaxes(draw):
    x = draw(*any_shape(draw, least=1))
    axes = draw.sizes(2, -x.ndim, x.ndim - 1)
    return *[lambda x: x.swapaxes(*axes)] * 2, [x]


@case
def reshape(draw):
    x, restore = shuffled(draw, draw(*(draw.rng.choice([1, 2, 4, 6]) for _ in range(draw.size(1, 5)))))
    factors = [p for size in restore(torch.from_numpy(x)).shape for p in {4: (2, 2), 6: (2, 3)}.get(size, (size,))]
    cuts = sorted(draw.sizes(draw.size(0, 4), 0, len(factors)))
    shape = [int(np.prod(part)) for part in np.split(factors, cuts)]
    return *[lambda x: restore(x).reshape(-1, *shape[1:]) * 2] * 2, [x]


@case
def index(draw):
    shape = draw.sizes(draw.size(1, 6), 2, 6)

    def part(size):
        start = draw.size(0, size - 1)
        options = [
            start,
            start - size,
            slice(start, None),
            slice(None, start + 1),
            slice(start, 99, 2),
            slice(start, None, -2),
        ]
        return options[draw.size(0, 5)]

    key = [part(size) for size in shape]
    key[draw.size(0, len(key) - 1)] = ...
    key.insert(draw.size(0, len(key)), None)
    return lambda x: x[tuple(key)], lambda x: x.numpy()[tuple(key)], [draw(*shape)]


@case
def take(draw):
    x = draw(*any_shape(draw, least=1, most=4))
    axis = draw.size(0, x.ndim - 1)
    indices = draw.rng.integers(-x.shape[axis], x.shape[axis], any_shape(draw, most=2))
    return lambda x: ops.take(x, indices, axis), lambda x: np.take(x.numpy(), indices, axis), [x]


@case
def embedding(draw):
    table = draw(*draw.sizes(2, 1, 40))
    return ops.embedding, F.embedding, [np.asarray(draw.rng.integers(0, len(table), any_shape(draw, most=3))), table]


@case
def integers_move(draw):
    ids = draw.rng.integers(-(2**31), 2**31, draw.sizes(3, 2))
    ours = lambda x: ops.broadcast_to(ops.concat([x.T[1:], x.T[::-1]]), (2, 2 * ids.shape[2] - 1, *ids.shape[1::-1]))
    return ours, lambda x: np.stack([np.concatenate([ids.T[1:], ids.T[::-1]])] * 2), [ids]


@case
def concat(draw):
    shape = any_shape(draw, least=1)
    axis = draw.size(0, len(shape) - 1)
    pairs = [shuffled(draw, draw(*shape[:axis], draw.size(), *shape[axis + 1 :])) for _ in range(draw.size(1, 5))]
    restored = lambda parts: [restore(x) for x, (_, restore) in zip(parts, pairs, strict=True)]
    return lambda *x: ops.concat(restored(x), axis), lambda *x: torch.cat(restored(x), axis), [x for x, _ in pairs]


@case
def split_and_stack(draw):
    def ours(x):
        return (
            ops.stack(ops.split(x, 3, 1)[::-1], -1)
            + ops.expand_dims(ops.squeeze(ops.split(x, [1, 2], 1)[1], 1), 1)[..., None]
        )

    return (
        ours,
        lambda x: torch.stack(x.chunk(3, 1)[::-1], -1) + x[:, 1:2, :, None],
        [draw(draw.size(), 3 * draw.size(), 5)],
    )


@case
def broadcast_to(draw):
    shape = any_shape(draw, most=8)
    return lambda x: ops.broadcast_to(x, shape), lambda x: x.expand(shape), [draw(*thinned(draw, shape))]


@case
def pad(draw):
    x = draw(*any_shape(draw, least=1, most=5))
    widths = [draw.sizes(2, 0, 2) for _ in x.shape]
    return lambda x: ops.pad(x, widths), lambda x: np.pad(x.numpy(), widths), [x]


@case
def sum_and_mean(draw):
    x, keep = draw(*any_shape(draw, least=1)) + 1, bool(draw.size(0, 1))
    axes = tuple(draw.rng.permutation(x.ndim)[: draw.size(1, x.ndim)].tolist())
    return *[lambda x: x.sum(axes, keep) + x.mean(axes, keep) + x.mean()] * 2, [x]


@case
def softmax(draw):
    x = draw(*any_shape(draw, least=1)) * 9
    axis = draw.size(-x.ndim, x.ndim - 1)
    return lambda x: ops.softmax(x, axis), lambda x: x.softmax(axis), [x]


@case
def layer_norm(draw):
    width = draw.size(3, 70)
    arguments = [draw(*any_shape(draw, most=4), width) + 2, draw(width), draw(width)]
    return ops.layer_norm, lambda x, w, b: F.layer_norm(x, [width], w, b), arguments


@case
def rms_norm(draw):
    width = draw.size(1, 70)
    return (
        ops.rms_norm,
        lambda x, w: F.rms_norm(x, [width], w, 1e-6),
        [draw(*any_shape(draw, most=4), width), draw(width)],
    )


@case
def group_norm(draw):
    groups, channels = draw.size(1, 4), draw.size(3, 9)
    x = draw(draw.size(1, 3), groups * channels, *any_shape(draw, most=3)) + 3
    arguments = [x, draw(groups * channels), draw(groups * channels)]
    return lambda x, *rest: ops.group_norm(x, groups, *rest), lambda x, *rest: F.group_norm(x, groups, *rest), arguments


@case
def linear(draw):
    outputs, inputs = draw.sizes(2, 1, 70)
    return ops.linear, F.linear, [draw(*any_shape(draw, most=4), inputs), draw(outputs, inputs), draw(outputs)]


@case
def linear_low_rank(draw):
    outputs, inputs, rank = draw.sizes(3, 1, 30)
    arguments = [draw(3, inputs), draw(outputs, inputs), draw(rank, inputs), draw(outputs, rank)]
    return (
        lambda x, w, *pair: ops.linear(x, w, low_rank=pair),
        lambda x, w, down, up: F.linear(x, w + up @ down),
        arguments,
    )


@case
def matmul(draw):
    batch, (rows, depth, columns) = any_shape(draw, most=3), draw.sizes(3, 1, 20)
    a = draw(*thinned(draw, batch), rows, depth) if draw.size(0, 4) else draw(depth)
    b = draw(*thinned(draw, batch), depth, columns) if draw.size(0, 4) else draw(depth)
    return *[lambda a, b: a @ b] * 2, [a, b]


@case
def conv2d(draw):
    groups, stride, dilation = draw.size(1, 2), draw.sizes(2, 1, 3), draw.sizes(2, 1, 2)
    padding = draw.sizes(2, 0, 3), draw.sizes(2, 0, 3)
    weight = draw(groups * draw.size(1, 20), draw.size(), *draw.sizes(2, 1, 4))
    x = draw(draw.size(1, 3), groups * weight.shape[1], *draw.sizes(2, 7, 15))
    return (
        lambda x, w, b: ops.conv2d(x, w, b, stride, padding, dilation, groups),
        lambda x, w, b: F.conv2d(F.pad(x, padding[1] + padding[0]), w, b, stride, 0, dilation, groups),
        [x, weight, draw(len(weight))],
    )


@case
def conv2d_low_rank(draw):
    outputs, inputs, rank = draw.sizes(3)
    return (
        lambda x, w, *pair: ops.conv2d(x, w, stride=2, padding=1, low_rank=pair),
        lambda x, w, down, up: F.conv2d(x, w + torch.einsum("or,rikl->oikl", up, down), stride=2, padding=1),
        [draw(2, inputs, 5, 6), draw(outputs, inputs, 3, 3), draw(rank, inputs, 3, 3), draw(outputs, rank)],
    )


@case
def upsample(draw):
    x, scale, size = draw(*draw.sizes(4)), draw.size(1, 7), draw.sizes(2, 1, 30)
    ours = lambda x: (ops.upsample(x, scale), ops.upsample(x, size=size))
    return ours, lambda x: (F.interpolate(x, scale_factor=scale), F.interpolate(x.float(), size)), [x]


@case
def avg_pool2d(draw):
    size = draw.size(1, 3)
    return lambda x: ops.avg_pool2d(x, size), lambda x: F.avg_pool2d(x, size), [draw(*draw.sizes(4, 3))]


@case
def glu(draw):
    def oracle(x):
        a, b = x.chunk(2, -1)
        return F.glu(x), F.silu(a) * b, a * F.gelu(b)

    ours = lambda x: (ops.glu(x), ops.glu(x, "silu", gate_first=True), ops.glu(x, "gelu"))
    return ours, oracle, [draw(*any_shape(draw, most=3), 2 * draw.size())]


def _attention(name, masked=False, causal=False):
    def build(draw):
        batch, shared, (queries, keys, size) = any_shape(draw, most=2), draw.size(1, 3), draw.sizes(3, 1, 70)
        heads = shared * draw.size(1, 2)
        value_size = draw.size() if masked else size
        arguments = [
            draw(*batch, heads, queries, size),
            draw(*batch, shared, keys, size),
            draw(*batch, shared, keys, value_size),
        ]
        if masked:
            arguments.append(draw(*thinned(draw, (*batch, heads)), queries, keys))
            arguments[-1][..., : keys // 2] = -np.inf
        oracle = lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True)
        return lambda *x: ops.attention(*x, causal=causal), oracle, arguments

    CASES[name] = build


_attention("attention")
_attention("attention_masked", masked=True)
_attention("attention_causal", causal=True)


@case
def rope(draw):
    tokens, pairs, spare = draw.size(), draw.size(), draw.size(0, 3)

    def oracle(x, angle):
        turn, head, rest = torch.exp(1j * angle), x[..., : 2 * pairs], x[..., 2 * pairs :]
        halves = torch.complex(*head.chunk(2, -1)) * turn
        neighbours = torch.view_as_real(torch.complex(head[..., ::2], head[..., 1::2]) * turn).flatten(-2)
        return torch.cat([halves.real, halves.imag, rest], -1), torch.cat([neighbours, rest], -1)

    ours = lambda x, angle: [ops.rope(x, ops.cos(angle), ops.sin(angle), flag) for flag in (False, True)]
    return ours, oracle, [draw(2, 3, tokens, 2 * pairs + spare), draw(tokens, pairs)]


@case
def timestep_embedding(draw):
    half, shift = draw.size(2, 40), draw.size(0, 1)

    def oracle(t):
        angle = t[:, None] * 10000 ** (-torch.arange(half).double() / (half - shift))
        return torch.cat([angle.sin(), angle.cos()], -1)

    return lambda t: ops.timestep_embedding(t, 2 * half, shift=shift, cos_first=False), oracle, [np.abs(draw(3)) * 5]
