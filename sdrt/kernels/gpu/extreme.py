"""The largest or smallest value of each row, or its position. The first NaN wins, and of equal values the first."""

import triton
import triton.language as tl

from sdrt.kernels.gpu.common import gpu_kernel
from sdrt.kernels.match import Match
from sdrt.kernels.triton_launch import TritonLaunch

_MAX_BLOCK = 2048
_NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def find_extreme(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    LARGEST: tl.constexpr,
    GIVES_POSITION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has one row. Past its end, lanes read its last value again."""
    x += tl.program_id(0) * width
    places = tl.minimum(tl.arange(0, BLOCK), width - 1)
    best = tl.load(x + places)
    for start in range(BLOCK, width, BLOCK):
        others = tl.minimum(start + tl.arange(0, BLOCK), width - 1)
        values = tl.load(x + others)
        is_better = values > best if LARGEST else values < best
        wins = (best == best) & (is_better | ~(values == values))
        best = tl.where(wins, values, best)
        places = tl.where(wins, others, places)

    first_nan = tl.min(tl.where(best == best, _NOWHERE, places))
    extreme = tl.max(best) if LARGEST else tl.min(best)
    place = tl.where(first_nan < _NOWHERE, first_nan, tl.min(tl.where(best == extreme, places, _NOWHERE)))
    tl.store(out + tl.program_id(0), place if GIVES_POSITION else tl.load(x + place))


@gpu_kernel("extreme", "sdrt.extreme")
def extreme(match: Match) -> TritonLaunch:
    width = match["x"].shape[-1]
    attrs = match.attrs()
    block = min(triton.next_power_of_2(max(width, 32)), _MAX_BLOCK)
    arguments = (match.pointer("x"), match.pointer(0), width, attrs["largest"], attrs["gives_position"], block)
    return TritonLaunch(match, find_extreme, [match.outputs[0].size], *arguments)
