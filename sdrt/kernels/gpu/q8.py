"""Patterns around Q8_0 weights that one launch can do. The generated `linear` takes a single product and its ending."""

import functools
import math
from collections.abc import Callable
from typing import Any

import triton

from sdrt.graph.dtypes import as_dtype
from sdrt.graph.tensor import Tensor, producer
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format
from sdrt.kernels.gpu import blocks, common, q8_vector
from sdrt.kernels.gpu import q8_programs as programs
from sdrt.kernels.gpu.common import Tile
from sdrt.kernels.gpu.rows import FEW_ROWS
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.regions import rows_in
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate, Race, size_class

_Q8_0 = as_dtype("q8_0")
_MAX_STREAMS, _LEAST_SHARE = 8, 1024
Launch = Callable[..., TritonLaunch]


def _is_q8(weight: Tensor) -> bool:
    return isinstance(weight, Weight) and weight.dtype is _Q8_0


def _product(weight: str) -> Pattern:
    return Pattern("linear", "x", weight, label=weight, where=lambda x, w: _is_q8(w) and rows_in(x) <= FEW_ROWS)


def _formats(match: Match) -> Formats:
    """Activations are small here, so they stay in F32."""
    return {name: Format(_Q8_0) for name, x in match.inputs.items() if x is not None and _is_q8(x)}


def _kernel(name: str, patterns: Any, priority: int, **options: Any) -> Any:
    return common.gpu_kernel(f"q8_{name}", patterns, priority=priority, **{"formats": _formats, **options})


def _is_vector(rows: int, depth: int) -> bool:
    return rows == 1 and q8_vector.takes(depth)


def _race(match: Match, rows: int, weight: Tensor, steps: Callable[[Tile, Launch], list[TritonLaunch]]) -> Race:
    compute, (width, depth) = match.product_type("x"), weight.shape[-2:]
    shape = common.Shape(min(rows, FEW_ROWS), width, depth, compute.block_bytes)
    tiles = q8_vector.tiles(depth) if _is_vector(rows, depth) else common.product_tiles(match.device, shape)

    def way(tile: Tile) -> list[TritonLaunch]:
        options = {**tile.options(), "COMPUTE": common.TRITON_TYPES[compute]}
        return steps(tile, functools.partial(TritonLaunch, match, **options))

    sizes = [x.shape for x in match.inputs.values() if isinstance(x, Weight)]
    return Race(match, ("q8", size_class(rows), *sizes), [Candidate(str(x), functools.partial(way, x)) for x in tiles])


def _shares(match: Match) -> int:
    """Into how many to cut the rows, so that there is work for the whole card."""
    (width, depth), rows = match["w"].shape, rows_in(match["x"])
    programs_without = triton.cdiv(width, 4 if _is_vector(rows, depth) else 64)
    return min(2 * match.device.processors // programs_without, depth // _LEAST_SHARE)


@_kernel("split", _product("w"), 11, preferred=lambda match: _shares(match) > 1)
def split(match: Match) -> Race:
    (width, depth), rows, size = match["w"].shape, rows_in(match["x"]), match.outputs[0].size
    shares = max(_shares(match), 1)
    parts = match.scratch(4 * size * shares)

    def steps(tile: Tile, launch: Launch) -> list[TritonLaunch]:
        share = triton.cdiv(depth, shares * tile.BK) * tile.BK
        grid = triton.cdiv(width, tile.BN), 1, triton.cdiv(depth, share)
        operands = match.pointer("x"), match.pointer("w"), None, parts, None
        return [
            launch(programs.project, grid, *operands, rows, width, 0, depth, share, 0, depth),
            TritonLaunch(match, programs.add_up, [triton.cdiv(size, 256)], parts, match.pointer(0), size, grid[2], 256),
        ]

    return _race(match, rows, match["w"], steps)


def _is_plural(match: Match) -> bool:
    """Triton would make a width of 1 a constant, which the other width could not replace."""
    return min(len(match["a"]), len(match["b"])) > 1


@_kernel("pair", [_product("a"), _product("b")], 12, supports=_is_plural)
def pair(match: Match) -> Race:
    rows, depth, widths = rows_in(match["x"]), match["x"].shape[-1], [len(match[name]) for name in "ab"]

    def steps(tile: Tile, launch: Launch) -> list[TritonLaunch]:
        grid = [sum(triton.cdiv(width, tile.BN) for width in widths)]
        operands = *map(match.pointer, "xab"), *_outputs(match, 2)
        return [launch(programs.project, grid, *operands, rows, *widths, depth, depth, 0, depth)]

    return _race(match, rows, match["a"], steps)


def _is_grouped(match: Match) -> bool:
    x, w = match["x"], match["w"]
    return x.ndim == w.ndim == 3 and len(x) == len(w) and match.attrs("transpose")["axes"] == (0, 2, 1)


@_kernel(
    "grouped",
    Pattern("matmul", "x", Pattern("transpose", "w", where=_is_q8)),
    13,
    supports=_is_grouped,
    formats=lambda match: {**_formats(match), "x": [Format("f32", (1, 0, 2)), Format()]},
)
def grouped(match: Match) -> Race:
    (groups, rows, depth), width = match["x"].shape, match["w"].shape[1]
    strides = match.format("x").strides(match["x"].shape)[:2]

    def steps(tile: Tile, launch: Launch) -> list[TritonLaunch]:
        grid = triton.cdiv(width, tile.BN), groups * triton.cdiv(rows, tile.BM)
        operands = match.pointer("x"), match.pointer("w"), None, match.pointer(0), None
        return [launch(programs.project, grid, *operands, rows, width, 0, depth, depth, *strides)]

    return _race(match, rows, match["w"], steps)


def _outputs(match: Match, count: int) -> list[Any]:
    return [match.pointer(number) if number < len(match.outputs) else None for number in range(count)]


_GATE, _UP = _product("gate"), _product("up")
_SWIGLU = Pattern(
    "multiply",
    Pattern("silu", Pattern("clip", _GATE, optional=True, label="gate clamp")),
    Pattern("clip", _UP, optional=True, label="up clamp"),
)


def _are_alike(match: Match) -> bool:
    return match["gate"].shape == match["up"].shape


@_kernel("gate_and_up", _SWIGLU, 15, supports=_are_alike)
@_kernel("gate_and_up_raw", [_SWIGLU, _GATE, _UP], 14, supports=_are_alike)
def gate_and_up(match: Match) -> Race:
    (width, depth), rows = match["gate"].shape, rows_in(match["x"])
    clamps = (match.attrs(label) if match.has(label) else {} for label in ("gate clamp", "up clamp"))
    bounds = [x if math.isfinite(x := each.get(end, math.inf)) else None for each in clamps for end in ("low", "high")]

    def steps(tile: Tile, launch: Launch) -> list[TritonLaunch]:
        operands = *map(match.pointer, ("x", "gate", "up")), *_outputs(match, 3)
        return [launch(programs.gate_and_up, [triton.cdiv(width, tile.BN)], *operands, rows, width, depth, *bounds)]

    return _race(match, rows, match["gate"], steps)


_BRANCH = _product("w")
_EXPAND = Pattern(
    "add",
    Pattern("multiply", "post", Pattern("reshape", Pattern("add", _BRANCH, "addend", optional=True))),
    Pattern("matmul", Pattern("transpose", "comb"), "residual"),
)


def _is_expansion(match: Match) -> bool:
    """Of (rows, streams, width)."""
    if len(shape := match.outputs[0].shape) != 3 or match.attrs("transpose")["axes"] != (0, 2, 1):
        return False
    (rows, streams, width), addend = shape, match.inputs["addend"]
    found = [x.shape for x in (match["post"], match["comb"], match["residual"], *map(match.result, ("w", "reshape")))]
    wanted = [(rows, streams, 1), (rows, streams, streams), shape, (rows, width), (rows, 1, width)]
    return found == wanted and streams <= _MAX_STREAMS and (addend is None or addend.shape == (rows, width))


@_kernel("expand", _EXPAND, 15, supports=_is_expansion)
@_kernel("expand_raw", [_EXPAND, _BRANCH], 14, supports=_is_expansion)
def expand(match: Match) -> Race:
    (rows, streams, width), depth = match.outputs[0].shape, match["w"].shape[1]

    def steps(tile: Tile, launch: Launch) -> list[TritonLaunch]:
        operands = *map(match.pointer, ("x", "w", "addend", "post", "comb", "residual")), *_outputs(match, 2)
        return [launch(programs.expand, [triton.cdiv(width, tile.BN)], *operands, rows, width, depth, streams)]

    return _race(match, rows, match["w"], steps)


def _is_from_q8(x: Tensor) -> bool:
    return _is_q8(node.present_inputs[0] if (node := producer(x)) and node.op.name == "transpose" else x)


@_kernel(
    "decode",
    Pattern("cast", Pattern("transpose", "w", optional=True, where=lambda w: w.ndim == 2), where=_is_from_q8),
    13,
    supports=lambda match: _is_q8(match["w"]) and match.outputs[0].dtype.is_float,
    formats=lambda match: {**_formats(match), 0: Format(match.outputs[0].dtype)},
)
def decode(match: Match) -> TritonLaunch:
    weight, operands = match["w"], (match.pointer("w"), match.pointer(0))
    if match.has("transpose"):
        grid = triton.cdiv(len(weight), 64), weight.shape[1] // 32
        return TritonLaunch(match, programs.decode_transposed, grid, *operands, *weight.shape, 64)
    runs = weight.size // 16
    return TritonLaunch(match, blocks.decode, [triton.cdiv(runs, 256)], *operands, runs, "q8_0", 256)
