"""Finishing the tiles of the products of q, k and v by quantising them for Sage. A tile is 128 tokens of one head.

The loops over a tile's halves are not unrolled, since instructions past a kernel's first 64 KiB come slowly.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdrt.kernels.gpu import sage_kernels
from sdrt.kernels.gpu.hopper import product_kernels
from sdrt.kernels.gpu.hopper.product_kernels import Job

TILE = gl.constexpr(128)
_ALONG_ROWS = gl.constexpr(product_kernels.along_rows(4, 8))
_ALONG_TOKENS = gl.constexpr(gl.BlockedLayout([16, 1], [4, 8], [1, 4], [0, 1]))
_LEAST_VALUE_SCALE = gl.constexpr(1e-8)  # attention multiplies its sums by the ratio of two scales


class Quantised(NamedTuple):
    """Where the codes and the scales of q, k or v go."""

    codes: Any
    scales: Any
    first_token: Any  # that of this product, where tokens are joined from several
    tokens: Any  # all of them, with their padding
    means: Any  # of k's channels


@gluon.jit
def _largest(x: gl.tensor) -> Any:
    return gl.max(gl.ravel(gl.abs(x)), 0)


@gluon.jit
def store_queries(job: Job, sums: gl.tuple, m: gl.tensor, n: gl.tensor) -> None:
    """Write queries in INT8, each with a scale of its own."""
    out = job.targets
    half, other_half = product_kernels.split(sums)
    for side in range(2):
        queries, rows, columns = product_kernels.half_result(job, half, m, n, side, _ALONG_ROWS)
        codes, scales = sage_kernels.quantised_rows(queries)
        positions = n // TILE * out.tokens + out.first_token + rows
        gl.store(out.codes + positions * TILE + (columns - n), codes)
        gl.store(out.scales + positions, scales[:, None])
        half = other_half


@gluon.jit
def store_means(job: Job, sums: gl.tuple, m: gl.tensor, n: gl.tensor) -> None:
    """Write the means of the sampled keys, which are the first half of a tile."""
    half, _ = product_kernels.split(sums)
    keys, _, columns = product_kernels.half_result(job, half, m, n, 0, _ALONG_ROWS)
    gl.store(job.targets + columns, gl.sum(keys, 0, keep_dims=True) / keys.shape[0])


@gluon.jit
def store_keys(job: Job, sums: gl.tuple, m: gl.tensor, n: gl.tensor) -> None:
    """Write keys less their means in INT8. Until the tile's scale is known, they wait in BF16."""
    out = job.targets
    half, other_half = product_kernels.split(sums)
    upper = gl.zeros((TILE // 2, TILE), gl.bfloat16, _ALONG_ROWS)
    lower = gl.zeros_like(upper)  # were it `upper` itself, Triton would not see that the loop changes that
    largest = gl.zeros((TILE // 2, 1), gl.float32, _ALONG_ROWS)
    for side in range(2):
        keys, rows, columns = product_kernels.half_result(job, half, m, n, side, _ALONG_ROWS)
        keys -= gl.load(out.means + columns)
        largest = gl.maximum(largest, gl.where(rows < job.M, gl.max(gl.abs(keys), 1, keep_dims=True), 0.0))
        upper, lower = lower, keys.to(gl.bfloat16)
        half = other_half

    scale = _largest(largest) / 126.5 + 1e-30  # rounding to BF16 may have raised a key
    first_position = n // TILE * out.tokens + out.first_token + m
    gl.store(out.scales + first_position // sage_kernels.SCALE_STEP, scale)
    positions = first_position + sage_kernels.stored_position(gl.arange(0, TILE // 2, gl.SliceLayout(1, _ALONG_ROWS)))
    codes = out.codes + positions[:, None] * TILE + gl.arange(0, TILE, gl.SliceLayout(0, _ALONG_ROWS))[None, :]
    for side in range(2):
        gl.store(codes + side * (TILE // 2 * TILE), sage_kernels.rounded_to_int8(upper.to(gl.float32) * (1 / scale)))
        upper = lower


@gluon.jit
def store_values(job: Job, sums: gl.tuple, m: gl.tensor, n: gl.tensor) -> None:
    """Write values in FP8, with tokens innermost.

    One scale serves all channels. FP8 keeps the small ones better than the INT8 product that follows attention.
    """
    out = job.targets
    LAYOUT: gl.constexpr = sums[0].type.layout
    halves = product_kernels.split(sums)
    upper, rows, _ = product_kernels.half_result(job, halves[0], m, n, 0, LAYOUT)
    lower, _, _ = product_kernels.half_result(job, halves[1], m, n, 1, LAYOUT)
    upper = gl.where(rows < job.M, upper, 0.0)  # an epilogue may make NaN of the padding, which no weight would hide
    lower = gl.where(rows + TILE // 2 < job.M, lower, 0.0)
    scale = _largest(gl.maximum(gl.abs(upper), gl.abs(lower))) / 448 + _LEAST_VALUE_SCALE
    gl.store(out.scales + (n // TILE * out.tokens + out.first_token + m) // sage_kernels.SCALE_STEP, gl.log2(scale))
    tokens = out.first_token + m + gl.arange(0, TILE // 2, gl.SliceLayout(1, _ALONG_TOKENS))[:, None]
    codes = out.codes + (n + gl.arange(0, TILE, gl.SliceLayout(0, _ALONG_TOKENS))[None, :]) * out.tokens + tokens
    for side in range(2):
        transposed = gl.convert_layout((upper * (1 / scale)).to(gl.float16), _ALONG_TOKENS)
        gl.store(codes + side * (TILE // 2), transposed.to(codes.dtype.element_ty))
        upper = lower
