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
    largest = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), _MAXIMA):
        at = block * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + at, at < count, 0.0)))
    tl.store(maxima + tl.program_id(0), tl.max(largest))


@triton.jit
def factor(maxima: tl.tensor) -> Any:
    """What brings the largest value under 32,768. It is 1 for values that are so already."""
    largest = tl.maximum(tl.max(tl.load(maxima + tl.arange(0, _MAXIMA))), 16384.0)
    power_of_two = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return 16384.0 / power_of_two


@triton.jit
def narrow(x: tl.tensor, maxima: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, (tl.load(x + at, at < count) * factor(maxima)).to(tl.float16), at < count)


def launches(match: Match, name: str, maxima: Pointer, out: Pointer) -> list[TritonLaunch]:
    """Fill `maxima` for an F32 input. If `out` is F16, also write the scaled values there."""
    x = match.pointer(name)
    count = match[name].size
    steps = [TritonLaunch(match, find_maxima, [MAXIMA], x, maxima, count, _BLOCK, num_warps=8)]
    if out.dtype is F16:
        steps.append(TritonLaunch(match, narrow, [triton.cdiv(count, _BLOCK)], x, maxima, out, count, _BLOCK))
    return steps
