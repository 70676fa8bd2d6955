"""Batched matrix products."""

import functools
import math

import triton
import triton.language as tl

from sdrt.graph.dtypes import F32
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import either, multiply_add, tile_of, unnarrowed
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate, Race, size_class


@triton.jit
def product(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_batch: tl.tensor,
    w_batch: tl.tensor,
    w_column: tl.tensor,
    w_depth: tl.tensor,
    COMPUTE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows, columns = tile_of(M, N, BM, BN)
    batch, depth = tl.program_id(1), tl.arange(0, BK)
    x += batch * x_batch + rows[:, None] * K + depth[None, :]
    w += batch * w_batch + columns[None, :] * w_column + depth[:, None] * w_depth
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        a = tl.load(x + start, (rows < M)[:, None] & (depth < K - start)[None, :], 0.0)
        b = tl.load(w + start * w_depth, (columns < N)[None, :] & (depth < K - start)[:, None], 0.0)
        total = multiply_add(a, b, total, COMPUTE)
    out += batch * M * N + rows[:, None] * N + columns[None, :]
    tl.store(out, total.to(out.dtype.element_ty), (rows < M)[:, None] & (columns < N)[None, :])


def _batches(match: Match) -> list[int]:
    return [math.prod(tensor.shape[:-2]) for tensor in (match["a"], match["b"], match.outputs[0])]


def _supports_matmul(match: Match) -> bool:
    *operands, batch = _batches(match)
    return batch <= 65535 and all(count in (1, batch) for count in operands)


def _matmul_formats(match: Match) -> Formats:
    compute, ndim = match.product_type("a", "b"), match["b"].ndim
    swapped = (*range(ndim - 2), ndim - 1, ndim - 2)
    return {
        "a": either([compute, *unnarrowed(match["a"])]),
        "b": either([compute, *unnarrowed(match["b"])], None, swapped),
        0: either([F32, compute]),
    }


@common.gpu_kernel("matmul", "matmul", supports=_supports_matmul, formats=_matmul_formats)
def matmul(match: Match) -> Race:
    (rows, depth), columns = match["a"].shape[-2:], match["b"].shape[-1]
    a_batch, b_batch, batch = _batches(match)
    by_depth, by_column = match.format("b").strides(match["b"].shape)[-2:]
    strides = (rows * depth * (a_batch > 1), depth * columns * (b_batch > 1), by_column, by_depth)
    compute = match.product_type("a", "b")
    arguments = (
        *map(match.pointer, "ab"),
        match.pointer(0),
        rows,
        columns,
        depth,
        *strides,
        common.TRITON_TYPES[compute],
    )

    def launch(tile: common.Tile) -> list[TritonLaunch]:
        return [TritonLaunch(match, product, (tile.programs(rows, columns), batch), *arguments, **tile.options())]

    widest = max(match.format(name).dtype.block_bytes for name in "ab")
    tiles = common.product_tiles(match.device, common.Shape(rows, columns, depth, widest, batch=batch))
    shape_class = ("matmul", *map(size_class, (batch, rows, columns, depth)))
    return Race(match, shape_class, [Candidate(str(tile), functools.partial(launch, tile)) for tile in tiles])
