"""Ops that copy. Each folds its axes until ggml's four suffice."""

import functools
import math
from collections.abc import Sequence

from sdrt.ggml.library import CData, lib
from sdrt.ggml.quants import has_product
from sdrt.graph.dtypes import BF16, F16, Shape
from sdrt.graph.scaled import E4M3
from sdrt.graph.tensor import Node
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format
from sdrt.runtime.compiler.lowering.context import Context, Dense, four_axes
from sdrt.runtime.compiler.lowering.rules import lowers, read_plain
from sdrt.runtime.compiler.value import Value


def read_weight_as_stored(node: Node, position: int) -> Format:
    """Leave the second operand in its narrow or quantised type, if it is a weight that ggml can use so."""
    tensor = node.inputs[position]
    if position == 1 and isinstance(tensor, Weight):
        dtype = tensor.dtype
        if dtype in (F16, BF16, E4M3):
            return Format(dtype)
        if dtype.quantised and dtype.ggml is not None and has_product(dtype.ggml):
            return Format(dtype)
    return read_plain(node, position)


@functools.lru_cache(1024)
def merge_broadcast_axes(small: Shape, full: Shape) -> tuple[Shape, Shape]:
    """Shorten both shapes of a broadcast, by merging neighbours that are both repeated or both not.

    (8, 1, 1) and (2, 8, 4, 4) give (1, 8, 1) and (2, 8, 16).
    """
    padded = (1,) * (len(full) - len(small)) + small
    merged_small: list[int] = []
    merged_full: list[int] = []
    previous_is_repeated = None
    for small_size, full_size in zip(padded, full, strict=True):
        if full_size <= 1:
            continue
        is_repeated = small_size == 1
        if is_repeated == previous_is_repeated:
            merged_small[-1] *= small_size
            merged_full[-1] *= full_size
        else:
            merged_small.append(small_size)
            merged_full.append(full_size)
        previous_is_repeated = is_repeated
    return tuple(merged_small), tuple(merged_full)


def broadcast(ctx: Context, x: Dense, shape: Shape) -> CData:
    """Repeat values until they fill `shape`, along one axis at a time."""
    data = x.data
    small_sizes, full_sizes = merge_broadcast_axes(x.shape, shape)
    for axis, size in enumerate(full_sizes):
        if small_sizes[axis] != size:
            outer = math.prod(full_sizes[:axis])
            inner = math.prod(small_sizes[axis + 1 :])
            data = ctx.repeat_4d(ctx.shaped(data, outer, 1, inner), *four_axes((outer, size, inner)))
    return data


@lowers("broadcast_to")
def _broadcast_to(ctx: Context, out: Value, x: Dense) -> CData:
    return broadcast(ctx, x, out.shape)


def _neighbouring_axes(shape: Shape, axes: Sequence[int]) -> list[list[int]]:
    """Group a permutation into runs of axes that stay neighbours, leaving out axes of size 1."""
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    runs: list[list[int]] = []
    for axis in axes:
        if axis not in long_axes:
            continue
        if runs and long_axes.index(axis) == long_axes.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


@lowers("transpose")
def _transpose(ctx: Context, out: Value, x: Dense, axes: Sequence[int]) -> CData:
    """Permute any number of axes. Axes that stay neighbours move as one, which is called a run."""
    wanted = _neighbouring_axes(x.shape, axes)
    current = sorted(wanted)
    data = x.data

    def size(runs: Sequence[list[int]]) -> int:
        return math.prod(x.shape[axis] for run in runs for axis in run)

    # Bring one run forward at a time, until four axes suffice:
    # one for the runs that are placed, and three for the rest.
    placed = 0
    while len(wanted) > 4 and len(wanted) - placed > 3:
        index = current.index(wanted[placed])
        if index != placed:
            before = size(current[:placed])
            overtaken = size(current[placed:index])
            moved = size([current[index]])
            after = size(current[index + 1 :])
            folded = ctx.shaped(data, before, overtaken, moved, after)
            data = ctx.cont(ctx.permute(folded, 0, 2, 1, 3))
            current.insert(placed, current.pop(index))
        placed += 1

    # ggml_permute takes the destination of each axis, counting from the innermost.
    rest = current[placed:]
    destinations = [len(wanted) - 1 - wanted.index(run) for run in reversed(rest)]
    destinations += range(len(rest), 4)
    rest_sizes = [size([run]) for run in rest]
    folded = ctx.shaped(data, size(current[:placed]), *rest_sizes)
    return ctx.cont(ctx.permute(folded, *destinations))


@lowers("slice")
def _slice(ctx: Context, out: Value, x: Dense, axis: int, start: int, step: int) -> CData:
    outer = math.prod(x.shape[:axis])
    inner = math.prod(x.shape[axis + 1 :])
    count = out.shape[axis]
    axis_stride = inner * out.format.dtype.block_bytes
    outer_stride = x.shape[axis] * axis_stride
    offset = start * axis_stride
    if step == 1:
        view = ctx.view_2d(x.data, count * inner, outer, outer_stride, offset)
    else:
        view = ctx.view_3d(x.data, inner, count, outer, step * axis_stride, outer_stride, offset)
    return ctx.cont(view)


@lowers("concat", any_order=True)
def _concat(ctx: Context, out: Value, *parts: Dense, axis: int) -> CData:
    """Concatenate in pairs, so that no value is copied more than log(n) times."""
    outer = math.prod(out.shape[:axis])
    pieces = [ctx.shaped(part.data, outer, -1) for part in parts]
    while len(pieces) > 1:
        pairs = zip(pieces[0::2], pieces[1::2], strict=False)
        joined = [ctx.concat(left, right, 0) for left, right in pairs]
        if len(pieces) % 2:
            joined.append(pieces[-1])
        pieces = joined
    return pieces[0]


def pad(ctx: Context, x: Dense, widths: Sequence[Sequence[int]]) -> Dense:
    """Pad with zeros, one axis at a time. `widths` has a (before, after) for each axis."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            inner = math.prod(x.shape[axis + 1 :])
            rows = ctx.shaped(x.data, -1, x.shape[axis] * inner)
            padded = ctx.pad_ext(rows, before * inner, after * inner, 0, 0, 0, 0, 0, 0)
            shape = list(x.shape)
            shape[axis] += before + after
            x = Dense(padded, tuple(shape))
    return x


@lowers("pad")
def _pad(ctx: Context, out: Value, x: Dense, widths: Sequence[Sequence[int]]) -> CData:
    return pad(ctx, x, widths).data


@lowers("cast", any_order=True)
def _cast(ctx: Context, out: Value, x: Dense) -> CData:
    wanted_type = out.format.dtype.ggml
    data = ctx.as_f32(ctx.rows(x))  # ggml does not convert between every other pair of types
    return data if data.type == wanted_type else ctx.cast(data, wanted_type)


@lowers("upsample")
def _upsample(ctx: Context, out: Value, x: Dense, scale: int) -> CData:
    return ctx.upscale(ctx.shaped(x.data, *x.shape), scale, lib.GGML_SCALE_MODE_NEAREST)


@lowers("max_pool2d")
def _max_pool2d(ctx: Context, out: Value, x: Dense, size: Shape, stride: Shape, padding: Shape) -> CData:
    return ctx.pool_2d(ctx.shaped(x.data, *x.shape), lib.GGML_OP_POOL_MAX, *size[::-1], *stride[::-1], *padding[::-1])


@lowers("embedding", reads=read_weight_as_stored)
def _embedding(ctx: Context, out: Value, ids: Dense, table: Dense) -> CData:
    # An id out of range would end the process on the CPU, and read foreign memory on a GPU.
    float_ids = ctx.as_f32(ctx.shaped(ids.data, -1))
    clamped_ids = ctx.clamp(float_ids, 0, table.shape[0] - 1)
    return ctx.get_rows(ctx.rows(table), ctx.cast(clamped_ids, lib.GGML_TYPE_I32))


@lowers("sdrt.set_rows")
def _set_rows(ctx: Context, out: Value, x: Dense, ids: Dense, rows: Dense) -> CData:
    """ggml writes in place, so it is given a copy. The ids have been clamped."""
    return ctx.cont(ctx.set_rows(ctx.cont(ctx.rows(x)), ctx.rows(rows), ctx.shaped(ids.data, -1)))
