"""Triton functions for the main loop of a product: loading tiles, by pointers or by TMA, and multiplying them.

TMA is the Tensor Memory Accelerator of sm_90 and later, which copies whole tiles into shared
memory.
"""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu.blocks import load_runs
from sdrt.kernels.gpu.common import multiply_add


@triton.jit
def tile_source(
    matrix: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
) -> Any:
    """Return what `load_tile` reads a row-major matrix through: a TMA descriptor, or just the pointer."""
    if TMA:
        return tl.make_tensor_descriptor(matrix, [height, width], [width, 1], [BLOCK_ROWS, BLOCK_K])
    else:
        return matrix


@triton.jit
def stacked_descriptor(
    a: tl.tensor,
    b: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Any:
    """Describe two matrices to TMA as the planes of one tensor, in the order of their addresses.

    Returns the descriptor, and whether `a` is the first plane.
    """
    gap = (b.to(tl.int64) - a.to(tl.int64)) // (a.dtype.element_ty.primitive_bitwidth // 8)
    a_is_first = gap > 0
    base = tl.where(a_is_first, a, b)
    descriptor = tl.make_tensor_descriptor(
        base,
        shape=[2, height, width],
        strides=[tl.abs(gap), width, 1],
        block_shape=[2, BLOCK_ROWS, BLOCK_K],
    )
    return descriptor, a_is_first


@triton.jit
def load_tile(
    source: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    EVEN_K: tl.constexpr,
    KIND: tl.constexpr,
) -> Any:
    """Load a tile of (BLOCK_ROWS, BLOCK_K), dequantising it if the matrix has a KIND.

    Rows past the end hold anything, and columns past it zeros. EVEN_K promises that BLOCK_K divides
    the width.
    """
    if TMA:
        return source.load([first_row, first_column])
    else:
        rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), height - 1)
        if KIND is not None:  # its columns past the end are finite, and meet the other operand's zeros
            row_starts = rows[:, None] * (width // 16)
            runs_in_row = tl.minimum(first_column // 16 + tl.arange(0, BLOCK_K // 16), width // 16 - 1)
            runs = tl.reshape(row_starts + runs_in_row[None, :], (BLOCK_ROWS * BLOCK_K // 16,))
            return tl.reshape(load_runs(source, runs, KIND), (BLOCK_ROWS, BLOCK_K))
        else:
            ptrs = source + rows[:, None] * width + (first_column + tl.arange(0, BLOCK_K))[None, :]
            if EVEN_K:
                return tl.load(ptrs)
            else:
                return tl.load(ptrs, (tl.arange(0, BLOCK_K) < width - first_column)[None, :], 0.0)


@triton.jit
def accumulate(x: tl.tensor, w: tl.tensor, acc: tl.tensor, COMPUTE: tl.constexpr) -> Any:
    """Return acc + x @ w.T.

    One row is multiplied in F32 without tensor cores, and 8-bit tiles as they are.
    """
    if x.shape[0] == 1:
        return acc + tl.sum(w.to(tl.float32) * x.to(tl.float32), 1)[None, :]
    elif x.dtype.primitive_bitwidth == 8:
        return tl.dot(x, w.T, acc, out_dtype=acc.dtype)
    else:
        return multiply_add(x, w.to(COMPUTE).T, acc, COMPUTE)


@triton.jit
def split_halves(acc: tl.tensor) -> Any:
    """Split a tile into its left and right columns."""
    halves = tl.reshape(acc, (acc.shape[0], 2, acc.shape[1] // 2))
    return tl.split(tl.permute(halves, (0, 2, 1)))
