"""What all variants of one linear layer share: its sizes, where its operands lie, and the lines of its epilogue."""

from dataclasses import replace
from typing import Any, NamedTuple

from sdrt.graph.dtypes import F32, DType
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.tensor import Tensor, producer
from sdrt.kernels import fusion
from sdrt.kernels.expression import Expression
from sdrt.kernels.gpu import blocks, common, expressions, q8_vector
from sdrt.kernels.gpu.configs import FEW_ROWS
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.triton_launch import TritonLaunch

_DESCRIPTOR_BYTES_PER_SM = 2 * 4 * common.TMA_DESCRIPTOR_BYTES  # two programs, with four each


class InputPart(NamedTuple):
    """The input, or one of two matrices that lie side by side in it."""

    pointer: Pointer
    k: int


class WeightOperand(NamedTuple):
    """The weight of one accumulator."""

    pointer: Pointer
    height: int
    first_row: int  # the one that the result's first column comes from
    kind: str | None = None  # its type, where it is dequantised in the tile
    scales: Pointer | None = None


class _Dequantised(NamedTuple):
    """A weight that is dequantised into scratch memory before the product."""

    weight: Tensor
    source: Pointer
    scratch: Pointer


def compute_type(match: Match) -> DType:
    return match.product_type(*fusion.names(match, "x"), *fusion.names(match, "w"))


def stays_quantised(weight: Tensor) -> bool:
    """Say whether a weight is kept on the card in its own blocks or 8-bit codes."""
    is_known_type = isinstance(weight, ScaledWeight) or weight.dtype.name in blocks.BLOCK_TYPES
    return is_known_type and weight.shape[1] % 16 == 0


def is_requantised(weight: Tensor) -> bool:
    """Say whether a weight is turned from its blocks into INT8 rows, just before the product."""
    node = producer(weight)
    return node is not None and node.op.name == "requantise"


def has_plain_epilogue(match: Match) -> bool:
    """Say whether at most a bias and a GELU follow the product."""
    ops = sorted(node.op.name for node in match.detail.region.nodes)
    has_scales = isinstance(match["w0"], ScaledWeight) or is_requantised(match["w0"])
    return ops in (["linear"], ["gelu_tanh", "linear"]) and not has_scales


def advanced(pointer: Pointer, values: int) -> Pointer:
    """Point so many values further on."""
    return replace(pointer, offset=pointer.offset + values * pointer.dtype.block_bytes)


class LinearProblem:
    """One match: an (m, k) input times one or two weights of (n, k).

    Making it claims scratch memory.
    """

    def __init__(self, match: Match) -> None:
        self.match = match
        self.expression: Expression = match.detail
        self.compute = compute_type(match)
        self.m = self.expression.region.rows
        self.n = self.expression.region.width
        self.k = match["w0"].shape[1]
        self.x_parts = self._input_parts()
        self.x_scales = None
        if match.format("x0").has_scales:
            self.x_scales = common.row_scales(match, "x0")
        self._dequantised: dict[int, _Dequantised] = {}
        self.weights: list[WeightOperand] = []
        for i, (_, first_row) in enumerate(self.expression.totals):
            self.weights.append(self._weight_operand(f"w{i}", first_row))
        self.descriptors = match.scratch(_DESCRIPTOR_BYTES_PER_SM * match.device.processors)

    def pointer(self, operand: str | int, dtype: Any = None) -> Pointer:
        """Point at an operand that is present."""
        pointer = self.match.pointer(operand, dtype=dtype)
        assert pointer
        return pointer

    def _input_parts(self) -> list[InputPart]:
        """Find the input where it lies: whole, as some rows of a tensor, or as the two halves of a join."""
        match = self.match
        region = self.expression.region
        source = region.inner(region.products[0].present_inputs[0])
        if source and source.op.name == "slice":
            skipped_values = source.attrs["start"] * match["x0"].size // len(match["x0"])
            return [InputPart(advanced(self.pointer("x0"), skipped_values), self.k)]
        return [InputPart(self.pointer(name), match[name].shape[-1]) for name in fusion.names(match, "x")]

    def _weight_operand(self, name: str, first_row: int) -> WeightOperand:
        """Choose how a weight is read: as it is, dequantised in the tile, or dequantised beforehand."""
        match = self.match
        weight = match[name]
        height = len(weight)
        if not stays_quantised(weight) and not self.x_scales:
            return WeightOperand(self.pointer(name), height, first_row)

        scales = None
        if match.format(name).has_scales:
            scales = common.row_scales(match, name, first_row)
        if self.x_scales:  # the product itself is in 8 bits
            return WeightOperand(self.pointer(name), height, first_row, scales=scales)
        if self.m <= FEW_ROWS:
            return WeightOperand(self.pointer(name, "u8"), height, first_row, weight.dtype.name, scales)
        if id(weight) not in self._dequantised:
            scratch = match.scratch(self.compute.nbytes(weight.shape), self.compute)
            self._dequantised[id(weight)] = _Dequantised(weight, self.pointer(name, "u8"), scratch)
        return WeightOperand(self._dequantised[id(weight)].scratch, height, first_row, scales=scales)

    def is_q8_gemv(self) -> bool:
        """Say whether `q8_vector` can multiply a single row by these weights."""
        all_q8 = all(weight.kind == "q8_0" for weight in self.weights)
        return all_q8 and all(q8_vector.supports(part.k) for part in self.x_parts)

    def dequantise_launches(self) -> list[TritonLaunch]:
        """Compile the launches that must come before the product."""
        return [
            blocks.dequantise_launch(self.match, weight, source, scratch)
            for weight, source, scratch in self._dequantised.values()
        ]

    def epilogue(self) -> tuple[list[str], dict[str, Any]]:
        """Write the lines that turn the accumulators into the result and store it.

        Returns their arguments too.
        """
        scales = {"x_scales": self.x_scales} if self.x_scales else {}
        scaling = []
        for i, weight in enumerate(self.weights):
            scaling.append(f"acc{i} = acc{i}.to(tl.float32)")
            if weight.scales:
                scales[f"scales{i}"] = weight.scales
                scaling.append(f"acc{i} *= tl.load(scales{i} + columns, columns < N, 0.0)")
            if self.x_scales:
                scaling.append(f"acc{i} *= tl.load(x_scales + rows, rows < M, 0.0)")
        source = expressions.Source(self.expression)
        store = "tl.store(out + rows * N + columns, result.to(out.dtype.element_ty), (rows < M) & (columns < N))"
        return [*scaling, *source.lines, store], {**self.operands(source), "out": self.pointer(0), **scales}

    def operands(self, source: expressions.Source) -> dict[str, Any]:
        """Return the arguments that an expression's lines need."""
        pointers = {name: self.pointer(name) for name in self.expression.inputs}
        return {**pointers, "M": self.m, "N": self.n, **source.sizes}

    def constants(self) -> dict[str, Any]:
        """Return the constants that the epilogue takes.

        In 16 bits, tanh and sigmoid may be approximate.
        """
        return {"COMPUTE": common.TRITON_TYPES[self.compute], "APPROX": self.compute is not F32}
