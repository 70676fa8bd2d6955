"""A kernel generated for each chain of pointwise ops around at most one norm.

That covers norm and modulation, RMS norm and RoPE, gates, joins and casts, and whatever precedes an
8-bit product: the chain may end in ConvRot's rotation and in quantising. Each program has one tile,
of whole rows where the ops need them.
"""

import functools
from typing import Any

import triton

from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.graph.weight import Weight
from sdrt.kernels import fusion
from sdrt.kernels.expression import Expression
from sdrt.kernels.formats import FP8_ROWS, INT8_ROWS, Format
from sdrt.kernels.gpu import common, expressions, hopper
from sdrt.kernels.gpu.common import formats_of, lossless_types
from sdrt.kernels.gpu.configs import FEW_ROWS
from sdrt.kernels.gpu.hopper import rows as hopper_rows
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate

_TILE_VALUES = 4096
_F32_ROTATION_REGISTERS = 168  # the compiler would take 200, and an SM would hold fewer warps


def input_formats(match: Match, expression: Expression, compute: DType) -> dict[Any, Any]:
    """List the formats of an expression's inputs.

    They may be narrow, except for small values and residual streams. BF16 has the range of those,
    but not their digits.
    """
    region = expression.region
    may_narrow = compute is BF16 and not match.precise
    formats = {}
    for name, tensor in expression.inputs.items():
        is_normed = name in expression.normed
        is_residual = name in expression.summed or (is_normed and not may_narrow)
        is_small = tensor.size < region.rows * region.width and not is_normed
        if name in expression.factors:
            formats[name] = formats_of([compute] if region.rows > FEW_ROWS else [compute, *lossless_types(tensor)])
        elif name in expression.tables and may_narrow and isinstance(tensor, Weight):
            formats[name] = [Format(F16)]  # which has three more bits than what they rotate
        elif is_residual or is_small or isinstance(tensor, Weight):
            formats[name] = formats_of(lossless_types(tensor))
        else:
            formats[name] = formats_of([F32, compute, *lossless_types(tensor)])
    return formats


def output_formats(match: Match, expression: Expression, compute: DType) -> list[Format]:
    """List the formats of an expression's result, the narrow one first unless there are few rows."""
    lossless = lossless_types(match.outputs[0])
    if expression.region.rows <= FEW_ROWS:
        return formats_of([*lossless, compute])
    return formats_of([compute, *lossless])


def _formats(match: Match) -> Formats:
    expression: Expression = match.detail
    region = expression.region
    compute = match.product_type(*match.inputs)
    written = output_formats(match, expression, compute)
    may_quantise = region.root.op.name == "rotate" and compute is not F32 and not match.precise
    if may_quantise and region.rows > FEW_ROWS and region.width % 16 == 0:
        if region.root.attrs["codes"] == "i8":
            written.insert(0, INT8_ROWS)
        elif common.capability(match.device) >= 89:
            written.insert(0, FP8_ROWS)
    return {**input_formats(match, expression, compute), 0: written}


def _spread_run(match: Match) -> int:
    """Choose the RUN of `tile_ops.spread_columns`, or 0 for columns in order.

    A thread reads 4 values in a row from F32, and 16 from a narrower type.
    """
    expression: Expression = match.detail
    if expression.group != 256 or expression.region.width <= 1024 or match.has("rope") or match.device.kind != "cuda":
        return 0
    return 16 if all(match.format(name).dtype is F32 for name in match.inputs) else 64


def _launch_options(match: Match) -> dict[str, int]:
    """Choose the tile, aiming at two programs for each SM, and a warp for each 1,024 of its values."""
    region = match.detail.region
    block_n = triton.next_power_of_2(region.width if region.whole_rows else min(region.width, 1024))
    if run := _spread_run(match):
        registers = _F32_ROTATION_REGISTERS if run == 16 else 0
        return {"BLOCK_M": 1, "BLOCK_N": block_n, "num_warps": block_n // 2048, "maxnreg": registers}
    rows_per_program = triton.next_power_of_2(triton.cdiv(region.rows, 2 * match.device.processors))
    block_m = max(min(_TILE_VALUES // block_n, rows_per_program), 1)
    max_warps = 8 if region.root.op.name == "rotate" else 16
    num_warps = min(max(block_m * block_n // 1024, 2), max_warps)
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": num_warps}


def _launches(match: Match) -> list[TritonLaunch]:
    """Generate and compile the kernel."""
    expression: Expression = match.detail
    region = expression.region
    source = expressions.Source(expression)
    arguments: dict[str, Any] = {name: match.pointer(name) for name in match.inputs}
    arguments |= {"out": match.pointer(0), "M": region.rows, "N": region.width, **source.sizes}
    body = list(expressions.ROW_MAJOR_TILE)
    if run := _spread_run(match):
        body.append(f"columns = tile_ops.spread_columns(BLOCK_N, {run})")
    body += [*source.lines, "mask = (rows < M) & (columns < N)"]

    if expression.group:
        body.append(f"result = tile_ops.hadamard_rotate(result, {expression.group}, {run})")
        body.append(f"columns = tile_ops.rotated_columns(columns, {expression.group}, {run})")
    body.append("out_ptrs = out + rows * N + columns")
    if match.format(0).has_scales:
        arguments["scales"] = common.row_scales(match, 0)
        body.append("tile_ops.store_quantised(result, out_ptrs, scales + rows, mask, rows < M)")
    else:
        body.append("tl.store(out_ptrs, result.to(out.dtype.element_ty), mask)")

    options = _launch_options(match)
    grid = [triton.cdiv(region.rows, options["BLOCK_M"]) * triton.cdiv(region.width, options["BLOCK_N"])]
    return [expressions.launch(match, "rows", body, grid, arguments, APPROX=False, **options)]


@common.gpu_kernel("rows", fusion.ROWS, priority=5, formats=_formats)
def rows(match: Match) -> Autotuner:
    """Prepare the one variant.

    It goes through the tuner so that it is compiled ahead, with the other kernels.
    """
    specialised = hopper.available(match.device) and hopper_rows.candidate(match)
    candidate = specialised or Candidate("rows", functools.partial(_launches, match))
    return Autotuner(match, ("rows", match.detail.region.width), [candidate])
