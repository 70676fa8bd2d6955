"""Linear layers on packed F32, F16 or BF16 weights, on INT8 codes or on ggml's blocks, with a pointwise epilogue."""

import struct

from sdrt.graph.dtypes import as_dtype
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

_GGUF_TYPES = tuple(map(as_dtype, ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_K", "q5_K", "q6_K"]))
_TYPES = (*WEIGHT_TYPES, INT8, *_GGUF_TYPES)  # `enum weight_type` in linear.h
LEAST_GGUF_ROWS = 32  # that repay unpacking a weight
# Weights up to this size stay with stock ggml for any number of rows. A DDPM's are among them, so its
# picture does not depend on its batch's size.
SMALL_WEIGHT = 512 * 512


def is_int8(match: Match) -> bool:
    return all(match[name].dtype is INT8 for name in fusion.names(match, "w"))


def is_gguf(match: Match) -> bool:
    return all(match[name].dtype in _GGUF_TYPES for name in fusion.names(match, "w"))


def supports(match: Match, panel_width: int = PANEL_WIDTH) -> bool:
    is_constant = all(map(match.is_weight, fusion.names(match, "w")))
    if not match.needs({"a constant weight": is_constant}) or not interpreter.can_run(match):
        return False
    if is_int8(match):
        return match.needs({f"a depth of at most {MAX_INT8_DEPTH}": match["w0"].shape[1] <= MAX_INT8_DEPTH})
    is_aligned = is_gguf(match) or all(total.first_column % panel_width == 0 for total in match.detail.totals)
    return match.needs({f"a slice that starts at a multiple of {panel_width}": is_aligned})


def preferred(match: Match) -> bool:
    """Leave other quantised weights, small ones, and few rows without AVX2 or sdot, to stock ggml."""
    if is_gguf(match):
        has_kernel = match.detail.region.rows >= LEAST_GGUF_ROWS or library.sdrt_has_gguf_dot_product()
        is_large = match["w0"].size > SMALL_WEIGHT
        return match.needs({"more rows, or AVX2 or sdot": has_kernel, "a larger weight": is_large})
    is_known = is_int8(match) or not any(is_packed(match[name]) for name in fusion.names(match, "w"))
    return match.needs({"a type of weight that it can keep quantised": is_known})


def formats(match: Match) -> Formats:
    weights = fusion.names(match, "w")
    if is_int8(match):
        return {"x0": INT8_ROWS, **dict.fromkeys(weights, Format(INT8))}
    if is_gguf(match):
        return {name: Format(match[name].dtype) for name in weights}
    return {name: panels(match[name]) for name in weights}


def state(match: Match) -> bytes:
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
    return sizes + weights[0] + weights[-1] + interpreter.program(match)


@kernel("cpu.linear", fusion.PRODUCT, priority=10, supports=supports, preferred=preferred, formats=formats)
def linear(match: Match) -> CFunction:
    quantised_rows = match.detail.region.rows if is_gguf(match) else 0
    match.scratch(library.sdrt_linear_workspace(match.device.processors, quantised_rows, match["w0"].shape[1]))
    return CFunction(library.sdrt_linear, state(match))
