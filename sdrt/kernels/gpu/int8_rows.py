"""Conversions to and from INT8 with row scales."""

import triton
import triton.language as tl

from sdrt.kernels.formats import INT8_ROWS
from sdrt.kernels.gpu.common import ROUNDING_OFFSET, gpu_kernel, row_scales
from sdrt.kernels.match import Match
from sdrt.kernels.triton_launch import TritonLaunch

_BLOCK = 1024


@triton.jit
def quantise_row(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write a row's scale, its largest magnitude / 127, and then its codes.

    A program has one row.
    """
    row_start = tl.program_id(0) * width
    offsets = tl.arange(0, BLOCK)
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        magnitude = tl.abs(tl.load(x + row_start + start + offsets, offsets < width - start, 0.0))
        magnitude = tl.where(magnitude == magnitude, magnitude, float("inf"))  # so that a NaN is not lost
        largest = tl.maximum(largest, magnitude)
    scale = tl.maximum(tl.div_rn(tl.max(largest), 127.0), 1e-30)
    tl.store(scales + tl.program_id(0), scale)
    for start in range(0, width, BLOCK):
        values = tl.load(x + row_start + start + offsets, offsets < width - start, 0.0)
        rounded = (tl.div_rn(values, scale) + ROUNDING_OFFSET) - ROUNDING_OFFSET
        tl.store(codes + row_start + start + offsets, rounded.to(tl.int8), offsets < width - start)


@triton.jit
def dequantise_row(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write a row's codes times its scale. A program has one row."""
    row_start = tl.program_id(0) * width
    offsets = tl.arange(0, BLOCK)
    scale = tl.load(scales + tl.program_id(0))
    for start in range(0, width, BLOCK):
        values = tl.load(codes + row_start + start + offsets, offsets < width - start).to(tl.float32) * scale
        tl.store(out + row_start + start + offsets, values, offsets < width - start)


def _launch(match: Match, function: object, floats: str | int, codes: str | int) -> TritonLaunch:
    """Compile either conversion. `floats` and `codes` say which operand is which."""
    x = match["x"]
    width = x.shape[-1]
    grid = [x.size // width]
    scales = row_scales(match, codes)
    return TritonLaunch(match, function, grid, match.pointer(floats), match.pointer(codes), scales, width, _BLOCK)


@gpu_kernel("quantise_rows", "quantise_rows", formats={0: INT8_ROWS})
def quantise(match: Match) -> TritonLaunch:
    return _launch(match, quantise_row, floats="x", codes=0)


@gpu_kernel("dequantise_rows", "dequantise_rows", formats={"x": INT8_ROWS})
def dequantise(match: Match) -> TritonLaunch:
    return _launch(match, dequantise_row, floats=0, codes="x")
