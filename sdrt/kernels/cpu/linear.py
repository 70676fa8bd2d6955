"""Linear layers on packed F32, F16 or BF16 weights or on INT8 codes, with their pointwise endings."""

import struct

from sdrt.graph.scaled import INT8
from sdrt.kernels import grown
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import steps
from sdrt.kernels.cpu.native import library
from sdrt.kernels.cpu.panels import PANEL_WIDTH, WEIGHT_TYPES, panels
from sdrt.kernels.formats import INT8_ROWS, Format, aligned
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel
from sdrt.kernels.shared_patterns import MAX_INT8_DEPTH, is_packed


def _is_integer(match: Match) -> bool:
    return all(match[name].dtype is INT8 for name in grown.names(match, "w"))


def _supports(match: Match) -> bool:
    if not all(map(match.is_weight, grown.names(match, "w"))) or not steps.can_run(match):
        return False
    if _is_integer(match):
        return match["w0"].shape[1] <= MAX_INT8_DEPTH
    return all(first % PANEL_WIDTH == 0 for _, first in match.detail.totals)


def _preferred(match: Match) -> bool:
    """Stock ggml keeps other quantised weights as they are, and is fast on them."""
    return _is_integer(match) or not any(is_packed(match[name]) for name in grown.names(match, "w"))


def _formats(match: Match) -> Formats:
    if _is_integer(match):
        return {"x0": INT8_ROWS, **dict.fromkeys(grown.names(match, "w"), Format(INT8))}
    return {name: panels(match[name]) for name in grown.names(match, "w")}


@kernel("cpu.linear", grown.PRODUCT, priority=10, supports=_supports, preferred=_preferred, formats=_formats)
def linear(match: Match) -> CFunction:
    region, weights = match.detail.region, []
    for name, (_, first) in zip(grown.names(match, "w"), match.detail.totals, strict=True):
        weights += [(*WEIGHT_TYPES, INT8).index(match.format(name).dtype), first, aligned(match[name].size)]
    match.scratch(library.sdrt_linear_workspace(match.device.processors))
    sizes = region.rows, region.width, match["w0"].shape[1], aligned(match["x0"].size), len(weights) // 3
    return CFunction(library.sdrt_linear, struct.pack("11q", *sizes, *(weights * 2)[:6]) + steps.program(match))
