"""Triton functions that generated kernels call. Each works on a tile of (rows, columns)."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu import common, mainloop
from sdrt.kernels.gpu.common import ROUNDING_OFFSET


@triton.jit
def _approx_tanh(x: tl.tensor) -> Any:
    """Compute tanh to 11 bits. NVIDIA's cards have an instruction for it."""
    if common.on_amd():
        return 2 / (1 + tl.exp(-2 * x)) - 1
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid(x: tl.tensor, APPROX: tl.constexpr) -> Any:
    if APPROX:
        return 0.5 * _approx_tanh(0.5 * x) + 0.5
    else:
        return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor, APPROX: tl.constexpr) -> Any:
    if APPROX:
        return _approx_tanh(x)
    else:
        near_zero = tl.abs(x) < 0.04  # where the difference below would lose its digits
        series = x - x * x * x / 3
        return tl.where(near_zero, series, 2 / (1 + tl.exp(-2 * x)) - 1)


@triton.jit
def norm_rows(
    x: tl.tensor,
    mask: tl.tensor,
    width: tl.tensor,
    eps: tl.constexpr,
    CENTRE: tl.constexpr,
) -> Any:
    """Apply RMS norm to whole rows, or layer norm with CENTRE."""
    x = tl.where(mask, x, 0.0)
    if CENTRE:
        mean = tl.sum(x, 1, keep_dims=True) / width
        x = tl.where(mask, x - mean, 0.0)
    mean_square = tl.sum(x * x, 1, keep_dims=True) / width
    return x * tl.rsqrt(mean_square + eps)


@triton.jit
def rms_norm_heads(x: tl.tensor, eps: tl.constexpr, D: tl.constexpr) -> Any:
    """Apply RMS norm to each head, of D columns."""
    heads = tl.reshape(x, (x.shape[0], x.shape[1] // D, D))
    mean_square = tl.sum(heads * heads, 2, keep_dims=True) / D
    return tl.reshape(heads * tl.rsqrt(mean_square + eps), x.shape)


@triton.jit
def rope(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    D: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> Any:
    """Apply RoPE to each head, of D columns. The tables are (rows, D / 2)."""
    a, b = split_pairs(x, D, INTERLEAVED)
    return rotate_pairs(a, b, cos, sin, INTERLEAVED)


@triton.jit
def split_pairs(x: tl.tensor, D: tl.constexpr, INTERLEAVED: tl.constexpr) -> Any:
    """Return the first and the second of each pair that RoPE rotates, as (rows, heads, D / 2)."""
    ROWS: tl.constexpr = x.shape[0]
    HEADS: tl.constexpr = x.shape[1] // D
    if INTERLEAVED:
        return tl.split(tl.reshape(x, (ROWS, HEADS, D // 2, 2)))
    else:
        return tl.split(tl.permute(tl.reshape(x, (ROWS, HEADS, 2, D // 2)), (0, 1, 3, 2)))


@triton.jit
def rotate_pairs(a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, INTERLEAVED: tl.constexpr) -> Any:
    """Rotate what `split_pairs` gave, and make a tile of it again."""
    cos = cos[:, None, :]
    sin = sin[:, None, :]
    rotated = tl.join(a * cos - b * sin, a * sin + b * cos)
    if not INTERLEAVED:
        rotated = tl.permute(rotated, (0, 1, 3, 2))
    return tl.reshape(rotated, (a.shape[0], rotated.numel // a.shape[0]))


@triton.jit
def _hadamard_4(x: tl.tensor) -> Any:
    """Apply a 4 x 4 Hadamard matrix along a last axis of four, which each thread holds whole."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    half_sum = (a + b + c + d) * 0.5
    new_even = tl.join(half_sum - d, half_sum - b)
    new_odd = tl.join(half_sum - c, half_sum - a)
    return tl.reshape(tl.join(new_even, new_odd), x.shape)


@triton.jit
def _mix(x: tl.tensor, STRIDE: tl.constexpr) -> Any:
    """Apply the same matrix to values that lie STRIDE apart, in any threads. Each four come out in reverse order."""
    fours = tl.reshape(x, (x.numel // (4 * STRIDE), 4, STRIDE))
    return 0.5 * tl.sum(fours, 1, keep_dims=True) - fours


@triton.jit
def spread_columns(WIDTH: tl.constexpr, RUN: tl.constexpr) -> Any:
    """Order a row's columns so that the first RUN of every 256 come first, then the second RUN, and so on.

    A thread with 64 values then holds those of three of the rotation's four stages.
    """
    PART: tl.constexpr = WIDTH * RUN // 256
    place = tl.arange(0, WIDTH)
    columns = place % PART // RUN * 256 + place // PART * RUN + place % RUN
    return tl.max_contiguous(tl.multiple_of(columns, RUN), RUN)[None, :]


@triton.jit
def hadamard_rotate(x: tl.tensor, GROUP: tl.constexpr, RUN: tl.constexpr = 0) -> Any:
    """Apply ConvRot's rotation to each GROUP of columns. With a RUN, they are in the order of `spread_columns`.

    The results are out of order within each group: see `rotated_columns`.
    """
    y = _hadamard_4(tl.reshape(x, (x.numel // 16, 4, 4)))
    if RUN == 16:
        y = _mix(_mix(y, 4), x.shape[1] // 16)
    else:
        y = tl.permute(_hadamard_4(tl.permute(y, (0, 2, 1))), (0, 2, 1))
        if GROUP >= 64:
            y = _mix(y, 16)
    if GROUP == 256:
        y = _mix(y, x.shape[1] // 4 if RUN else 64)
    return tl.reshape(y, x.shape)


@triton.jit
def rotated_columns(columns: tl.tensor, GROUP: tl.constexpr, RUN: tl.constexpr = 0) -> Any:
    """Say where the results of `hadamard_rotate` belong. What a thread holds in a row stays together."""
    TOGETHER: tl.constexpr = 4 if RUN == 16 else 16
    return tl.max_contiguous(tl.multiple_of(columns ^ (GROUP - TOGETHER), (1, TOGETHER)), (1, TOGETHER))


@triton.jit
def store_quantised(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    row_mask: tl.tensor,
) -> None:
    """Store INT8 or FP8 codes and a scale for each row.

    A NaN makes its row's scale infinite, and so is not lost.
    """
    MAX_CODE: tl.constexpr = 127.0 if codes.dtype.element_ty == tl.int8 else 448.0
    # Magnitudes are compared as integers, among which NaNs lie above infinity.
    abs_bits = tl.where(mask, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
    max_bits = tl.max(abs_bits, 1, keep_dims=True)
    abs_max = tl.minimum(max_bits, 0x7F800000).to(tl.float32, bitcast=True)
    scale = tl.maximum(abs_max / MAX_CODE, 1e-30)
    x *= 1 / scale
    if codes.dtype.element_ty == tl.int8:
        tl.store(codes, (x + ROUNDING_OFFSET).to(tl.int32, bitcast=True).to(tl.int8), mask)
    else:
        tl.store(codes, x.to(codes.dtype.element_ty), mask)
    tl.store(scales, scale, row_mask)


@triton.jit
def add_low_rank(
    acc: tl.tensor,
    x: tl.tensor,
    up: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    RANK: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> Any:
    """Add this tile of x @ up.T, the second product of a LoRA. x is (M, RANK) and up is (N, RANK)."""
    for start in tl.static_range(0, RANK, 32):
        ranks = start + tl.arange(0, 32)
        a = tl.load(x + rows * RANK + ranks[None, :], (rows < M) & (ranks < RANK)[None, :], 0.0)
        b = tl.load(up + columns * RANK + ranks[:, None], (columns < N) & (ranks < RANK)[:, None], 0.0)
        acc = mainloop.accumulate(a, b.T, acc, COMPUTE)
    return acc
