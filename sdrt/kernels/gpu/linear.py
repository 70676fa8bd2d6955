"""Linear layers, in a kernel generated with whatever follows them.

The ending may be a bias, an activation, a gate from a second layer, a low-rank term, a gated residual, or RMS norm and
RoPE on each head. Products are in F32, 16 bits, INT8 or FP8. Other quantised weights are decoded: in the tile for few
rows, and for many, once into scratch memory.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import triton

from sdrt.graph.dtypes import F32, I8, DType
from sdrt.graph.scaled import INT8, ScaledWeight
from sdrt.graph.tensor import Tensor
from sdrt.kernels import grown
from sdrt.kernels.call import Call
from sdrt.kernels.formats import FP8_ROWS, INT8_ROWS, Format, aligned
from sdrt.kernels.gpu import blaslt, blocks, common, expressions, product_loops, q8_vector, rows
from sdrt.kernels.gpu.common import Tile, either, unnarrowed
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.registry import Formats
from sdrt.kernels.shared_patterns import MAX_INT8_DEPTH, is_packed
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate, Race, size_class

_DESCRIPTOR_BYTES = 4 * 128 * 2  # four for each of two programs on a multiprocessor
_RUNS_TO_DECODE = 256
_DEEP = 8192  # from this depth on, a pass of its own for the ending costs little


def _compute(match: Match) -> DType:
    return match.product_type(*grown.names(match, "x"), *grown.names(match, "w"))


def _stays_packed(weight: Tensor) -> bool:
    return (isinstance(weight, ScaledWeight) or weight.dtype.name in blocks.BLOCK_TYPES) and weight.shape[1] % 16 == 0


def _preferred(match: Match) -> bool:
    """Any other quantised weight would be decoded, and kept so."""
    return all(_stays_packed(match[name]) or not is_packed(match[name]) for name in grown.names(match, "w"))


def _has_plain_ending(match: Match) -> bool:
    """At most a bias and a GELU."""
    ops = sorted(node.op.name for node in match.detail.region.nodes)
    return ops in (["linear"], ["gelu_tanh", "linear"]) and not isinstance(match["w0"], ScaledWeight)


def _formats(match: Match) -> Formats:
    expression, compute, weights = match.detail, _compute(match), [match[name] for name in grown.names(match, "w")]
    formats = rows.input_formats(match, expression, compute)
    if _has_plain_ending(match) and expression.region.rows > rows.FEW_ROWS:
        formats |= {name: Format(compute) for name in expression.inputs if match.is_weight(name)}
    for name, weight in zip(grown.names(match, "w"), weights, strict=True):
        formats[name] = Format(weight.dtype if _stays_packed(weight) else common.weight_type(weight, compute))
    for name in grown.names(match, "x"):
        formats[name] = either([compute, *unnarrowed(match[name])])
    in_place = expression.region.inner(expression.region.products[0].present_inputs[0])
    if all(isinstance(x, ScaledWeight) and _stays_packed(x) for x in weights) and not in_place:
        if all(x.dtype is INT8 for x in weights) and weights[0].shape[1] <= MAX_INT8_DEPTH:
            formats["x0"].append(INT8_ROWS)
        elif all(x.dtype is not INT8 for x in weights):
            formats["x0"].append(FP8_ROWS)
    return {**formats, 0: rows.output_formats(match, expression, compute)}


@dataclass(frozen=True)
class _Weight:
    at: Pointer
    height: int
    first: int  # the row that the result's first column comes from
    kind: str | None  # where it is decoded in the tile
    scales: Pointer | None


def _moved(pointer: Pointer, values: int) -> Pointer:
    return replace(pointer, offset=pointer.offset + values * pointer.dtype.block_bytes)


def _pointer(match: Match, name: str | int, *options: Any) -> Pointer:
    pointer = match.pointer(name, *options)
    assert pointer
    return pointer


class _Product:
    """What every way of running one match shares."""

    def __init__(self, match: Match) -> None:
        self.match, self.expression, self.compute = match, match.detail, _compute(match)
        region = self.expression.region
        self.rows, self.width, self.depth = region.rows, region.width, match["w0"].shape[1]
        self.xs = [(_pointer(match, name), match[name].shape[-1]) for name in grown.names(match, "x")]
        source = region.inner(region.products[0].present_inputs[0])
        if source and source.op.name == "slice":
            self.xs = [
                (_moved(self.xs[0][0], source.attrs["start"] * match["x0"].size // len(match["x0"])), self.depth)
            ]
        self.x_scales = match.pointer("x0", aligned(match["x0"].size), F32) if match.format("x0").has_scales else None
        self._decoded: dict[int, tuple[Pointer, Pointer, Tensor]] = {}
        self.weights = [self._weight(f"w{i}", first) for i, (_, first) in enumerate(self.expression.totals)]
        self.scratch = match.scratch(_DESCRIPTOR_BYTES * match.device.processors)

    def _weight(self, name: str, first: int) -> _Weight:
        match, weight = self.match, self.match[name]
        if not _stays_packed(weight):
            return _Weight(_pointer(match, name), len(weight), first, None, None)
        scales = (
            match.pointer(name, aligned(weight.size) + 4 * first, F32) if isinstance(weight, ScaledWeight) else None
        )
        if self.x_scales:
            return _Weight(_pointer(match, name), len(weight), first, None, scales)
        if self.rows <= rows.FEW_ROWS:
            return _Weight(_pointer(match, name, 0, "u8"), len(weight), first, weight.dtype.name, scales)
        if id(weight) not in self._decoded:
            room = match.scratch(self.compute.nbytes(weight.shape), self.compute)
            self._decoded[id(weight)] = _pointer(match, name, 0, "u8"), room, weight
        return _Weight(self._decoded[id(weight)][1], len(weight), first, None, scales)

    def decoding(self) -> Iterator[TritonLaunch]:
        for source, room, weight in self._decoded.values():
            grid, arguments = [triton.cdiv(weight.size // 16, _RUNS_TO_DECODE)], (weight.size // 16, weight.dtype.name)
            yield TritonLaunch(self.match, blocks.decode, grid, source, room, *arguments, _RUNS_TO_DECODE)

    def ending(self) -> tuple[list[str], dict[str, Any]]:
        """The lines that turn the totals into the result, and their arguments."""
        match, expression, source, lines = self.match, self.expression, expressions.Source(self.expression), []
        arguments: dict[str, Any] = {name: match.pointer(name) for name in expression.inputs}
        arguments |= {"out": match.pointer(0), "M": self.rows, "N": self.width, **source.numbers}
        arguments |= {"x_scales": self.x_scales} if self.x_scales else {}
        for i, weight in enumerate(self.weights):
            lines.append(f"total{i} = total{i}.to(tl.float32)")
            if weight.scales:
                arguments[f"scales{i}"] = weight.scales
                lines.append(f"total{i} *= tl.load(scales{i} + columns, columns < N, 0.0)")
            if self.x_scales:
                lines.append(f"total{i} *= tl.load(x_scales + rows, rows < M, 0.0)")
        store = "tl.store(out + rows * N + columns, result.to(out.dtype.element_ty), (rows < M) & (columns < N))"
        return [*lines, *source.lines, store], arguments

    def is_q8_vector(self) -> bool:
        return all(weight.kind == "q8_0" for weight in self.weights) and q8_vector.takes(*(x[1] for x in self.xs))

    def constants(self) -> dict[str, Any]:
        return {"COMPUTE": common.TRITON_TYPES[self.compute], "ROUGH": self.compute is not F32}

    def by_triton(self, tile: Tile) -> list[Any]:
        parts, sums = len(self.xs), "tl.int32" if self.xs[0][0].dtype is I8 else "tl.float32"
        if tile.BM == 1 and self.is_q8_vector():
            return [self.launch(tile, product_loops.q8_row(parts, len(self.weights)))]
        loop = product_loops.apart(parts, [weight.kind for weight in self.weights], sums)
        starts = [_moved(weight.at, weight.first * self.depth) for weight in self.weights]
        if not tile.resident or len(starts) == 1 or starts[0].dtype is not starts[1].dtype:
            return [*self.decoding(), self.launch(tile, loop)]
        near = self.launch(tile, product_loops.stacked(parts, sums))
        far = functools.cache(lambda: self.launch(tile, loop))

        def run(call: Call) -> None:
            gap = abs(call.address(starts[0]) - call.address(starts[1]))
            (near if 0 < gap < product_loops.MAX_STRIDE else far())(call)

        return [*self.decoding(), run]

    def ends_in_halves(self, tile: Tile) -> bool:
        """Those take fewer registers, and less shared memory on their way out."""
        crowded = tile.resident == 2 and tile.BN == 128 and len(self.expression.inputs) > 1
        return tile.BN == 256 or (crowded and len(self.weights) == 1 and not self.expression.region.head_size)

    def launch(self, tile: Tile, loop: product_loops.Loop) -> TritonLaunch:
        """With the copy engine, each program stays on its multiprocessor and takes tile after tile."""
        ending, arguments = self.ending()
        head, body = loop.head, ["m, n = common.corner_of(tile, M, N, BM, BN)", *loop.body]
        arguments["K"] = self.depth
        for i, weight in enumerate(self.weights):
            arguments |= {f"w{i}": weight.at, f"height{i}": weight.height, f"first{i}": weight.first}
        for j, (x, depth) in enumerate(self.xs):
            arguments |= {f"x{j}": x, f"K{j}": depth}
        body += product_loops.ended(ending, self.ends_in_halves(tile))
        programs = tile.programs(self.rows, self.width)
        if tile.resident:
            arguments["step"] = programs = min(programs, tile.resident * self.match.device.processors)
            tiles = "tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), step"
            turns = f"for tile in tl.range({tiles}, flatten={tile.resident == 1}):"
            lines = [*head, turns, *(f"    {line}" for line in body)]
        else:
            lines = [*head, "tile = tl.program_id(0)", *body]
        even = all(depth % tile.BK == 0 for depth in (self.depth, *(depth for _, depth in self.xs)))
        options = {
            **self.constants(),
            **tile.options(),
            "TMA": bool(tile.resident),
            "EVEN": even,
            "scratch": self.scratch,
        }
        return expressions.launch(self.match, "linear", lines, [programs], arguments, **options)

    def by_library(self, rooms: list[Pointer], workspace: Pointer) -> list[Any]:
        """The products go to scratch memory in 16 bits, and a second kernel does the ending."""
        steps: list[Any] = list(self.decoding())
        ending_of_its_own = self.direct_ending() or ()
        for weight, room in zip(self.weights, rooms or [_pointer(self.match, 0)], strict=True):
            start = 0
            for x, depth in self.xs:
                sizes = blaslt.Sizes(self.rows, self.width, depth, self.depth, adds=start > 0)
                part = _moved(weight.at, weight.first * self.depth + start)
                steps.append(blaslt.Product(x, part, room, sizes, workspace, *ending_of_its_own))
                start += depth
        if not rooms:
            return steps
        ending, arguments = self.ending()
        arguments |= {f"product{i}": room for i, room in enumerate(rooms)}
        loads = [
            f"total{i} = tl.load(product{i} + rows * N + columns, (rows < M) & (columns < N), 0.0)"
            for i in range(len(rooms))
        ]
        options = {**self.constants(), "BM": 16 if self.expression.region.head_size else 32, "BN": 128}
        grid = [triton.cdiv(self.rows, options["BM"]) * triton.cdiv(self.width, 128)]
        return [
            *steps,
            expressions.launch(self.match, "ending", [*rows.PLACE, *loads, *ending], grid, arguments, **options),
        ]

    def direct_ending(self) -> tuple[Pointer | None, bool] | None:
        """The bias and whether a GELU follows, if the vendor's library can write the result itself."""
        inputs = [_pointer(self.match, name) for name in self.expression.inputs]
        if _has_plain_ending(self.match) and all(x.dtype is self.compute for x in (*inputs, _pointer(self.match, 0))):
            return next(iter(inputs), None), self.match.has("gelu_tanh")
        return None

    def candidates(self) -> list[Candidate]:
        match, operands = self.match, [*(x for x, _ in self.xs), *(weight.at for weight in self.weights)]
        alike = len({x.dtype.block_bytes for x in operands}) == 1 and not any(weight.kind for weight in self.weights)
        regular = alike and self.compute is not F32 and all(depth % 16 == 0 for _, depth in self.xs)
        value_bytes = operands[0].dtype.block_bytes if alike else self.compute.block_bytes
        shape = common.Shape(self.rows, self.width, self.depth, value_bytes, len(self.weights))
        tiles = common.product_tiles(match.device, shape, regular, head_size := self.expression.region.head_size)
        if self.rows == 1 and not head_size:
            decoding = any(weight.kind for weight in self.weights)
            tiles = q8_vector.tiles(self.depth) if self.is_q8_vector() else common.one_row_tiles(self.depth, decoding)
        ours = [Candidate(str(tile), functools.partial(self.by_triton, tile)) for tile in tiles]
        if (
            not regular
            or self.x_scales
            or self.rows <= rows.FEW_ROWS
            or self.width % 8
            or not blaslt.available(match.device)
        ):
            return ours
        direct = self.direct_ending() is not None
        rooms = [match.scratch(2 * self.rows * self.width, self.compute) for _ in self.weights if not direct]
        theirs = Candidate(
            blaslt.VENDORS[match.device.kind].title,
            functools.partial(self.by_library, rooms, match.scratch(blaslt.WORKSPACE)),
        )
        # A race is too short to meet the card's power limit, under which cuBLAS keeps more of its speed.
        return [theirs, *ours] if (direct or self.depth >= _DEEP) and match.device.kind == "cuda" else [*ours, theirs]


@common.gpu_kernel("linear", grown.PRODUCT_WITH_EXTRAS, preferred=_preferred, formats=_formats)
def linear(match: Match) -> Race:
    product = _Product(match)
    return Race(match, ("linear", size_class(product.rows), product.width, product.depth), product.candidates())
