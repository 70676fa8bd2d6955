"""A kernel generated for each chain of pointwise ops around at most one norm.

That covers norm and modulation, RMS norm and RoPE, gates, joins and casts, and whatever precedes an 8-bit product: the
chain may end in ConvRot's rotation and in quantising.
"""

import functools
from collections.abc import Collection
from typing import Any

import triton

from sdrt.graph.dtypes import BF16, F32
from sdrt.graph.graph import Graph
from sdrt.graph.node import Node
from sdrt.graph.weight import Weight
from sdrt.kernels import regions
from sdrt.kernels.formats import FP8_ROWS, INT8_ROWS, Format, aligned
from sdrt.kernels.gpu import common, expressions
from sdrt.kernels.gpu.common import either, unnarrowed
from sdrt.kernels.gpu.expressions import Expression
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Found, Grown
from sdrt.kernels.registry import Formats
from sdrt.kernels.tuner import Candidate, Race, size_class

FEW_ROWS = 16  # up to this many, a product is bound by reading its weight, and gains nothing from 8-bit activations
_TILE = 4096
PLACE = (
    "rows = (tl.program_id(0) // tl.cdiv(N, BN) * BM + tl.arange(0, BM))[:, None]",
    "columns = (tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN))[None, :]",
)


def _grow(root: Node, graph: Graph, free: Collection[Node]) -> Found | None:
    if not (region := regions.row_region(root, graph, free)):
        return None
    expression = Expression(region)
    return Found(region.nodes, expression.inputs, expression)


def narrow_type(match: Match) -> Any:
    return match.product_type(*match.inputs)


def input_formats(match: Match, expression: Expression, compute: Any) -> dict[Any, Any]:
    """Narrow, except for small values and residual streams. BF16 has the range of those, but not their digits."""
    region, formats = expression.region, {}
    for name, tensor in expression.inputs.items():
        wide = name in expression.summed or (name in expression.normed and compute is not BF16)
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
    expression, compute = match._detail, narrow_type(match)
    region, written = expression.region, output_formats(match, match._detail, compute)
    if region.root.op.name == "rotate" and compute is not F32 and region.rows > FEW_ROWS and region.width % 16 == 0:
        if region.root.attrs["codes"] == "i8":
            written.insert(0, INT8_ROWS)
        elif common.capability(match) >= 89:
            written.insert(0, FP8_ROWS)
    return {**input_formats(match, expression, compute), 0: written}


def tile_for(rows: int, width: int, whole_rows: bool, processors: int, least: int = 1) -> dict[str, int]:
    """`least` is a number of values."""
    columns = triton.next_power_of_2(width) if whole_rows else min(triton.next_power_of_2(width), 1024)
    height = max(
        min(_TILE // columns, triton.next_power_of_2(triton.cdiv(rows, 2 * processors))), triton.cdiv(least, columns)
    )
    return {"BM": height, "BN": columns, "num_warps": min(max(height * columns // 1024, 2), 16)}


def _launch(match: Match, by_sums: bool = False, per_thread: int = 32, resident: int = 0) -> list[Any]:
    expression: Expression = match._detail
    region, value, form = expression.region, expression.result, match.format(0)
    group = region.root.attrs["group"] if region.root.op.name == "rotate" else 0
    arguments = {name: match.pointer(name) for name in match.inputs}
    arguments |= {"out": match.pointer(0), "M": region.rows, "N": region.width, **expression.numbers}
    body = [*PLACE, *expression.lines, "inside = (rows < M) & (columns < N)"]
    if group:
        rotation = f"rotated_by_sums({{}}, {group})" if by_sums else f"rotated({{}}, {group}, COMPUTE)"
        body.append(f"{value} = tiles.{rotation.format(f'tl.where(inside, {value}, 0.0)')}")
    flipped = max(group - 16, 0) if by_sums else 192 * (group == 256)
    columns = f"tl.max_contiguous(tl.multiple_of(columns ^ {flipped}, (1, 16)), (1, 16))" if flipped else "columns"
    body.append(f"at = out + rows * N + {columns}")
    if form.has_scales:
        arguments["scales"] = match.pointer(0, aligned(match.outputs[0].size), F32)
        body.append(f"tiles.store_codes({value}, at, scales + rows, inside, rows < M)")
    else:
        body.append(f"tl.store(at, {value}.to(out.dtype.element_ty), inside)")
    tile = tile_for(region.rows, region.width, region.whole_rows, match.device.processors, 1024 if group else 1)
    tile["num_warps"] = min(max(tile["num_warps"] * 32 // per_thread, 1), 32)
    programs = triton.cdiv(region.rows, tile["BM"]) * triton.cdiv(region.width, tile["BN"])
    if resident:
        arguments |= {
            "count": programs,
            "step": (programs := min(programs, max(resident // tile["num_warps"], 1) * match.device.processors)),
        }
        body = [
            "for tile in tl.range(tl.program_id(0), count, step, num_stages=2):",
            *(f"    {x}".replace("tl.program_id(0)", "tile") for x in body),
        ]
    compute = common.TRITON_TYPES[F32 if narrow_type(match) is F32 else BF16]  # F16 lacks the range
    return [expressions.launch(match, "rows", body, [programs], arguments, COMPUTE=compute, ROUGH=False, **tile)]


_ENDS = regions.POINTWISE | regions.NORMS | {"glu", "rope", "rotate", "concat", "slice"}


@common.gpu_kernel("rows", Grown("pointwise ops and a norm", _ENDS, _grow), priority=5, formats=_formats)
def rows(match: Match) -> Race:
    region = match._detail.region
    ways = [(False, 32, 0)]
    if region.root.op.name == "rotate" and region.root.attrs["group"] and region.rows > FEW_ROWS:
        ways += [
            (False, 16, 0),
            (False, 32, 16),
            (False, 64, 8),
            (True, 32, 0),
            (True, 16, 0),
            (True, 64, 0),
            (True, 32, 16),
            (True, 16, 32),
        ]
    candidates = [Candidate(str(way), functools.partial(_launch, match, *way)) for way in ways]
    return Race(match, ("rows", size_class(region.rows), region.width), candidates, tolerance=5e-2)
