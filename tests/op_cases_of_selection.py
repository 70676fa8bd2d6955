"""Test cases for comparisons, integers, ordering, and ops that move values. They join those of op_cases.py."""

import numpy as np
import torch
import torch.nn.functional as F
from op_cases import CASES, Case, any_shape, binary_case, broadcastable, case, same_for_both, shuffled, unary_case

from sdrt import ops

unary_case("floor", ops.floor, torch.floor)
unary_case("erf", ops.erf, torch.erf)
unary_case("round", lambda x: ops.round(x) + ops.round(ops.floor(x) / 2), lambda x: x.round() + (x.floor() / 2).round())
binary_case("masks", lambda a, b: ((a < b) & ~(a >= 0.5) | (b > 1) ^ (a <= -1)) * b + (a != b) + (a == a))


def like_numpy(name, arguments):
    """Add a case of an op that NumPy has by the same name. `arguments` draws its arrays, and then the rest."""

    def build(draw):
        arrays, *rest = arguments(draw)
        oracle = lambda *xs: np.asarray(getattr(np, name)(*(x.numpy() for x in xs), *rest))
        return Case(lambda *xs: getattr(ops, name)(*xs, *rest), oracle, arrays)

    CASES[name] = build


def with_ties(draw, *shape):
    """Draw floats, or integers that F32 could not tell apart, among which many are equal."""
    steps = draw.rng.integers(-3, 4, shape)
    return np.asarray(steps + 2**30 if draw.size(0, 1) else steps / 2, None).astype(
        np.int32 if draw.size(0, 1) else np.float32
    )


def pair(draw, make=with_ties):
    shape = any_shape(draw)
    a = make(draw, *shape)
    return [[a, np.asarray(draw.rng.choice(a.ravel(), broadcastable(draw, shape)))]]


def along_an_axis(draw, make=with_ties):
    x = make(draw, *any_shape(draw, least=1, most=4))
    return [x], draw.size(-x.ndim, x.ndim - 1)


def booleans(draw, *shape):
    return np.asarray(draw(*shape) > 0)


def integers(draw, *shape):
    return np.asarray(draw.rng.choice([-(2**31), -70, -1, 0, 1, 3, 9, 2**24 + 1, 2**31 - 1], shape), np.int32)


for name in ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "maximum", "minimum"]:
    like_numpy(name, pair)
for name in ["logical_and", "logical_or", "logical_xor"]:
    like_numpy(name, lambda draw: pair(draw, booleans))
for name in ["max", "min", "argmax", "argmin", "flip"]:
    like_numpy(name, along_an_axis)
for name in ["tril", "triu"]:
    like_numpy(name, lambda draw: ([with_ties(draw, *any_shape(draw, least=2))], draw.size(-2, 2)))
like_numpy("logical_not", lambda draw: [[booleans(draw, *any_shape(draw))]])
like_numpy("where", lambda draw: [[booleans(draw, 4, 1), with_ties(draw, 3, 4, 5), with_ties(draw, 5)]])
like_numpy("cumsum", lambda draw: along_an_axis(draw, booleans if draw.size(0, 1) else lambda d, *shape: d(*shape)))
like_numpy("var", lambda draw: along_an_axis(draw, lambda d, *shape: d(*shape, 3) + 9))
like_numpy("roll", lambda draw: ([draw(*any_shape(draw, least=2))], draw.sizes(2, -7, 7), (0, -1)))
like_numpy("repeat", lambda draw: ([draw(*any_shape(draw, least=2))], draw.size(1, 3), draw.size(-2, 1)))
like_numpy("tile", lambda draw: ([draw(*any_shape(draw, most=3))], draw.sizes(draw.size(1, 4), 1, 3)))


@case
def integer_arithmetic(draw):
    def formulas(a, b, module):
        wrapped_sum = a.sum(dtype=np.int32) if module is np else a.sum()
        return a + b, 5 - a * b, -a, module.floor_divide(a, b), module.remainder(a, b), a // 7 % -3, wrapped_sum

    def oracle(a, b):
        with np.errstate(all="ignore"):
            return formulas(a.numpy(), b.numpy(), np)

    return Case(lambda a, b: formulas(a, b, ops), oracle, *pair(draw, integers))


@case
def integers_beside_floats(draw):
    return same_for_both(lambda i, x: i * x + i / 4 - (i + 0.5), [draw.rng.integers(-9, 9, (3, 4)), draw(4)])


@case
def constants(draw):
    count = draw.size(2, 30)
    ours = lambda x: (ops.arange(count), ops.arange(1, count, 0.25), ops.full((2, count), x), ops.full(3, 7, "f32"))
    oracle = lambda x: (np.arange(count), np.arange(1, count, 0.25), np.full((2, count), x.item()), np.full(3, 7))
    return Case(ours, oracle, [draw()])


@case
def sorting(draw):
    [x], axis = along_an_axis(draw)
    x, restore = shuffled(draw, x)
    k = draw.size(1, restore(torch.tensor(x)).shape[axis])

    def oracle(x):
        values, positions = restore(x).sort(dim=axis, descending=True, stable=True)
        return restore(x).argsort(dim=axis, stable=True), values.narrow(axis, 0, k), positions.narrow(axis, 0, k)

    return Case(lambda x: (ops.argsort(restore(x), axis), *ops.top_k(restore(x), k, axis)), oracle, [x])


@case
def gather_and_scatter(draw):
    [x], axis = along_an_axis(draw, lambda d, *shape: d(*shape))
    permutations = draw(*x.shape).argsort(axis)
    indices = permutations[tuple(slice(draw.size(1, size)) for size in x.shape)].copy()
    ours = lambda x, i, values: (ops.gather(x, i, axis), ops.scatter(x, i, values, axis), x + 0)
    oracle = lambda x, i, values: (x.gather(axis, i), x.scatter(axis, i, values), x)
    return Case(ours, oracle, [x, indices, draw(*indices.shape)])


@case
def traced_offsets(draw):
    [x], axis = along_an_axis(draw, lambda d, *shape: d(*shape))
    size = draw.size(1, x.shape[axis])

    def ours(x, start):
        window = ops.dynamic_slice(x, start, size, axis)
        return window, ops.dynamic_update_slice(x, window * 2, start, axis)

    def oracle(x, start):
        first, updated = min(max(int(start), 0), x.shape[axis] - size), x.clone()
        updated.narrow(axis, first, size).mul_(2)
        return x.narrow(axis, first, size), updated

    return Case(ours, oracle, [x, np.array(draw.size(-1, 5))])


@case
def indexing_by_a_tensor(draw):
    function = lambda x, i: (x[:, i], x[..., i], x[None, 1:, i, ::2], x[..., i, None], x[i, ...])
    return same_for_both(function, [draw(*draw.sizes(3, 3, 5)), draw.rng.integers(0, 3, any_shape(draw, 1, 2))])


@case
def padding_modes(draw):
    x = draw(*any_shape(draw, least=1, most=4))
    widths, mode = [draw.sizes(2, 0, 6) for _ in x.shape], draw.rng.choice(["reflect", "edge", "wrap"])
    return Case(lambda x: ops.pad(x, widths, mode), lambda x: np.pad(x.numpy(), widths, mode), [x])


@case
def pixel_shuffles(draw):
    n = draw.size(1, 3)
    x = draw(*any_shape(draw, most=2), n * n * draw.size(1, 3), n * draw.size(1, 3), n * draw.size(1, 3))
    ours = lambda x: (ops.pixel_shuffle(x, n), ops.pixel_unshuffle(x, n))
    return Case(ours, lambda x: (F.pixel_shuffle(x, n), F.pixel_unshuffle(x, n)), [x])


@case
def einsum(draw):
    sizes = dict(zip("abcde", draw.sizes(5, 1, 4), strict=True))
    terms = ["".join(draw.rng.permutation(list(sizes))[: draw.size(0, 4)]) for _ in range(draw.size(1, 3))]
    result = "".join(label for label in draw.rng.permutation(sorted(set("".join(terms)))) if draw.size(0, 1))
    equation = ",".join(f"...{term}" for term in terms) + (f" -> {result}..." if draw.size(0, 2) else "")
    arrays = [np.asarray(np.abs(draw(*broadcastable(draw, (2, 3)), *map(sizes.get, term)))) for term in terms]
    return Case(lambda *xs: ops.einsum(equation, *xs), lambda *xs: torch.einsum(equation, *xs), arrays)


def convolution_case(name, axes):
    def build(draw):
        groups = draw.size(1, 2)
        inputs, outputs = draw.sizes(2, 1, 3)
        options = {key: draw.sizes(axes, low, 2) for key, low in [("stride", 1), ("padding", 0), ("dilation", 1)]}
        channels = (outputs * groups, inputs)
        if "transpose" in name:
            channels = (inputs * groups, outputs)
            options["output_padding"] = tuple(draw.size(0, stride - 1) for stride in options["stride"])
        options = {key: value if axes > 1 else value[0] for key, value in options.items()} | {"groups": groups}
        x = draw(draw.size(1, 2), inputs * groups, *draw.sizes(axes, 5, 7))
        arrays = [x, draw(*channels, *draw.sizes(axes, 1, 3)), draw(outputs * groups)]
        return Case(
            lambda *xs: getattr(ops, name)(*xs, **options), lambda *xs: getattr(F, name)(*xs, **options), arrays
        )

    CASES[name] = build


for name in ["conv1d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]:
    convolution_case(name, int(name[-2]))


@case
def interpolate(draw):
    size, mode = draw.sizes(2, 1, 14), str(draw.rng.choice(["nearest", "bilinear", "bicubic"]))
    corners = {} if mode == "nearest" else {"align_corners": bool(draw.size(0, 1))}
    ours = lambda x: ops.interpolate(x, size, mode, **corners)
    return Case(ours, lambda x: F.interpolate(x, size, mode=mode, **corners), [draw(2, 2, *draw.sizes(2))])


@case
def adaptive_pools(draw):
    size = draw.sizes(2, 1, 5)
    ours = lambda x: (ops.adaptive_avg_pool2d(x, size), ops.adaptive_max_pool2d(x, size))
    oracle = lambda x: (F.adaptive_avg_pool2d(x, size), F.adaptive_max_pool2d(x, size))
    return Case(ours, oracle, [draw(2, 3, *draw.sizes(2, 1, 12))])


@case
def batch_norm(draw):
    x = draw(*any_shape(draw, least=2, most=5))
    mean, variance, *others = draw(draw.size(2, 4), x.shape[1])
    return Case(ops.batch_norm, F.batch_norm, [x, mean, variance**2, *others[:2] * (len(others) == 2)])


@case
def expert_linear(draw):
    tokens, (k, experts, height, width) = any_shape(draw, most=2), draw.sizes(4, 1, 6)
    x, ids = draw(*tokens, draw.rng.choice([1, k]), width), draw.rng.integers(-1, experts + 1, (*tokens, k))
    oracle = lambda x, weights, ids: (weights[ids.clip(0, experts - 1)] @ x[..., None])[..., 0]
    return Case(ops.expert_linear, oracle, [x, draw(experts, height, width), ids])


@case
def boolean_attention_mask(draw):
    keeps = booleans(draw, 5, 5) | np.eye(5, dtype=bool)
    return Case(ops.attention, F.scaled_dot_product_attention, [*draw(3, 1, 2, 5, 8), keeps])


@case
def cached_attention(draw):
    tokens, capacity = draw.rng.choice([1, 1, 3, 200]), draw.rng.choice([1, 40, 400])
    (heads, group), (size, value_size) = draw.sizes(2, 1, 3), draw.rng.choice([5, 16, 48], 2)
    length = draw.size(-1, capacity + 1)
    keys, values = draw(capacity, heads, size), draw(capacity, heads, value_size)
    keys[max(length, 0) :] = values[max(length, 0) :] = np.nan

    def oracle(q, k, v, keys, values, length):
        k, v = (torch.cat([old[: max(length, 0)], new]).swapaxes(0, 1) for old, new in [(keys, k), (values, v)])
        sees = torch.ones(len(q), k.shape[1], dtype=bool).tril(k.shape[1] - len(q))
        return F.scaled_dot_product_attention(q.swapaxes(0, 1), k, v, sees, enable_gqa=True).swapaxes(0, 1)

    new = [draw(tokens, heads * group, size), draw(tokens, heads, size), draw(tokens, heads, value_size)]
    return Case(ops.cached_attention, oracle, [*new, keys, values, np.array(length)])
