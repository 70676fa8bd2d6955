"""Linear layers, with bias and residual folded in, and batched matrix products."""

import math

import triton
import triton.language as tl

from sdrt.graph.dtypes import F32
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.formats import Format
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import either, finish, multiply_add, tile_of, unnarrowed
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch


@triton.jit
def product(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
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
    finish(total, out + batch * M * N, bias, addend, rows * N, rows, columns, M, N)


def _launch(
    match: Match, names: tuple[str, str], sizes: tuple[int, int, int], batch: int, *strides: int
) -> TritonLaunch:
    compute = match.product_type(*names)
    ending = [match.pointer(name) if name in match.inputs else None for name in ("bias", "addend")]
    arguments = (*map(match.pointer, names), *ending, match.pointer(0), *sizes, *strides, common.TRITON_TYPES[compute])
    return common.first_that_fits(
        common.product_tiles(match, compute, *sizes, batch),
        lambda tile: TritonLaunch(match, product, (tile.programs(*sizes[:2]), batch), *arguments, **tile._asdict()),
    )


def _linear_formats(match: Match) -> Formats:
    compute = match.product_type("x", "weight")
    return {
        "x": either([compute, *unnarrowed(match["x"])]),
        "weight": Format(common.weight_type(match["weight"], compute)),
        "addend": either(unnarrowed(match.inputs["addend"])),
        0: either([F32, compute]),
    }


@common.gpu_kernel(
    "linear",
    shared.LINEAR,
    supports=shared.supports_linear,
    preferred=lambda match: not shared.is_packed(match["weight"]),  # this would decode the weight, and keep it decoded
    formats=_linear_formats,
)
def linear(match: Match) -> TritonLaunch:
    columns, depth = match["weight"].shape
    return _launch(match, ("x", "weight"), (match["x"].size // depth, columns, depth), 1, 0, 0, depth, 1)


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
def matmul(match: Match) -> TritonLaunch:
    (rows, depth), columns = match["a"].shape[-2:], match["b"].shape[-1]
    a_batch, b_batch, batch = _batches(match)
    by_depth, by_column = match.format("b").strides(match["b"].shape)[-2:]
    strides = (rows * depth * (a_batch > 1), depth * columns * (b_batch > 1), by_column, by_depth)
    return _launch(match, ("a", "b"), (rows, columns, depth), batch, *strides)
