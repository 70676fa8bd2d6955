"""Ops that copy. Each folds its axes until ggml's four suffice."""

import functools
import itertools
import math
from collections.abc import Sequence

from sdrt.ggml.library import CData, lib
from sdrt.ggml.quants import has_product
from sdrt.graph.dtypes import BF16, F16, Shape
from sdrt.graph.node import Node
from sdrt.graph.scaled import E4M3
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format
from sdrt.runtime.compiler.lowering.context import Context, Dense, four_axes
from sdrt.runtime.compiler.lowering.rules import lowers, read_plain
from sdrt.runtime.compiler.value import Value


def read_weight_as_stored(node: Node, position: int) -> Format:
    """The second operand stays in its narrow or quantised type, if it is a weight that ggml can use so."""
    tensor = node.inputs[position]
    if position == 1 and isinstance(tensor, Weight):
        dtype = tensor.dtype
        if dtype in (F16, BF16, E4M3) or (dtype.quantised and dtype.ggml is not None and has_product(dtype.ggml)):
            return Format(dtype)
    return read_plain(node, position)


@functools.lru_cache(1024)
def broadcast_runs(small: Shape, full: Shape) -> tuple[list[int], list[int]]:
    """Both shapes, with neighbouring axes merged where they are alike in being repeated or not."""
    pairs = [pair for pair in zip((1,) * (len(full) - len(small)) + small, full, strict=True) if pair[1] > 1]
    runs = [list(run) for _, run in itertools.groupby(pairs, lambda pair: pair[0] == 1)]
    return [math.prod(pair[0] for pair in run) for run in runs], [math.prod(pair[1] for pair in run) for run in runs]


def broadcast(c: Context, x: Dense, shape: Shape) -> CData:
    data, (now, full) = x.data, broadcast_runs(x.shape, shape)
    for axis, size in enumerate(full):
        if now[axis] != size:
            outer, inner = math.prod(full[:axis]), math.prod(now[axis + 1 :])
            data = c.repeat_4d(c.shaped(data, outer, 1, inner), *four_axes((outer, size, inner)))
    return data


@lowers("broadcast_to")
def _broadcast_to(c: Context, out: Value, x: Dense) -> CData:
    return broadcast(c, x, out.shape)


@lowers("transpose")
def _transpose(c: Context, out: Value, x: Dense, axes: Sequence[int]) -> CData:
    # Axes that stay neighbours move as one.
    long = [axis for axis in range(len(axes)) if x.shape[axis] > 1]
    wanted = [long.index(axis) for axis in axes if axis in long]
    runs = [
        [axis for _, axis in run] for _, run in itertools.groupby(enumerate(wanted), lambda pair: pair[1] - pair[0])
    ]
    now, data = sorted(runs), x.data

    def size(some: Sequence[list[int]]) -> int:
        return math.prod(x.shape[long[axis]] for run in some for axis in run)

    done = 0
    while len(runs) - done + (done > 0) > 4:  # bring one run forward at a time until four axes hold the rest
        if (at := now.index(runs[done])) != done:
            folded = c.shaped(data, size(now[:done]), size(now[done:at]), size(now[at : at + 1]), size(now[at + 1 :]))
            data = c.cont(c.permute(folded, 0, 2, 1, 3))
            now.insert(done, now.pop(at))
        done += 1
    places = [len(runs) - 1 - runs.index(run) for run in reversed(now[done:])]
    folded = c.shaped(data, size(now[:done]), *(size([run]) for run in now[done:]))
    return c.cont(c.permute(folded, *places, *range(len(places), 4)))


@lowers("slice")
def _slice(c: Context, out: Value, x: Dense, axis: int, start: int, step: int) -> CData:
    outer, inner, count = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), out.shape[axis]
    row = inner * out.format.dtype.block_bytes
    if step == 1:
        return c.cont(c.view_2d(x.data, count * inner, outer, x.shape[axis] * row, start * row))
    return c.cont(c.view_3d(x.data, inner, count, outer, step * row, x.shape[axis] * row, start * row))


@lowers("concat", any_order=True)
def _concat(c: Context, out: Value, *parts: Dense, axis: int) -> CData:
    joined = [c.shaped(part.data, math.prod(out.shape[:axis]), -1) for part in parts]
    while len(joined) > 1:  # in pairs, so that no value is copied more than log(n) times
        joined = [
            c.concat(*joined[i : i + 2], 0) if i + 1 < len(joined) else joined[i] for i in range(0, len(joined), 2)
        ]
    return joined[0]


def pad(c: Context, x: Dense, widths: Sequence[Sequence[int]]) -> Dense:
    for axis, (before, after) in enumerate(widths):
        if before or after:
            inner = math.prod(x.shape[axis + 1 :])
            rows = c.shaped(x.data, -1, x.shape[axis] * inner)
            shape = (*x.shape[:axis], x.shape[axis] + before + after, *x.shape[axis + 1 :])
            x = Dense(c.pad_ext(rows, before * inner, after * inner, *[0] * 6), shape)
    return x


@lowers("pad")
def _pad(c: Context, out: Value, x: Dense, widths: Sequence[Sequence[int]]) -> CData:
    return pad(c, x, widths).data


@lowers("cast", any_order=True)
def _cast(c: Context, out: Value, x: Dense) -> CData:
    data = c.widened(c.rows(x))  # ggml does not convert between every other pair of types
    return data if data.type == out.format.dtype.ggml else c.cast(data, out.format.dtype.ggml)


@lowers("upsample")
def _upsample(c: Context, out: Value, x: Dense, scale: int) -> CData:
    return c.upscale(c.shaped(x.data, *x.shape), scale, lib.GGML_SCALE_MODE_NEAREST)


@lowers("embedding", reads=read_weight_as_stored)
def _embedding(c: Context, out: Value, ids: Dense, table: Dense) -> CData:
    # An id out of range would end the process on the CPU, and read foreign memory on a GPU.
    inside = c.clamp(c.widened(c.shaped(ids.data, -1)), 0, table.shape[0] - 1)
    return c.get_rows(c.rows(table), c.cast(inside, lib.GGML_TYPE_I32))
