"""Joining the channels of two channels-last pictures, as a UNet does with each skip connection."""

import triton
import triton.language as tl

from sdrt.graph.dtypes import F32
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.gpu.common import gpu_kernel
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.triton_launch import TritonLaunch

_BLOCK = 1024
_FLOATS = Format(F32, CHANNELS_LAST)


@triton.jit
def join_pixel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, a_width: tl.tensor, b_width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Copy a BLOCK of one pixel's channels. The grid is (pixels, blocks)."""
    pixel = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_a = channels < a_width
    in_b = (channels >= a_width) & (channels < a_width + b_width)
    from_a = tl.load(a + pixel * a_width + channels, in_a)
    from_b = tl.load(b + pixel * b_width + channels - a_width, in_b)
    tl.store(out + pixel * (a_width + b_width) + channels, tl.where(in_a, from_a, from_b), in_a | in_b)


def _supports(match: Match) -> bool:
    """Take wide pictures. Those of a few channels would leave most of a program idle."""
    result = match.outputs[0]
    is_picture = result.ndim == 4 and result.dtype is F32
    is_wide = is_picture and match.attrs()["axis"] == 1 and result.shape[1] >= _BLOCK // 4
    return match.needs({f"a join of F32 pictures into {_BLOCK // 4} channels or more": is_wide})


@gpu_kernel(
    "join_channels", Pattern("concat", "a", "b"), supports=_supports, formats={"a": _FLOATS, "b": _FLOATS, 0: _FLOATS}
)
def join_channels(match: Match) -> TritonLaunch:
    result = match.outputs[0]
    grid = result.size // result.shape[1], triton.cdiv(result.shape[1], _BLOCK)
    pointers = (match.pointer(name) for name in ("a", "b", 0))
    return TritonLaunch(match, join_pixel, grid, *pointers, match["a"].shape[1], match["b"].shape[1], _BLOCK)
