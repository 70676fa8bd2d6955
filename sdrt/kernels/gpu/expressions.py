"""Writing a region as lines of Triton.

The lines take `rows` (BM, 1), `columns` (1, BN), the sizes M and N, and COMPUTE. Sizes and strides are arguments, so
that layers of different sizes share one compiled kernel.
"""

import functools
import hashlib
import itertools
import linecache
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from sdrt.graph.dtypes import BF16, F16, Shape
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor, key_of, outputs_of
from sdrt.kernels.gpu import blocks, common, matrices, tiles
from sdrt.kernels.regions import NORMS, Region
from sdrt.kernels.triton_launch import TritonLaunch

_FORMULAS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "affine": "{0} * {scale} + {shift}",
    "clip": "tl.where({0} < {low}, {low}, tl.where({0} > {high}, {high}, {0}))",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "leaky_relu": "tl.where({0} < 0, {0} * {slope}, {0})",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos")},
    "square": "{0} * {0}",
    "tanh": "tiles.tanh({0}, ROUGH)",
    "sigmoid": "tiles.sigmoid({0}, ROUGH)",
    "silu": "{0} * tiles.sigmoid({0}, ROUGH)",
    "softplus": "tl.where({0} > 20, {0}, tl.log(1 + tl.exp({0})))",
    "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "gelu_tanh": "{0} * tiles.sigmoid({0} * (1.5957691216057308 + 0.07135481627260025 * {0} * {0}), ROUGH)",
    "quick_gelu": "{0} * tiles.sigmoid(1.702 * {0}, ROUGH)",
}
_generating = threading.Lock()
_ROUNDINGS = {F16: "{0}.to(tl.float16).to(tl.float32)", BF16: "{0}.to(tl.bfloat16).to(tl.float32)"}


@dataclass(frozen=True)
class _Place:
    """Where the tile lies in a value: the axes that its rows run over, and its first column."""

    axes: Shape
    offset: int = 0


class Expression:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.lines: list[str] = []
        self.inputs: dict[str, Tensor] = {}
        self.numbers: dict[str, int] = {}
        self.summed: set[str] = set()  # inputs that are added to: a residual stream must not be narrowed
        self.normed: set[str] = set()  # inputs that are normed or only moved, and so may be residual streams too
        self.factors: set[str] = set()  # inputs of low-rank terms
        self.totals: list[tuple[Node, int]] = []  # the products that `total0` and `total1` hold, from which column
        self._names: dict[Hashable, str] = {}
        self._values: dict[Hashable, str] = {}
        root, heads = outputs_of(region.root)[0], bool(region.head_size)
        start = region.root.present_inputs[0] if region.root.op.name == "rotate" else root
        self.result = self._line(self._full(self._value(start, _Place(root.shape[: -1 - heads]))))

    def name_of(self, tensor: Tensor) -> str:
        name = self._names.setdefault(key_of(tensor), f"in{len(self._names)}")
        self.inputs[name] = tensor
        return name

    def number(self, value: int) -> str:
        self.numbers[name := f"size{len(self.numbers)}"] = value
        return name

    def _line(self, code: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {code}")
        return f"v{len(self.lines) - 1}"

    def _full(self, value: str) -> str:
        return f"tl.broadcast_to({value}, (BM, BN))"

    def _value(self, tensor: Tensor, place: _Place) -> str:
        if (key := (key_of(tensor), place)) not in self._values:
            node = self.region.inner(tensor)
            self._values[key] = self._compute(node, place) if node else self._load(tensor, place)
        return self._values[key]

    def _compute(self, node: Node, place: _Place) -> str:
        op, inputs, attrs = node.op.name, node.present_inputs, node.attrs
        x, last = inputs[0], attrs.get("axis") == len(node.results[0][0]) - 1
        if op == "reshape":
            return self._value(x, _Place(x.shape[:-1], place.offset))
        if op == "slice" and last:
            return self._value(x, _Place(place.axes, place.offset + attrs["start"]))
        if op == "slice":
            return self._moved(
                x, f"(rows + {self.number(attrs['start'] * math.prod(x.shape[1:-1]))})", "", place.offset
            )
        if op == "concat":
            return self._joined(x, inputs[1], "columns" if last else "rows")
        if op == "glu":
            halves = [self._value(x, _Place(place.axes, place.offset + start)) for start in (0, x.shape[-1] // 2)]
            value, gate = halves[:: -1 if attrs["gate_first"] else 1]
            return self._line(f"{value} * ({_FORMULAS[attrs['activation']].format(gate)})")
        if op == "linear":
            return self._product(node, place)
        if op in NORMS:
            return self._norm(node, place)
        if op == "rope":
            return self._rope(node, place)
        if op == "add" and (term := self.region.inner(inputs[1])) and self._is_low_rank(term):
            return self._plus_low_rank(self._value(x, place), term, place)
        if op in ("add", "subtract"):
            self.summed |= {self.name_of(each) for each in inputs if not self.region.inner(each)}
        formula = _ROUNDINGS.get(node.results[0][1], "{0}") if op == "cast" else _FORMULAS[op]
        literals = {name: repr(value) if math.isfinite(value) else f"float('{value}')" for name, value in attrs.items()}
        return self._line(formula.format(*(self._value(each, place) for each in inputs), **literals))

    def _row_offset(self, shape: Shape, axes: Shape, width: int) -> str | None:
        """For a value whose leading `shape` broadcasts to `axes`; None where it is the same in every row."""
        pairs = [pair for pair in zip((1,) * (len(axes) - len(shape)) + shape, axes, strict=True) if pair[1] > 1]
        runs = [
            (kept, math.prod(size for _, size in run)) for kept, run in itertools.groupby(pairs, lambda x: x[0] > 1)
        ]
        terms, below = [], 1
        for i, (kept, size) in reversed(list(enumerate(runs))):
            if kept:
                index = (
                    "rows"
                    + (f" // {self.number(below)}" if below > 1 else "")
                    + (f" % {self.number(size)}" if i else "")
                )
                terms.append(f"{index} * {self.number(width)}")
                width *= size
            below *= size
        return " + ".join(terms) or None

    def _load(self, tensor: Tensor, place: _Place, columns: str = "") -> str:
        """`columns` picks other columns than the tile's, all of them inside."""
        width, address, masks = (1, *tensor.shape)[-1], [self.name_of(tensor)], []
        if offset := self._row_offset(tensor.shape[:-1], place.axes, width):
            address, masks = [*address, offset], ["(rows < M)"]
        if width > 1 and columns:
            address.append(columns)
        elif width > 1:
            address += ["columns", *([self.number(place.offset)] if place.offset else [])]
            masks.append("(columns < N)")
        elif not offset:
            address.append("tl.zeros((1, 1), tl.int32)")
        masked = f", {' & '.join(masks)}, 0.0" if masks else ""
        return self._line(f"tl.load({' + '.join(address)}{masked}).to(tl.float32)")

    def _moved(self, x: Tensor, rows: str, condition: str, offset: int = 0) -> str:
        self.normed.add(name := self.name_of(x))
        address = f"{name} + {rows} * {self.number(x.shape[-1])} + columns + {self.number(offset)}"
        return self._line(f"tl.load({address}, (rows < M) & (columns < N){condition}, 0.0).to(tl.float32)")

    def _joined(self, first: Tensor, second: Tensor, along: str) -> str:
        count = first.shape[-1] if along == "columns" else math.prod(first.shape[:-1])
        edge, by_rows = self.number(count), along == "rows"
        start = self._moved(first, "rows", f" & ({along} < {edge})")
        end = self._moved(
            second, f"(rows - {edge})" if by_rows else "rows", f" & ({along} >= {edge})", 0 if by_rows else -count
        )
        return self._line(f"{start} + {end}")

    def _scaled_and_shifted(self, value: str, node: Node, columns: str) -> str:
        for sign, factor in zip("*+", node.inputs[1:], strict=True):
            value = value if factor is None else self._line(f"{value} {sign} {self._load(factor, _Place(()), columns)}")
        return value

    def _norm(self, node: Node, place: _Place) -> str:
        x, eps, size = node.present_inputs[0], node.attrs["eps"], self.region.head_size
        value = self._full(self._value(x, place))
        if size:
            return self._scaled_and_shifted(
                self._line(f"tiles.heads_normed({value}, {eps}, {size})"), node, f"columns % {size}"
            )
        self.normed |= set() if self.region.inner(x) else {self.name_of(x)}
        normed = self._line(f"tiles.normed({value}, columns < N, N, {eps}, {node.op.name == 'layer_norm'})")
        return self._scaled_and_shifted(normed, node, "")

    def _rope(self, node: Node, place: _Place) -> str:
        (x, *tables), pairs = node.present_inputs, node.present_inputs[1].shape[-1]
        loads = []
        for table in tables:
            offset = (
                self._row_offset(table.shape[: -2 if self.region.head_size else -1], place.axes, pairs) or "0 * rows"
            )
            address = f"{self.name_of(table)} + {offset} + tl.arange(0, {pairs})[None, :]"
            loads.append(self._line(f"tl.load({address}, rows < M, 0.0).to(tl.float32)"))
        value = self._full(self._value(x, place))
        return self._line(f"tiles.turned({value}, {', '.join(loads)}, {2 * pairs}, {node.attrs['interleaved']})")

    def _product(self, node: Node, place: _Place) -> str:
        if (node, place.offset) not in self.totals:
            self.totals.append((node, place.offset))
        total, bias = f"total{self.totals.index((node, place.offset))}", node.inputs[2]
        return total if bias is None else self._line(f"{total} + {self._load(bias, place)}")

    def _is_low_rank(self, node: Node) -> bool:
        return node.op.name == "linear" and node not in self.region.products

    def _plus_low_rank(self, value: str, term: Node, place: _Place) -> str:
        x, up = map(self.name_of, term.present_inputs)
        rank = term.present_inputs[1].shape[1]
        self.factors |= {x, up}
        operands = f"{x}, {up} + {self.number(place.offset * rank)}, rows, columns, M, N, {rank}, COMPUTE"
        return self._line(f"tiles.plus_low_rank({self._full(value)}, {operands})")


@functools.cache
def generated(name: str, parameters: tuple[str, ...], constants: tuple[str, ...], body: tuple[str, ...]) -> Any:
    """A Triton function. Triton reads a function's source, so it is filed where Python keeps that of modules."""
    declared = ", ".join([*parameters, *(f"{constant}: tl.constexpr" for constant in constants)])
    source = [f"def {name}({declared}):\n", *(f"    {line}\n" for line in body)]
    path = f"<sdrt {name} {hashlib.sha256(''.join(source).encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (sum(map(len, source)), None, source, path)
    modules = {"tl": tl, "blocks": blocks, "common": common, "matrices": matrices, "tiles": tiles}
    scope: dict[str, Any] = {"__name__": __name__, **modules}
    exec(compile("".join(source), path, "exec"), scope)
    return triton.jit(scope[name], do_not_specialize=["M"])


def launch(
    match: Any, name: str, body: Sequence[str], grid: Sequence[int], arguments: Mapping[str, Any], **constants: Any
) -> Any:
    """Constants in capitals are the kernel's; the others are options of the launch."""
    with _generating:  # so that threads get the same function
        function = generated(name, tuple(arguments), tuple(key for key in constants if key.isupper()), tuple(body))
    return TritonLaunch(match, function, grid, *arguments.values(), **constants)
