"""Scaling F32 values into F16's range by a power of two, which is found on the card and changes no digit."""

from typing import Any

import triton
import triton.language as tl

from sdrt.graph.dtypes import F16
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.triton_launch import TritonLaunch

MAXIMA = 512  # programs that each find the largest magnitude of a share of the values
_MAXIMA = tl.constexpr(MAXIMA)
_BLOCK = 4096


@triton.jit
def find_maxima(x: tl.tensor, maxima: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Write the largest magnitude that each program meets.

    The programs take blocks of x in turn.
    """
    largest = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), _MAXIMA):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + offsets, offsets < count, 0.0)
        largest = tl.maximum(largest, tl.abs(values))
    tl.store(maxima + tl.program_id(0), tl.max(largest))


@triton.jit
def scale_factor(maxima: tl.tensor) -> Any:
    """Return the power of two that brings the largest value under 32,768.

    It is 1 for values that are so already.
    """
    largest = tl.max(tl.load(maxima + tl.arange(0, _MAXIMA)))
    largest = tl.maximum(largest, 16384.0)
    exponent_bits = largest.to(tl.int32, bitcast=True) & 0x7F800000
    return 16384.0 / exponent_bits.to(tl.float32, bitcast=True)


@triton.jit
def scale_to_f16(
    x: tl.tensor,
    maxima: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write x times its scale factor, in F16. A program has one block."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    out += offsets
    scaled = tl.load(x + offsets, offsets < count) * scale_factor(maxima)
    tl.store(out, scaled.to(tl.float16), offsets < count)


def launches(match: Match, name: str, maxima: Pointer, out: Pointer) -> list[TritonLaunch]:
    """Fill `maxima` for an F32 input. If `out` is F16, also write the scaled values there."""
    x = match.pointer(name)
    count = match[name].size
    steps = [TritonLaunch(match, find_maxima, [MAXIMA], x, maxima, count, _BLOCK, num_warps=8)]
    if out.dtype is F16:
        grid = [triton.cdiv(count, _BLOCK)]
        steps.append(TritonLaunch(match, scale_to_f16, grid, x, maxima, out, count, _BLOCK))
    return steps
