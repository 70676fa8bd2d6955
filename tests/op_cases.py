"""Test cases for the pointwise ops and those on shapes. The other op_cases files add the rest.

Each is a function that takes `draw` and returns a Case with random shapes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from sdrt import ops

CASES = {}


class Case(NamedTuple):
    ours: Callable
    oracle: Callable  # it gets F64 PyTorch tensors
    arguments: list


def case(function):
    CASES[function.__name__] = function
    return function


def any_shape(draw, least=0, most=6):
    return draw.sizes(draw.size(least, most), 1, 5)


def broadcastable(draw, shape):
    """Draw a shape that broadcasts to `shape`."""
    with_ones = tuple(size if draw.size(0, 1) else 1 for size in shape)
    return with_ones[draw.size(0, len(shape)) // 2 :]


def shuffled(draw, x):
    """Return x with its axes shuffled, and a function that puts them back.

    An op that reads the restored value meets it in another order in memory.
    """
    axes = tuple(draw.rng.permutation(x.ndim).tolist())
    inverse = tuple(np.argsort(axes).tolist())

    def restore(y):
        return y.permute(inverse) if isinstance(y, torch.Tensor) else ops.transpose(y, inverse)

    return x.transpose(axes).copy(), restore


def same_for_both(function, arguments):
    """Make a case of a function that takes sdrt's tensors and PyTorch's alike."""
    return Case(function, function, arguments)


def unary_case(name, ours, oracle=None, positive=False):
    """Add a case of one operand. Without an oracle, PyTorch runs `ours`."""

    def build(draw):
        x = draw(*any_shape(draw), draw.size(9, 40)) * 3  # enough that not all are in a flat tail
        return Case(ours, oracle or ours, [np.abs(x) + 0.1 if positive else x])

    CASES[name] = build


for op in ["abs", "exp", "sin", "cos", "tanh", "sigmoid", "relu", "square"]:
    unary_case(op, getattr(ops, op), getattr(torch, op))
for op in ["log", "sqrt", "rsqrt"]:
    unary_case(op, getattr(ops, op), getattr(torch, op), positive=True)
for op in ["silu", "gelu", "softplus", "leaky_relu"]:
    unary_case(op, getattr(ops, op), getattr(F, op))
unary_case("gelu_tanh", lambda x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"))
unary_case("quick_gelu", ops.quick_gelu, lambda x: x * torch.sigmoid(1.702 * x))
unary_case(
    "clip",
    lambda x: ops.clip(x, -1, 2) + ops.clip(x, high=0),
    lambda x: x.clip(-1, 2) + x.clip(max=0),
)
unary_case("scalars", lambda x: (2 - x) * 3 / 7 + 1 - (-x) * np.float32(0.5) + 1 / (abs(x) + 1))
unary_case("power", lambda x: x**2 + x**5 + x**0 + x**1)
unary_case("power_fractional", lambda x: x**0.5 + x**-1.5 + x**-2, positive=True)
unary_case(
    "cast",
    lambda x: (x * 9).astype("i32").astype("f32") + x.astype(np.float32),
    lambda x: (x.float() * 9).trunc() + x,
)


def binary_case(name, function):
    def build(draw):
        shape = any_shape(draw, most=7)
        a = draw(*broadcastable(draw, shape))
        b = np.asarray(np.abs(draw(*broadcastable(draw, shape))) + 0.5)
        a, restore_a = shuffled(draw, a)
        b, restore_b = shuffled(draw, b)
        return same_for_both(lambda a, b: function(restore_a(a), restore_b(b)), [a, b])

    CASES[name] = build


binary_case("add", lambda a, b: a + b)
binary_case("subtract", lambda a, b: a - b)
binary_case("multiply", lambda a, b: a * b)
binary_case("divide", lambda a, b: a / b)


@case
def transpose(draw):
    x, restore = shuffled(draw, draw(*draw.sizes(draw.size(4, 8), 1, 3)))
    return same_for_both(restore, [x])


@case
def swapaxes(draw):
    x = draw(*any_shape(draw, least=1))
    axes = draw.sizes(2, -x.ndim, x.ndim - 1)
    return same_for_both(lambda x: x.swapaxes(*axes), [x])


@case
def reshape(draw):
    prime_factors = {1: [1], 2: [2], 4: [2, 2], 6: [2, 3]}
    old_shape = [draw.rng.choice(list(prime_factors)) for _ in range(draw.size(1, 5))]
    x, restore = shuffled(draw, draw(*old_shape))
    factors = []
    for size in old_shape:
        factors += prime_factors[size]
    cuts = sorted(draw.sizes(draw.size(0, 4), 0, len(factors)))
    shape = [int(np.prod(part)) for part in np.split(factors, cuts)]
    return same_for_both(lambda x: restore(x).reshape(-1, *shape[1:]) * 2, [x])


@case
def index(draw):
    shape = draw.sizes(draw.size(1, 6), 2, 6)

    def subscript(size):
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

    key = [subscript(size) for size in shape]
    key[draw.size(0, len(key) - 1)] = ...
    key.insert(draw.size(0, len(key)), None)
    return Case(lambda x: x[tuple(key)], lambda x: x.numpy()[tuple(key)], [draw(*shape)])


@case
def take(draw):
    x = draw(*any_shape(draw, least=1, most=4))
    axis = draw.size(0, x.ndim - 1)
    indices = draw.rng.integers(-x.shape[axis], x.shape[axis], any_shape(draw, most=2))
    return Case(
        lambda x: ops.take(x, indices, axis),
        lambda x: np.take(x.numpy(), indices, axis),
        [x],
    )


@case
def embedding(draw):
    table = draw(*draw.sizes(2, 1, 40))
    ids = np.asarray(draw.rng.integers(0, len(table), any_shape(draw, most=3)))
    return Case(ops.embedding, F.embedding, [ids, table])


@case
def integers_move(draw):
    ids = draw.rng.integers(-(2**31), 2**31, draw.sizes(3, 2))
    shape = (2, 2 * ids.shape[2] - 1, ids.shape[1], ids.shape[0])
    ours = lambda x: ops.broadcast_to(ops.concat([x.T[1:], x.T[::-1]]), shape)
    oracle = lambda x: np.stack([np.concatenate([ids.T[1:], ids.T[::-1]])] * 2)
    return Case(ours, oracle, [ids])


@case
def concat(draw):
    shape = any_shape(draw, least=1)
    axis = draw.size(0, len(shape) - 1)
    arguments = []
    restorers = []
    for _ in range(draw.size(1, 5)):
        x, restore = shuffled(draw, draw(*shape[:axis], draw.size(), *shape[axis + 1 :]))
        arguments.append(x)
        restorers.append(restore)

    def restored(parts):
        return [restore(x) for x, restore in zip(parts, restorers, strict=True)]

    ours = lambda *parts: ops.concat(restored(parts), axis)
    oracle = lambda *parts: torch.cat(restored(parts), axis)
    return Case(ours, oracle, arguments)


@case
def split_and_stack(draw):
    def ours(x):
        thirds = ops.stack(ops.split(x, 3, 1)[::-1], -1)
        second_row = ops.squeeze(ops.split(x, [1, 2], 1)[1], 1)
        return thirds + ops.expand_dims(second_row, 1)[..., None]

    def oracle(x):
        return torch.stack(x.chunk(3, 1)[::-1], -1) + x[:, 1:2, :, None]

    return Case(ours, oracle, [draw(draw.size(), 3 * draw.size(), 5)])


@case
def broadcast_to(draw):
    shape = any_shape(draw, most=8)
    x = draw(*broadcastable(draw, shape))
    return Case(lambda x: ops.broadcast_to(x, shape), lambda x: x.expand(shape), [x])


@case
def pad(draw):
    x = draw(*any_shape(draw, least=1, most=5))
    widths = [draw.sizes(2, 0, 2) for _ in x.shape]
    return Case(lambda x: ops.pad(x, widths), lambda x: np.pad(x.numpy(), widths), [x])
