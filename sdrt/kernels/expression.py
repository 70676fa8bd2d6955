"""A region as a list of steps on a tile of rows and columns, for each device's generator to spell out."""

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from sdrt.graph.dtypes import Shape
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor, key_of, outputs_of
from sdrt.kernels.regions import NORMS, Region


class Term(NamedTuple):
    """(row // below % size) * stride, where a size of 0 means no remainder is taken."""

    below: int
    size: int
    stride: int


class Load(NamedTuple):
    """Reads `name` at its terms for the row, plus `offset`, plus what `columns` says."""

    name: str
    terms: tuple[Term, ...] = ()
    offset: int = 0
    columns: str = "tile"  # or "none"; "head", for the column within a head; "pairs", for a table of RoPE
    window: tuple[str, bool, int] | None = None  # zeros, except where "rows" or "columns" are (not) below an edge


class Step(NamedTuple):
    """`op` is a pointwise op, or load, total, norm, head_norm, rope or low_rank. Operands are earlier steps."""

    op: str
    operands: tuple[int, ...]
    attrs: Mapping[str, Any]


class _Place(NamedTuple):
    """Where the tile lies in a value: the axes that its rows run over, and its first column."""

    axes: Shape
    offset: int = 0


def _terms(shape: Shape, axes: Shape, stride: int) -> tuple[Term, ...]:
    """For a value whose leading `shape` broadcasts to `axes`."""
    if (rows := math.prod(shape)) in (1, math.prod(axes)):
        return (Term(1, 0, stride),) * (rows > 1)
    pairs = [pair for pair in zip((1,) * (len(axes) - len(shape)) + shape, axes, strict=True) if pair[1] > 1]
    runs = [(kept, math.prod(size for _, size in run)) for kept, run in itertools.groupby(pairs, lambda x: x[0] > 1)]
    terms, below = [], 1
    for i, (kept, size) in reversed(list(enumerate(runs))):
        if kept:
            terms.append(Term(below, size if i else 0, stride))
            stride *= size
        below *= size
    return tuple(terms)


class Expression:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.steps: list[Step] = []
        self.inputs: dict[str, Tensor] = {}
        self.summed: set[str] = set()  # inputs that are added to: a residual stream must not be narrowed
        self.normed: set[str] = set()  # inputs that are normed or only moved, and so may be residual streams too
        self.factors: set[str] = set()  # inputs of low-rank terms
        self.totals: list[tuple[Node, int]] = []  # the products that it reads, each from some column on
        self._names: dict[Hashable, str] = {}
        self._values: dict[Hashable, int] = {}
        root, rotates = outputs_of(region.root)[0], region.root.op.name == "rotate"
        self.group: int = region.root.attrs["group"] if rotates else 0  # by which the result is then rotated
        start = region.root.present_inputs[0] if rotates else root
        self.result = self._value(start, _Place(root.shape[: -2 if region.head_size else -1]))

    def _name(self, tensor: Tensor) -> str:
        name = self._names.setdefault(key_of(tensor), f"in{len(self._names)}")
        self.inputs[name] = tensor
        return name

    def _step(self, op: str, *operands: int, **attrs: Any) -> int:
        self.steps.append(Step(op, operands, attrs))
        return len(self.steps) - 1

    def _value(self, tensor: Tensor, place: _Place) -> int:
        if (key := (key_of(tensor), place)) not in self._values:
            node = self.region.inner(tensor)
            self._values[key] = self._compute(node, place) if node else self._load(tensor, place)
        return self._values[key]

    def _compute(self, node: Node, place: _Place) -> int:
        op, inputs, attrs = node.op.name, node.present_inputs, node.attrs
        x, last = inputs[0], attrs.get("axis") == len(node.results[0][0]) - 1
        if op == "reshape":
            return self._value(x, _Place(x.shape[:-1], place.offset))
        if op == "slice" and last:
            return self._value(x, _Place(place.axes, place.offset + attrs["start"]))
        if op == "slice":
            return self._moved(x, attrs["start"] * x.size // len(x) + place.offset)
        if op == "concat":
            along, edge = ("columns", x.shape[-1]) if last else ("rows", x.size // x.shape[-1])
            second = self._moved(inputs[1], -edge if last else -x.size, (along, False, edge))
            return self._step("add", self._moved(x, 0, (along, True, edge)), second)
        if op == "glu":
            halves = [self._value(x, _Place(place.axes, place.offset + start)) for start in (0, x.shape[-1] // 2)]
            value, gate = halves[:: -1 if attrs["gate_first"] else 1]
            return self._step("multiply", value, self._step(attrs["activation"], gate))
        if op == "linear":
            return self._product(node, place)
        if op in NORMS:
            return self._norm(node, place)
        if op == "rope":
            return self._rope(node, place)
        if op == "add" and (term := self.region.inner(inputs[1])) and self._is_low_rank(term):
            return self._plus_low_rank(self._value(x, place), term, place)
        if op in ("add", "subtract"):
            self.summed.update(self._name(each) for each in inputs if not self.region.inner(each))
        operands = [self._value(each, place) for each in inputs]
        return self._step(op, *operands, **{"dtype": node.results[0][1]} if op == "cast" else attrs)

    def _load(self, tensor: Tensor, place: _Place, columns: str = "tile") -> int:
        width = (1, *tensor.shape)[-1]
        terms, (offset, columns) = (
            _terms(tensor.shape[:-1], place.axes, width),
            (place.offset, columns) if width > 1 else (0, "none"),
        )
        return self._step("load", load=Load(self._name(tensor), terms, offset, columns))

    def _moved(self, x: Tensor, offset: int, window: tuple[str, bool, int] | None = None) -> int:
        self.normed.add(name := self._name(x))
        return self._step("load", load=Load(name, (Term(1, 0, x.shape[-1]),), offset, "tile", window))

    def _norm(self, node: Node, place: _Place) -> int:
        x, heads, centre = node.present_inputs[0], bool(self.region.head_size), node.op.name == "layer_norm"
        value = self._step(
            "head_norm" if heads else "norm", self._value(x, place), eps=node.attrs["eps"], centre=centre
        )
        if not self.region.inner(x):
            self.normed.add(self._name(x))
        for op, factor in zip(("multiply", "add"), node.inputs[1:], strict=True):
            if factor is not None:
                value = self._step(op, value, self._load(factor, _Place(()), "head" if heads else "tile"))
        return value

    def _rope(self, node: Node, place: _Place) -> int:
        (x, *tables), pairs = node.present_inputs, node.present_inputs[1].shape[-1]
        terms = _terms(tables[0].shape[: -2 if self.region.head_size else -1], place.axes, pairs)
        value = self._value(x, place)  # first, or the tables would wait in registers while it is computed
        loads = [self._step("load", load=Load(self._name(table), terms, 0, "pairs"), pairs=pairs) for table in tables]
        return self._step("rope", value, *loads, size=2 * pairs, interleaved=node.attrs["interleaved"])

    def _product(self, node: Node, place: _Place) -> int:
        if (node, place.offset) not in self.totals:
            self.totals.append((node, place.offset))
        total, bias = self._step("total", number=self.totals.index((node, place.offset))), node.inputs[2]
        return total if bias is None else self._step("add", total, self._load(bias, place))

    def _is_low_rank(self, node: Node) -> bool:
        return node.op.name == "linear" and node not in self.region.products

    def _plus_low_rank(self, value: int, term: Node, place: _Place) -> int:
        (x, up), rank = map(self._name, term.present_inputs), term.present_inputs[1].shape[1]
        self.factors |= {x, up}
        return self._step("low_rank", value, x=x, up=up, offset=place.offset * rank, rank=rank)
