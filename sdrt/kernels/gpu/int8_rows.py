"""Conversions to and from INT8 with row scales. A program does one row."""

import triton
import triton.language as tl

from sdrt.kernels.formats import INT8_ROWS, aligned
from sdrt.kernels.gpu.common import gpu_kernel
from sdrt.kernels.match import Match
from sdrt.kernels.triton_launch import TritonLaunch

_BLOCK = 1024


@triton.jit
def quantise_row(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, at = tl.program_id(0) * width, tl.arange(0, BLOCK)
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        size = tl.abs(tl.load(x + row + start + at, at < width - start, 0.0))
        largest = tl.maximum(largest, tl.where(size == size, size, float("inf")))
    scale = tl.maximum(tl.div_rn(tl.max(largest), 127.0), 1e-30)
    tl.store(scales + tl.program_id(0), scale)
    for start in range(0, width, BLOCK):
        scaled = tl.div_rn(tl.load(x + row + start + at, at < width - start, 0.0), scale)
        rounded = (scaled + 12582912.0) - 12582912.0  # 1.5 * 2**23 leaves no fraction, and rounds half to even
        tl.store(codes + row + start + at, rounded.to(tl.int8), at < width - start)


@triton.jit
def dequantise_row(out: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, at, scale = tl.program_id(0) * width, tl.arange(0, BLOCK), tl.load(scales + tl.program_id(0))
    for start in range(0, width, BLOCK):
        values = tl.load(codes + row + start + at, at < width - start).to(tl.float32) * scale
        tl.store(out + row + start + at, values, at < width - start)


def _launch(match: Match, function: object, floats: str | int, codes: str | int) -> TritonLaunch:
    x = match["x"]
    pointers = match.pointer(floats), match.pointer(codes), match.pointer(codes, aligned(x.size), "f32")
    return TritonLaunch(match, function, [x.size // x.shape[-1]], *pointers, x.shape[-1], _BLOCK)


@gpu_kernel("quantise_rows", "quantise_rows", formats={0: INT8_ROWS})
def quantise(match: Match) -> TritonLaunch:
    return _launch(match, quantise_row, floats="x", codes=0)


@gpu_kernel("dequantise_rows", "dequantise_rows", formats={"x": INT8_ROWS})
def dequantise(match: Match) -> TritonLaunch:
    return _launch(match, dequantise_row, floats=0, codes="x")
