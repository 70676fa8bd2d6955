"""Linear layers on packed F32, F16 or BF16 weights or on INT8 codes, with a pointwise epilogue."""

import struct

from sdrt.graph.scaled import INT8
from sdrt.kernels import fusion
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import interpreter
from sdrt.kernels.cpu.native import library
from sdrt.kernels.cpu.panels import PANEL_WIDTH, WEIGHT_TYPES, panels
from sdrt.kernels.expression import Expression
from sdrt.kernels.formats import INT8_ROWS, Format, aligned
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel
from sdrt.kernels.shared_patterns import MAX_INT8_DEPTH, is_packed

_TYPES = (*WEIGHT_TYPES, INT8)  # `enum weight_type` in linear.cpp


def _is_int8(match: Match) -> bool:
    return all(match[name].dtype is INT8 for name in fusion.names(match, "w"))


def _supports(match: Match) -> bool:
    if not all(map(match.is_weight, fusion.names(match, "w"))) or not interpreter.can_run(match):
        return False
    if _is_int8(match):
        return match["w0"].shape[1] <= MAX_INT8_DEPTH
    return all(total.first_column % PANEL_WIDTH == 0 for total in match.detail.totals)


def _preferred(match: Match) -> bool:
    """Leave other quantised weights to stock ggml, which keeps them as they are and is fast on them."""
    return _is_int8(match) or not any(is_packed(match[name]) for name in fusion.names(match, "w"))


def _formats(match: Match) -> Formats:
    weights = fusion.names(match, "w")
    if _is_int8(match):
        return {"x0": INT8_ROWS, **dict.fromkeys(weights, Format(INT8))}
    return {name: panels(match[name]) for name in weights}


@kernel(
    "cpu.linear",
    fusion.PRODUCT,
    priority=10,
    supports=_supports,
    preferred=_preferred,
    formats=_formats,
)
def linear(match: Match) -> CFunction:
    expression: Expression = match.detail
    region = expression.region
    weights = []  # each a `struct weight_params`
    for name, total in zip(fusion.names(match, "w"), expression.totals, strict=True):
        weight_type = _TYPES.index(match.format(name).dtype)
        scales_offset = aligned(match[name].size)
        weights.append(struct.pack("3q", weight_type, total.first_column, scales_offset))

    # `struct linear_params`, which has room for two weights even where there is one.
    depth = match["w0"].shape[1]
    x_scales_offset = aligned(match["x0"].size)
    sizes = struct.pack("5q", region.rows, region.width, depth, x_scales_offset, len(weights))
    state = sizes + weights[0] + weights[-1] + interpreter.program(match)
    match.scratch(library.sdrt_linear_workspace(match.device.processors))
    return CFunction(library.sdrt_linear, state)
