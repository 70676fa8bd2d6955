"""Pointwise ops around at most one norm, in one pass over memory: modulation, RoPE, gates, quantising."""

import struct

from sdrt.kernels import fusion
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import interpreter
from sdrt.kernels.cpu.narrow import in_bf16, narrow_first
from sdrt.kernels.cpu.native import library
from sdrt.kernels.expression import Expression
from sdrt.kernels.formats import INT8_ROWS, Format, aligned
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_CHUNK_WIDTH = 512  # columns at a time, so that the values of all instructions stay in L1
_SEVERAL_OPS_IN_GGML = ("relu", "leaky_relu", "clip")  # it takes further ops to keep NaN


def _preferred(match: Match) -> bool:
    """Say whether fusing pays.

    Each row costs a dispatch for each instruction, and stock ggml does a single op as well, where
    it has that op.
    """
    region = match.detail.region
    op = region.root.op
    if op.name == "rotate":
        return region.root.attrs["codes"] == "i8"
    is_several_ops = op.reference is not None or op.name in _SEVERAL_OPS_IN_GGML
    return region.width >= 16 and (len(region.nodes) > 1 or is_several_ops or region.whole_rows)


def _formats(match: Match) -> Formats:
    return {0: [INT8_ROWS, Format()]} if match.has("rotate") else {0: narrow_first(match)}


@kernel(
    "cpu.rows",
    fusion.ROWS,
    priority=5,
    supports=interpreter.can_run,
    preferred=_preferred,
    formats=_formats,
)
def rows(match: Match) -> CFunction:
    expression: Expression = match.detail
    region = expression.region
    chunk_width = region.width if region.whole_rows else min(region.width, _CHUNK_WIDTH)
    chunk_bytes = aligned(4 * chunk_width)
    chunks_per_thread = len(expression.instructions) + 1  # one more for the rotation
    match.scratch(chunk_bytes * chunks_per_thread * match.device.processors)

    scales_offset = aligned(match.outputs[0].size) if match.format(0).has_scales else 0
    params = struct.pack(
        "7q",  # `struct rows_params` in rows.cpp
        region.rows,
        region.width,
        chunk_width,
        chunk_bytes // 4,
        expression.group,
        scales_offset,
        *in_bf16(match, 0),
    )
    return CFunction(library.sdrt_rows, params + interpreter.program(match))
