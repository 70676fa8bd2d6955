"""Seeded chains of ops against PyTorch, in which they meet one another's views, fusions and folded constants."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import drawer, error

import sdrt
from sdrt import ops


def both(formula):
    """For a step that reads the same in both. Its first argument is `ops` or `torch`."""
    return lambda *xs: formula(ops, *xs), lambda *xs: formula(torch, *xs)


def layer(name, formula):
    return lambda *xs: formula(getattr(ops, name), *xs), lambda *xs: formula(getattr(F, name), *xs)


def compared(name):
    return both(lambda m, x, y, n: m.where(getattr(m, name)(x, y), x + 1, y))


def combined(name):
    return both(lambda m, x, y, n: m.where(getattr(m, name)(x > 0, m.logical_not(y < 0)), x, y - 1))


def divided(name):
    return (
        lambda x, y, n: getattr(ops, name)(ops.cast(x, "i32") * 3, n - 5) + y,
        lambda x, y, n: getattr(torch, name)(x.int() * 3, n - 5) + y,
    )


def resized(mode):
    return layer("interpolate", lambda op, x, y, n: op(x, (n + 2, 5), mode=mode))


# A step takes x and y of one shape with four axes, and n, which is both a number and an axis.
# These round nothing when given small multiples of a half.
EXACT = {
    "sum of both": both(lambda m, x, y, n: x + y),
    "swap": both(lambda m, x, y, n: x.swapaxes(n, n - 1)),
    "slice": both(lambda m, x, y, n: x[:, 1:, :, ::2]),
    "maximum": both(lambda m, x, y, n: m.maximum(x, y)),
    "minimum": both(lambda m, x, y, n: m.minimum(x, y)),
    "tril": both(lambda m, x, y, n: m.tril(x, n - 1) + m.triu(y, 1)),
    "arange": both(lambda m, x, y, n: x + m.arange(x.shape[-1]) - m.full((x.shape[2], 1), 2.0)),
    "cumsum": both(lambda m, x, y, n: m.cumsum(x, n)),
    "flip": both(lambda m, x, y, n: m.flip(x, (n,))),
    "roll": both(lambda m, x, y, n: m.roll(x, 1, n)),
    "tile": both(lambda m, x, y, n: m.tile(x, (2, 1))),
    "max": (lambda x, y, n: y + x.max(n, True), lambda x, y, n: y + x.amax(n, True)),
    "min": (lambda x, y, n: y + x.min(n, True), lambda x, y, n: y + x.amin(n, True)),
    "repeat": (lambda x, y, n: ops.repeat(x, 2, n), lambda x, y, n: x.repeat_interleave(2, n)),
    "reflect": (
        lambda x, y, n: ops.pad(x, [(0, 0), (0, 0), (1, 0), (1, 1)], "reflect"),
        lambda x, y, n: F.pad(x, (1, 1, 1, 0), "reflect"),
    ),
    "edge": (
        lambda x, y, n: ops.pad(x, [(0, 0), (0, 0), (2, 0), (0, 1)], "edge"),
        lambda x, y, n: F.pad(x, (0, 1, 2, 0), "replicate"),
    ),
    "pixel_unshuffle": layer("pixel_unshuffle", lambda op, x, y, n: op(x[:, :, :2, -2:], 2)),
    "pixel_shuffle": layer("pixel_shuffle", lambda op, x, y, n: op(x[:, [0, 1, 1, 0]], 2)),
    "max_pool2d": layer("max_pool2d", lambda op, x, y, n: op(x, 3, 2, 1)),
    "adaptive_max_pool2d": layer("adaptive_max_pool2d", lambda op, x, y, n: op(x, (n + 1, 2))),
}
# These jump, so a difference in rounding could give another result. They come only after exact steps.
JUMPING = {
    **{name: compared(name) for name in ["less", "less_equal", "greater", "greater_equal", "not_equal"]},
    **{name: combined(name) for name in ["logical_and", "logical_or", "logical_xor"]},
    **{name: divided(name) for name in ["floor_divide", "remainder"]},
    "equal": both(lambda m, x, y, n: m.where(x == y, x + 1, y)),
    "floor": both(lambda m, x, y, n: m.floor(x) + m.round(y)),
    "argmax": both(lambda m, x, y, n: y + m.argmax(x, n, True) - m.argmin(x, n - 1, True)),
    "top_k": (lambda x, y, n: ops.top_k(x, 2, n)[0], lambda x, y, n: x.topk(2, n)[0]),
    "gather": (
        lambda x, y, n: ops.gather(y, ops.argsort(x, n), n),
        lambda x, y, n: y.gather(n, x.argsort(dim=n, stable=True)),
    ),
    "scatter": (
        lambda x, y, n: ops.scatter(x, ops.argsort(x, n)[:1], y[:1], n),
        lambda x, y, n: x.scatter(n, x.argsort(dim=n, stable=True)[:1], y[:1]),
    ),
    "indexing": both(lambda m, x, y, n: y[:, m.argmax(x[0, :, 0], 0)]),
    "dynamic_slice": (
        lambda x, y, n: ops.dynamic_slice(y, x[0, 0, 0].argmax(), 1, 3) + x,
        lambda x, y, n: y.narrow(3, x[0, 0, 0].argmax(), 1) + x,
    ),
    "dynamic_update_slice": (
        lambda x, y, n: ops.dynamic_update_slice(x, y[..., :1], x[0, 0, 0].argmax(), 3),
        lambda x, y, n: x.index_copy(3, x[0, 0, 0].argmax()[None], y[..., :1]),
    ),
    "expert_linear": (
        lambda x, y, n: ops.expert_linear(x, y[0], ops.cast(x[..., 0] > 0, "i32")),
        lambda x, y, n: (y[0][(x[..., 0] > 0).long()] @ x[..., None])[..., 0],
    ),
}
ROUNDING = {
    "cached_attention": (
        lambda x, y, n: ops.cached_attention(x[0] / 64, y[0], x[1], y[1], y[0], 1)[None],
        lambda x, y, n: F.scaled_dot_product_attention(
            *(each.swapaxes(0, 1) for each in (x[0] / 64, torch.cat([y[1, :1], y[0]]), torch.cat([y[0, :1], x[1]]))),
            torch.ones(x.shape[1], x.shape[1] + 1, dtype=bool).tril(1),
        ).swapaxes(0, 1)[None],
    ),
    "erf": both(lambda m, x, y, n: m.erf(x / 4) * y),
    "var": (lambda x, y, n: ops.var(x, n, True) + y, lambda x, y, n: x.var(n, False, True) + y),
    "einsum": both(lambda m, x, y, n: m.einsum("abij,abkj->bika", x, y)),
    "product": both(lambda m, x, y, n: x @ (y[0, 0] * 2).T),
    "bilinear": resized("bilinear"),
    "bicubic": resized("bicubic"),
    "adaptive_avg_pool2d": layer("adaptive_avg_pool2d", lambda op, x, y, n: op(x, (2, n + 1))),
    "batch_norm": layer("batch_norm", lambda op, x, y, n: op(x, y[0, :, 0, 0], y[1, :, 1, 0] ** 2 + 1)),
    "conv1d": layer("conv1d", lambda op, x, y, n: op(x[0], y[1, ..., :2], None, 1, 1)[None]),
    "conv3d": layer("conv3d", lambda op, x, y, n: op(x[None], y[None, :, :2, :1, :2], None, 1, 1)[0]),
    "conv_transpose1d": layer("conv_transpose1d", lambda op, x, y, n: op(x[0], y[1].swapaxes(0, 1), None, 2)[None]),
    "conv_transpose2d": layer("conv_transpose2d", lambda op, x, y, n: op(x, y.swapaxes(0, 1), None, 2)),
    "conv_transpose3d": layer("conv_transpose3d", lambda op, x, y, n: op(x[None], y[:, None, :2, :2, :2])[0]),
}
STEPS = EXACT | JUMPING | ROUNDING


def fitted(module, x):
    """Give every axis from two to five positions."""
    return module.tile(x, tuple(2 if size == 1 else 1 for size in x.shape))[:5, :5, :5, :5]


def random_graph(draw, name):
    """Draw a chain that holds the named step. Return it as a function, its arguments, and PyTorch's results."""
    pick = lambda steps: [str(each) for each in draw.rng.choice(list(steps), draw.size(1, 2))]
    after = pick(EXACT | ROUNDING if name in ROUNDING else EXACT | JUMPING) + pick(EXACT | ROUNDING)[:1]
    halves = lambda shape: draw.rng.integers(-6, 7, shape).astype(np.float32) / 2
    arrays = [halves(draw.sizes(4, 2, 5))]
    values, chain = [torch.tensor(arrays[0], dtype=torch.float64)], []
    for step in [*pick(EXACT | JUMPING), name, *after]:
        y, n = halves(values[-1].shape), draw.size(0, 3)
        values.append(fitted(torch, STEPS[step][1](values[-1], torch.tensor(y, dtype=torch.float64), n)))
        chain.append((step, n))
        arrays.append(sdrt.Weight(y) if draw.size(0, 1) else y)
    also_returned = draw.size(1, len(chain))

    def function(x, *ys):
        results = [x]
        for (step, n), y in zip(chain, ys, strict=True):
            results.append(fitted(ops, STEPS[step][0](results[-1], y, n)))
        return results[also_returned], results[-1]

    return function, arrays, (values[also_returned], values[-1]), chain


@pytest.mark.parametrize("name", STEPS)
def test_a_random_graph_matches_pytorch(name, cpu):
    for seed in range(4):
        function, arrays, wanted, chain = random_graph(drawer((name, seed)), name)
        for stock in (False, True):
            for got, want in zip(sdrt.jit(function, cpu, stock=stock)(*arrays), wanted, strict=True):
                assert error(got, want) < 2e-5, (chain, stock)
