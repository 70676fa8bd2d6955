"""A fused region as a straight-line program on a tile of rows and columns.

The CPU interprets the program's instructions, and a GPU gets them written out as Triton source.
"""

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of
from sdrt.kernels.regions import NORMS, Region


class Term(NamedTuple):
    """One term of a load's index: (row // below % size) * stride."""

    below: int
    size: int  # 0 means that no remainder is taken
    stride: int


class Window(NamedTuple):
    """The side of an edge on which a load reads its input. On the other side it gives zeros."""

    along: str  # "rows" or "columns"
    below: bool  # whether it reads below the edge, or from the edge on
    edge: int


class Load(NamedTuple):
    """Reads the input `name`, at the sum of its terms, its offset and a column."""

    name: str
    terms: tuple[Term, ...] = ()
    offset: int = 0
    # "tile" for the tile's own columns, "none" for one value that is broadcast, "head" for the
    # column within a head, or "pairs" for a table of RoPE
    columns: str = "tile"
    window: Window | None = None


class Instruction(NamedTuple):  # of an Expression
    """One instruction of the program.

    `op` is a pointwise op, or load, norm, head_norm, rope, low_rank or total, which reads the
    accumulators of a matrix product.
    """

    op: str
    operands: tuple[int, ...]  # the numbers of earlier instructions
    attrs: Mapping[str, Any]


class Total(NamedTuple):
    """The accumulators of a linear layer, from one of its columns on."""

    node: Node
    first_column: int


class _Position(NamedTuple):
    """Where the tile lies in a value."""

    row_axes: Shape  # the sizes of the axes that its rows run over
    first_column: int = 0


def _index_terms(shape: Shape, row_axes: Shape, stride: int) -> tuple[Term, ...]:
    """Return the terms that find a row in a value whose leading `shape` broadcasts to `row_axes`."""
    rows = math.prod(shape)
    if rows == 1:
        return ()
    if rows == math.prod(row_axes):
        return (Term(1, 0, stride),)

    # Merge neighbouring axes that the value has, and likewise those along which it is broadcast.
    padded = (1,) * (len(row_axes) - len(shape)) + shape
    axes = [(own > 1, size) for own, size in zip(padded, row_axes, strict=True) if size > 1]
    merged = [
        (is_present, math.prod(size for _, size in run))
        for is_present, run in itertools.groupby(axes, lambda axis: axis[0])
    ]

    terms = []
    divisor = 1
    for number, (is_present, size) in reversed(list(enumerate(merged))):
        if is_present:
            terms.append(Term(divisor, size if number else 0, stride))
            stride *= size
        divisor *= size
    return tuple(terms)


class Expression:
    """Compiles a region into instructions. Methods that emit one return its number."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.instructions: list[Instruction] = []  # in the order of running
        self.inputs: dict[str, Tensor] = {}
        self.totals: list[Total] = []
        # Inputs that are added to: a residual stream must not be narrowed.
        self.summed: set[str] = set()
        # Inputs that are normed or only moved, and so may be residual streams too.
        self.normed: set[str] = set()
        # Inputs of low-rank terms.
        self.factors: set[str] = set()
        # The cosines and sines of RoPE.
        self.tables: set[str] = set()
        # The group size of the rotation that follows the program, or 0.
        self.group: int = 0
        self._input_names: dict[Hashable, str] = {}
        self._emitted: dict[Hashable, int] = {}

        output = outputs_of(region.root)[0]
        row_axes = output.shape[:-2] if region.head_size else output.shape[:-1]
        if region.root.op.name == "rotate":
            self.group = region.root.attrs["group"]
            output = region.root.present_inputs[0]
        self.result = self._value(output, _Position(row_axes))

    def wiring(self) -> Any:
        """Return what tells this expression from another of the same ops and shapes."""
        return self.instructions, [total.first_column for total in self.totals]

    def _input(self, tensor: Tensor) -> str:
        """Make a tensor one of the inputs, and return its name."""
        name = self._input_names.setdefault(key_of(tensor), f"in{len(self._input_names)}")
        self.inputs[name] = tensor
        return name

    def _emit(self, op: str, *operands: int, **attrs: Any) -> int:
        emitted = len(self.instructions)
        self.instructions.append(Instruction(op, operands, attrs))
        return emitted

    def _value(self, tensor: Tensor, position: _Position) -> int:
        """Compute or load a tensor, once for each position."""
        key = (key_of(tensor), position)
        if key not in self._emitted:
            if node := self.region.inner(tensor):
                self._emitted[key] = self._compute(node, position)
            else:
                self._emitted[key] = self._load(tensor, position)
        return self._emitted[key]

    def _compute(self, node: Node, position: _Position) -> int:
        op = node.op.name
        x = node.present_inputs[0]
        if op == "reshape":
            return self._value(x, _Position(x.shape[:-1], position.first_column))
        if op == "slice":
            return self._slice(node, position)
        if op == "concat":
            return self._concat(node)
        if op == "glu":
            return self._glu(node, position)
        if op == "linear":
            return self._linear(node, position)
        if op in NORMS:
            return self._norm(node, position)
        if op == "rope":
            return self._rope(node, position)
        if op == "add":
            term = self.region.inner(node.present_inputs[1])
            if term and term.op.name == "linear" and term not in self.region.products:
                return self._add_low_rank(self._value(x, position), term, position)
        return self._pointwise(node, position)

    def _pointwise(self, node: Node, position: _Position) -> int:
        op = node.op.name
        if op in ("add", "subtract"):
            for tensor in node.present_inputs:
                if not self.region.inner(tensor):
                    self.summed.add(self._input(tensor))
        operands = [self._value(tensor, position) for tensor in node.present_inputs]
        if op == "cast":
            _, dtype = node.results[0]
            return self._emit(op, *operands, dtype=dtype)
        return self._emit(op, *operands, **node.attrs)

    def _load(self, tensor: Tensor, position: _Position, columns: str = "tile") -> int:
        """Load a tensor that may be broadcast along any axis."""
        width = tensor.shape[-1] if tensor.shape else 1
        terms = _index_terms(tensor.shape[:-1], position.row_axes, width)
        name = self._input(tensor)
        if width > 1:
            return self._emit("load", load=Load(name, terms, position.first_column, columns))
        return self._emit("load", load=Load(name, terms, 0, "none"))

    def _load_shifted(self, x: Tensor, offset: int, window: Window | None = None) -> int:
        """Load a matrix row by row, `offset` elements further on."""
        name = self._input(x)
        self.normed.add(name)
        return self._emit("load", load=Load(name, (Term(1, 0, x.shape[-1]),), offset, "tile", window))

    def _slice(self, node: Node, position: _Position) -> int:
        x = node.present_inputs[0]
        start = node.attrs["start"]
        if _is_along_columns(node):
            return self._value(x, _Position(position.row_axes, position.first_column + start))
        return self._load_shifted(x, start * x.size // len(x) + position.first_column)

    def _concat(self, node: Node) -> int:
        """Add the two parts, each of which reads as zeros where the other lies."""
        first, second = node.present_inputs
        if _is_along_columns(node):
            along = "columns"
            edge = first.shape[-1]
            offset = -edge
        else:
            along = "rows"
            edge = first.size // first.shape[-1]
            offset = -first.size
        after_edge = self._load_shifted(second, offset, Window(along, below=False, edge=edge))
        before_edge = self._load_shifted(first, 0, Window(along, below=True, edge=edge))
        return self._emit("add", before_edge, after_edge)

    def _glu(self, node: Node, position: _Position) -> int:
        x = node.present_inputs[0]
        left = self._value(x, position)
        right = self._value(x, _Position(position.row_axes, position.first_column + x.shape[-1] // 2))
        gate, value = (left, right) if node.attrs["gate_first"] else (right, left)
        return self._emit("multiply", value, self._emit(node.attrs["activation"], gate))

    def _norm(self, node: Node, position: _Position) -> int:
        x = node.present_inputs[0]
        op = "head_norm" if self.region.head_size else "norm"
        centre = node.op.name == "layer_norm"
        value = self._emit(op, self._value(x, position), eps=node.attrs["eps"], centre=centre)
        if not self.region.inner(x):
            self.normed.add(self._input(x))

        _, weight, bias = node.inputs
        columns = "head" if self.region.head_size else "tile"
        if weight is not None:
            value = self._emit("multiply", value, self._load(weight, _Position(()), columns))
        if bias is not None:
            value = self._emit("add", value, self._load(bias, _Position(()), columns))
        return value

    def _rope(self, node: Node, position: _Position) -> int:
        x, cos, sin = node.present_inputs
        pairs = cos.shape[-1]
        table_rows = cos.shape[:-2] if self.region.head_size else cos.shape[:-1]
        terms = _index_terms(table_rows, position.row_axes, pairs)
        # x comes first, or the tables would wait in registers while it is computed.
        value = self._value(x, position)
        self.tables |= {self._input(cos), self._input(sin)}
        cosines = self._emit("load", load=Load(self._input(cos), terms, 0, "pairs"), pairs=pairs)
        sines = self._emit("load", load=Load(self._input(sin), terms, 0, "pairs"), pairs=pairs)
        return self._emit("rope", value, cosines, sines, size=2 * pairs, interleaved=node.attrs["interleaved"])

    def _linear(self, node: Node, position: _Position) -> int:
        """Read a layer's accumulators, and add its bias."""
        total = Total(node, position.first_column)
        if total not in self.totals:
            self.totals.append(total)
        value = self._emit("total", number=self.totals.index(total))
        bias = node.inputs[2]
        if bias is None:
            return value
        return self._emit("add", value, self._load(bias, position))

    def _add_low_rank(self, value: int, term: Node, position: _Position) -> int:
        """Add x @ up.T, the second half of a LoRA."""
        x, up = term.present_inputs
        rank = up.shape[1]
        x_name = self._input(x)
        up_name = self._input(up)
        self.factors |= {x_name, up_name}
        offset = position.first_column * rank
        return self._emit("low_rank", value, x=x_name, up=up_name, offset=offset, rank=rank)


def _is_along_columns(node: Node) -> bool:
    shape, _ = node.results[0]
    return node.attrs["axis"] == len(shape) - 1
