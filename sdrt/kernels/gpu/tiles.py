"""Triton functions that generated kernels call. Each works on a tile of (rows, columns)."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu import common, matrices


@triton.jit
def rough_tanh(x: tl.tensor) -> Any:
    """Good to 11 bits. NVIDIA's cards have an instruction for it."""
    if common.on_amd():
        return 2 / (1 + tl.exp(-2 * x)) - 1
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid(x: tl.tensor, ROUGH: tl.constexpr) -> Any:
    return 0.5 * rough_tanh(0.5 * x) + 0.5 if ROUGH else 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor, ROUGH: tl.constexpr) -> Any:
    if ROUGH:
        return rough_tanh(x)
    else:  # near 0, the difference would lose its digits
        return tl.where(tl.abs(x) < 0.04, x - x * x * x / 3, 2 / (1 + tl.exp(-2 * x)) - 1)


@triton.jit
def normed(x: tl.tensor, inside: tl.tensor, width: tl.tensor, eps: tl.constexpr, CENTRE: tl.constexpr) -> Any:
    """Over whole rows."""
    x = tl.where(inside, x, 0.0)
    if CENTRE:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)


@triton.jit
def heads_normed(x: tl.tensor, eps: tl.constexpr, D: tl.constexpr) -> Any:
    heads = tl.reshape(x, (x.shape[0], x.shape[1] // D, D))
    return tl.reshape(heads * tl.rsqrt(tl.sum(heads * heads, 2, keep_dims=True) / D + eps), x.shape)


@triton.jit
def turned(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, D: tl.constexpr, INTERLEAVED: tl.constexpr) -> Any:
    """RoPE on each head of a row. The tables are (rows, D / 2)."""
    R: tl.constexpr = x.shape[0]
    H: tl.constexpr = x.shape[1] // D
    if INTERLEAVED:
        a, b = tl.split(tl.reshape(x, (R, H, D // 2, 2)))
    else:
        a, b = tl.split(tl.permute(tl.reshape(x, (R, H, 2, D // 2)), (0, 1, 3, 2)))
    cos, sin = cos[:, None, :], sin[:, None, :]
    pairs = tl.join(a * cos - b * sin, a * sin + b * cos)
    return tl.reshape(pairs if INTERLEAVED else tl.permute(pairs, (0, 1, 3, 2)), x.shape)


@triton.jit
def _mixed_in_fours(x: tl.tensor) -> Any:
    """Along a last axis of four, which each thread holds whole."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    half = (a + b + c + d) * 0.5
    return tl.reshape(tl.join(tl.join(half - d, half - b), tl.join(half - c, half - a)), x.shape)


@triton.jit
def rotated(x: tl.tensor, GROUP: tl.constexpr) -> Any:
    """ConvRot's rotation. The runs of 16 in each group come out in reverse order, which the store undoes."""
    y = _mixed_in_fours(tl.reshape(x, (x.numel // 16, 4, 4)))
    y = tl.permute(_mixed_in_fours(tl.permute(y, (0, 2, 1))), (0, 2, 1))
    if GROUP >= 64:
        fours = tl.reshape(y, (x.numel // 64, 4, 16))
        y = 0.5 * tl.sum(fours, 1, keep_dims=True) - fours
    if GROUP == 256:
        fours = tl.reshape(y, (x.numel // 256, 4, 64))
        y = 0.5 * tl.sum(fours, 1, keep_dims=True) - fours
    return tl.reshape(y, x.shape)


@triton.jit
def store_codes(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, inside: tl.tensor, row_inside: tl.tensor) -> None:
    """INT8 or FP8, with a scale for each row. A NaN makes its row's scale infinite, and so is not lost."""
    LARGEST: tl.constexpr = 127.0 if codes.dtype.element_ty == tl.int8 else 448.0
    bits = tl.max(tl.where(inside, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0), 1, keep_dims=True)
    size = tl.minimum(bits, 0x7F800000).to(tl.float32, bitcast=True)  # as integers, NaNs lie above infinity
    scale = tl.maximum(size / LARGEST, 1e-30)
    x *= 1 / scale
    if codes.dtype.element_ty == tl.int8:  # adding 1.5 * 2**23 leaves the rounded value in the lowest bits
        tl.store(codes, (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), inside)
    else:
        tl.store(codes, x.to(codes.dtype.element_ty), inside)
    tl.store(scales, scale, row_inside)


@triton.jit
def plus_low_rank(
    total: tl.tensor,
    x: tl.tensor,
    up: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    RANK: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> Any:
    for start in tl.static_range(0, RANK, 32):
        at = start + tl.arange(0, 32)
        a = tl.load(x + rows * RANK + at[None, :], (rows < M) & (at < RANK)[None, :], 0.0)
        b = tl.load(up + columns * RANK + at[:, None], (columns < N) & (at < RANK)[:, None], 0.0)
        total = matrices.accumulate(a, b.T, total, COMPUTE)
    return total
