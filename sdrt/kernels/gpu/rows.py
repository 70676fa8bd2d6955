"""A kernel generated for each chain of pointwise ops around at most one norm.

That covers norm and modulation, RMS norm and RoPE, gates, joins and casts, and whatever precedes an 8-bit product: the
chain may end in ConvRot's rotation and in quantising.
"""

import functools
from typing import Any

import triton

from sdrt.graph.dtypes import BF16, F32
from sdrt.graph.weight import Weight
from sdrt.kernels import grown, regions
from sdrt.kernels.expression import Expression
from sdrt.kernels.formats import FP8_ROWS, INT8_ROWS, Format, aligned
from sdrt.kernels.gpu import common, expressions
from sdrt.kernels.gpu.common import either, unnarrowed
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.tuner import Candidate, Race

FEW_ROWS = 16  # up to this many, a product is bound by reading its weight, and gains nothing from 8-bit activations
_TILE = 4096
PLACE = (
    "rows = (tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM))[:, None]",
    "columns = (tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN))[None, :]",
)


def input_formats(match: Match, expression: Expression, compute: Any) -> dict[Any, Any]:
    """Narrow, except for small values and residual streams. BF16 has the range of those, but not their digits."""
    region, formats = expression.region, {}
    for name, tensor in expression.inputs.items():
        wide = name in expression.summed or (name in expression.normed and (match.precise or compute is not BF16))
        if name in expression.factors:
            formats[name] = either([compute, *unnarrowed(tensor)])
        elif (
            wide
            or isinstance(tensor, Weight)
            or (tensor.size < region.rows * region.width and name not in expression.normed)
        ):
            formats[name] = either(unnarrowed(tensor))
        else:
            formats[name] = either([F32, compute, *unnarrowed(tensor)])
    return formats


def output_formats(match: Match, expression: Expression, compute: Any) -> list[Format]:
    wide = unnarrowed(match.outputs[0])
    return either([*wide, compute] if expression.region.rows <= FEW_ROWS else [compute, *wide])


def _formats(match: Match) -> Formats:
    expression, compute = match.detail, match.product_type(*match.inputs)
    region, written = expression.region, output_formats(match, match.detail, compute)
    may_quantise = region.root.op.name == "rotate" and compute is not F32 and not match.precise
    if may_quantise and region.rows > FEW_ROWS and region.width % 16 == 0:
        if region.root.attrs["codes"] == "i8":
            written.insert(0, INT8_ROWS)
        elif common.capability(match.device) >= 89:
            written.insert(0, FP8_ROWS)
    return {**input_formats(match, expression, compute), 0: written}


def _tile(region: regions.Region, processors: int) -> dict[str, int]:
    width = triton.next_power_of_2(region.width if region.whole_rows else min(region.width, 1024))
    height = max(min(_TILE // width, triton.next_power_of_2(triton.cdiv(region.rows, 2 * processors))), 1)
    most = 8 if region.root.op.name == "rotate" else 16
    return {"BM": height, "BN": width, "num_warps": min(max(height * width // 1024, 2), most)}


def _launch(match: Match) -> list[Any]:
    expression: Expression = match.detail
    region, source, columns = expression.region, expressions.Source(expression), "columns"
    arguments: dict[str, Any] = {name: match.pointer(name) for name in match.inputs}
    arguments |= {"out": match.pointer(0), "M": region.rows, "N": region.width, **source.numbers}
    body = [*PLACE, *source.lines, "inside = (rows < M) & (columns < N)"]
    if group := expression.group:
        body.append(f"result = tiles.rotated(result, {group})")
        columns = f"tl.max_contiguous(tl.multiple_of(columns ^ {group - 16}, (1, 16)), (1, 16))"
    if match.format(0).has_scales:
        arguments["scales"] = match.pointer(0, aligned(match.outputs[0].size), F32)
        body.append(f"tiles.store_codes(result, out + rows * N + {columns}, scales + rows, inside, rows < M)")
    else:
        body.append(f"tl.store(out + rows * N + {columns}, result.to(out.dtype.element_ty), inside)")
    tile = _tile(region, match.device.processors)
    grid = [triton.cdiv(region.rows, tile["BM"]) * triton.cdiv(region.width, tile["BN"])]
    return [expressions.launch(match, "rows", body, grid, arguments, ROUGH=False, **tile)]


@common.gpu_kernel("rows", grown.ROWS, priority=5, formats=_formats)
def rows(match: Match) -> Race:
    return Race(match, ("rows", match.detail.region.width), [Candidate("rows", functools.partial(_launch, match))])
