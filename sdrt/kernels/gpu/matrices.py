"""Triton functions for the main loop of a product."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu.blocks import decoded
from sdrt.kernels.gpu.common import multiply_add


@triton.jit
def opened(
    p: tl.tensor, height: tl.tensor, width: tl.tensor, B: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr
) -> Any:
    """With TMA, tiles are fetched by the copy engine that sm_90 and later have."""
    if TMA:
        return tl.make_tensor_descriptor(p, [height, width], [width, 1], [B, BK])
    else:
        return p


@triton.jit
def stacked(p: tl.tensor, q: tl.tensor, height: tl.tensor, width: tl.tensor, B: tl.constexpr, BK: tl.constexpr) -> Any:
    """Two matrices as planes of one for the copy engine, in the order of their addresses; and whether p is first."""
    gap = (q.to(tl.int64) - p.to(tl.int64)) // (p.dtype.element_ty.primitive_bitwidth // 8)
    first = tl.where(gap > 0, p, q)
    return tl.make_tensor_descriptor(first, [2, height, width], [tl.abs(gap), width, 1], [2, B, BK]), gap > 0


@triton.jit
def fetch(
    source: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    B: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    EVEN: tl.constexpr,
    KIND: tl.constexpr,
) -> Any:
    """(B, BK) from row `first` and column `start`. Rows past the end hold anything; columns past it, zeros."""
    if TMA:
        return source.load([first, start])
    else:
        rows = tl.minimum(first + tl.arange(0, B), height - 1)
        if KIND is not None:  # its columns past the end are finite, and meet the other operand's zeros
            runs = (
                rows[:, None] * (width // 16)
                + tl.minimum(start // 16 + tl.arange(0, BK // 16), width // 16 - 1)[None, :]
            )
            return tl.reshape(decoded(source, tl.reshape(runs, (B * BK // 16,)), KIND), (B, BK))
        else:
            at = source + rows[:, None] * width + (start + tl.arange(0, BK))[None, :]
            return tl.load(at) if EVEN else tl.load(at, (tl.arange(0, BK) < width - start)[None, :], 0.0)


@triton.jit
def accumulate(x: tl.tensor, w: tl.tensor, total: tl.tensor, COMPUTE: tl.constexpr) -> Any:
    if x.shape[0] == 1:
        return total + tl.sum(w.to(tl.float32) * x.to(tl.float32), 1)[None, :]
    elif x.dtype.primitive_bitwidth == 8:
        return tl.dot(x, w.T, total, out_dtype=total.dtype)
    else:
        return multiply_add(x, w.to(COMPUTE).T, total, COMPUTE)


@triton.jit
def halves(total: tl.tensor) -> Any:
    """Its left and right columns."""
    return tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, total.shape[1] // 2)), (0, 2, 1)))
