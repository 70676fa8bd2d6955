"""Chains of pointwise ops around at most one norm, in one pass over memory: modulation, RoPE, gates, quantising."""

import struct

from sdrt.kernels import grown
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import steps
from sdrt.kernels.cpu.native import library
from sdrt.kernels.formats import INT8_ROWS, Format, aligned
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_RUN = 512  # columns at a time, so that all steps stay in the first cache
_SEVERAL_IN_GGML = ("relu", "leaky_relu", "clip")  # it takes further ops to keep NaN


def _preferred(match: Match) -> bool:
    """Each row costs a dispatch for each step, and stock ggml does a single op as well, where it has that op."""
    region = match.detail.region
    if region.root.op.name == "rotate":
        return region.root.attrs["codes"] == "i8"
    op = region.root.op
    several_passes = len(region.nodes) > 1 or op.reference is not None or op.name in _SEVERAL_IN_GGML
    return region.width >= 16 and (several_passes or region.whole_rows)


def _formats(match: Match) -> Formats:
    return {0: [INT8_ROWS, Format()]} if match.has("rotate") else {}


@kernel("cpu.rows", grown.ROWS, priority=5, supports=steps.can_run, preferred=_preferred, formats=_formats)
def rows(match: Match) -> CFunction:
    expression, region = match.detail, match.detail.region
    run = region.width if region.whole_rows else min(region.width, _RUN)
    stride = aligned(4 * run) // 4
    match.scratch(4 * stride * (len(expression.steps) + 1) * match.device.processors)
    scales = aligned(match.outputs[0].size) if match.format(0).has_scales else 0
    state = struct.pack("6q", region.rows, region.width, run, stride, expression.group, scales)
    return CFunction(library.sdrt_rows, state + steps.program(match))
