"""Batched matrix products."""

import functools
import math

import triton
import triton.language as tl

from sdrt.graph.dtypes import F32
from sdrt.graph.tensor import Tensor
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import formats_of, lossless_types, multiply_add, tile_offsets
from sdrt.kernels.gpu.configs import Config, ProductShape, product_configs
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class


@triton.jit
def batched_matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    a_batch_stride: tl.tensor,
    b_batch_stride: tl.tensor,
    b_n_stride: tl.tensor,
    b_k_stride: tl.tensor,
    COMPUTE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute (M, K) @ (K, N) for each member of a batch.

    The grid is (tiles of the result, batch).
    """
    rows, columns = tile_offsets(M, N, BLOCK_M, BLOCK_N)
    batch = tl.program_id(1)
    k = tl.arange(0, BLOCK_K)
    a += batch * a_batch_stride + rows[:, None] * K + k[None, :]
    b += batch * b_batch_stride + columns[None, :] * b_n_stride + k[:, None] * b_k_stride
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a_tile = tl.load(a + start, (rows < M)[:, None] & (k < K - start)[None, :], 0.0)
        b_tile = tl.load(b + start * b_k_stride, (columns < N)[None, :] & (k < K - start)[:, None], 0.0)
        acc = multiply_add(a_tile, b_tile, acc, COMPUTE)
    out += batch * M * N + rows[:, None] * N + columns[None, :]
    tl.store(out, acc.to(out.dtype.element_ty), (rows < M)[:, None] & (columns < N)[None, :])


def _batch_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-2])


def _supports(match: Match) -> bool:
    batch = _batch_size(match.outputs[0])
    is_whole = all(_batch_size(match[name]) in (1, batch) for name in ("a", "b"))
    needed = {"a smaller batch": batch <= common.MAX_GRID_SIZE, "operands with the whole batch or none": is_whole}
    return match.needs(needed)


def _formats(match: Match) -> Formats:
    compute = match.product_type("a", "b")
    ndim = match["b"].ndim
    transposed = (*range(ndim - 2), ndim - 1, ndim - 2)
    return {
        "a": formats_of([compute, *lossless_types(match["a"])]),
        "b": formats_of([compute, *lossless_types(match["b"])], None, transposed),
        0: formats_of([F32, compute]),
    }


@common.gpu_kernel("matmul", "matmul", supports=_supports, formats=_formats)
def matmul(match: Match) -> Autotuner:
    """Prepare a batched product for autotuning."""
    a = match["a"]
    b = match["b"]
    m, k = a.shape[-2:]
    n = b.shape[-1]
    batch = _batch_size(match.outputs[0])
    b_k_stride, b_n_stride = match.format("b").strides(b.shape)[-2:]

    def launches(config: Config) -> list[TritonLaunch]:
        launch = TritonLaunch(
            match,
            batched_matmul,
            (config.tile_count(m, n), batch),
            a=match.pointer("a"),
            b=match.pointer("b"),
            out=match.pointer(0),
            M=m,
            N=n,
            K=k,
            a_batch_stride=m * k if _batch_size(a) > 1 else 0,
            b_batch_stride=k * n if _batch_size(b) > 1 else 0,
            b_n_stride=b_n_stride,
            b_k_stride=b_k_stride,
            COMPUTE=common.TRITON_TYPES[match.product_type("a", "b")],
            **config.launch_options(),
        )
        return [launch]

    value_bytes = max(match.format(name).dtype.block_bytes for name in ("a", "b"))
    configs = product_configs(match.device, ProductShape(m, n, k, value_bytes, batch=batch))
    candidates = [Candidate(str(config), functools.partial(launches, config)) for config in configs]
    shape_class = ("matmul", *map(size_class, (batch, m, n, k)))
    return Autotuner(match, shape_class, candidates)
