"""Conversions to and from INT8 with row scales."""

import struct

from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.formats import INT8_ROWS, aligned
from sdrt.kernels.match import Match
from sdrt.kernels.registry import kernel


def _state(match: Match) -> bytes:
    """Pack a `struct int8_rows_params` for int8_rows.cpp."""
    x = match["x"]
    width = x.shape[-1]
    scales_offset = aligned(x.size)
    return struct.pack("3q", x.size // width, width, scales_offset)


@kernel("cpu.quantise_rows", "quantise_rows", priority=10, formats={0: INT8_ROWS})
def quantise(match: Match) -> CFunction:
    return CFunction(library.sdrt_quantise_rows, _state(match))


@kernel("cpu.dequantise_rows", "dequantise_rows", priority=10, formats={"x": INT8_ROWS})
def dequantise(match: Match) -> CFunction:
    return CFunction(library.sdrt_dequantise_rows, _state(match))
