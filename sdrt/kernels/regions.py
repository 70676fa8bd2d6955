"""Patterns that grow: from one result, back over every op that a generated kernel can compute with it.

A region sees each value as a matrix of (all axes but the last, the last). It has pointwise ops around either
one norm, or the linear layers of one input.
"""

import heapq
import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from sdrt.graph.graph import Graph
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor, key_of, outputs_of, producer

POINTWISE = frozenset(
    "add subtract multiply divide affine clip leaky_relu abs exp log sqrt rsqrt square sin cos tanh sigmoid relu "  # noqa: SIM905
    "silu softplus gelu gelu_tanh quick_gelu cast".split()
)
NORMS = frozenset({"layer_norm", "rms_norm"})
MAX_WIDTH = 16384  # of a row that one program holds whole
MAX_RANK = 256  # of a low-rank term that is added to a product in its ending
_MAX_NODES = 24


def rows_in(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def _is_power_of_two(size: int) -> bool:
    return size & size - 1 == 0


@dataclass
class Region:
    root: Node
    rows: int
    width: int
    nodes: set[Node] = field(default_factory=set)
    products: list[Node] = field(default_factory=list)  # linear layers, without the low-rank ones
    head_size: int = 0  # where the products' columns are split into heads, to be normed or rotated
    whole_rows: bool = False  # a program must hold all of a row

    def inner(self, tensor: Tensor | None) -> Node | None:
        """The node that makes `tensor`, if it is one of ours."""
        node = None if tensor is None else producer(tensor)
        return node if node in self.nodes else None


class _Grower:
    def __init__(
        self, root: Node, graph: Graph, free: Collection[Node], around_products: bool, low_rank: bool = False
    ) -> None:
        self.graph, self.free, self.around_products = graph, free, around_products
        shape = root.results[0][0]
        self.region = Region(root, math.prod(shape[:-1]), shape[-1])
        self.sealed: set[Hashable] = set()  # values that must come from memory
        self.pending: list[tuple[int, Node]] = []
        self.has_norm, self.low_rank = False, low_rank

    def is_ours_alone(self, node: Node | None) -> bool:
        if node is None or node not in self.free or node in self.region.nodes or len(node.results) != 1:
            return False
        [result] = outputs_of(node)
        private = key_of(result) not in self.sealed and not self.graph.is_output(result)
        return private and self.region.nodes.issuperset(self.graph.users(result))

    def take(self, node: Node, open_inputs: int) -> None:
        """The producers of its first so many inputs may join too."""
        self.region.nodes.add(node)
        for position, tensor in enumerate(node.inputs):
            if tensor is not None and position >= open_inputs:
                self.sealed.add(key_of(tensor))
            elif tensor is not None and (source := producer(tensor)) and (-source.serial, source) not in self.pending:
                heapq.heappush(self.pending, (-source.serial, source))

    def open_inputs(self, node: Node) -> int | None:
        """None for a node that cannot join."""
        op, region, [(shape, dtype)], x = node.op.name, self.region, node.results, node.present_inputs[0]
        if not shape or not dtype.is_float or not x.dtype.is_float:
            return None
        if op in POINTWISE:
            return 2
        exact, last = shape[-1] == region.width, node.attrs.get("axis") == len(shape) - 1
        if op == "slice" and node.attrs["step"] == 1 and last and shape[-1] >= region.width:
            return 1
        if math.prod(shape[:-1]) != region.rows or shape[-1] < region.width:
            return None  # it is broadcast
        if op == "glu" or (op == "reshape" and x.shape[-1:] == shape[-1:]):
            return 1
        if op == "slice" and node.attrs["step"] == 1 and node.attrs["axis"] == 0:
            return 0
        if op == "concat" and exact and len(node.inputs) == 2 and (last or node.attrs["axis"] == 0):
            return 0
        if self.around_products:
            return 0 if op == "linear" and self.admits_product(node) else None
        if op in NORMS and exact and not self.has_norm and region.width <= MAX_WIDTH:
            self.has_norm = region.whole_rows = True
            return 1
        if op == "rope" and exact and turns_whole_heads(node):
            region.whole_rows = True
            return 1
        return None

    def admits_product(self, node: Node) -> bool:
        products = self.region.products
        if node.inputs[3] is not None:
            return False
        if is_low_rank_term(node, self.graph):
            return self.low_rank
        if len(products) == 2 or (products and not _are_twins(products[0], node)):
            return False
        products.append(node)
        return True

    def grow(self) -> Region:
        while self.pending and len(self.region.nodes) < _MAX_NODES:
            node = heapq.heappop(self.pending)[1]
            if self.is_ours_alone(node) and (count := self.open_inputs(node)) is not None:
                self.take(node, count)
        return self.region

    def peel_heads(self) -> Node | None:
        """Takes rope(rms_norm(reshape(x))), with one of the first two optional, and returns the reshape."""
        node: Node | None = self.region.root
        for op in ("rope", "rms_norm"):
            if node and node.op.name == op and (op != "rope" or turns_whole_heads(node)):
                self.take(node, 0)
                self.sealed.discard(key_of(node.present_inputs[0]))
                node = source if self.is_ours_alone(source := producer(node.present_inputs[0])) else None
        if not node or node.op.name != "reshape" or not self.region.nodes:
            return None
        (shape, _), x = node.results[0], node.present_inputs[0]
        if shape[:-2] != x.shape[:-1] or len(shape) != x.ndim + 1 or shape[-1] not in (16, 32, 64, 128):
            return None
        self.region.rows, self.region.width, self.region.head_size = rows_in(x), x.shape[-1], shape[-1]
        return node


def turns_whole_heads(rope: Node) -> bool:
    x, cos, _ = rope.present_inputs
    return x.shape[-1] == 2 * cos.shape[-1] <= MAX_WIDTH and _is_power_of_two(x.shape[-1])


def _are_twins(first: Node, second: Node) -> bool:
    return key_of(first.present_inputs[0]) == key_of(second.present_inputs[0])


def is_low_rank_term(node: Node, graph: Graph) -> bool:
    """A shallow product of unquantised weights, added to another product."""
    (_, weight, *bias), users = node.present_inputs, graph.users(outputs_of(node)[0])
    if bias or weight.shape[1] > MAX_RANK or weight.dtype.quantised or len(users) != 1 or users[0].op.name != "add":
        return False
    first, second = map(producer, users[0].present_inputs)
    return second is node and first is not None and first.op.name == "linear" and first.results == node.results


def row_region(root: Node, graph: Graph, free: Collection[Node]) -> Region | None:
    """It may end in `rotate`. Pictures are left out, because they are channels-last."""
    if not (shape := root.results[0][0]):
        return None
    grower = _Grower(root, graph, free, around_products=False)
    if root.op.name == "rotate":
        grower.region.whole_rows, count = True, 1 if shape[-1] <= MAX_WIDTH else None
    else:
        count = grower.open_inputs(root)
    if count is None:
        return None
    grower.take(root, count)
    region = grower.grow()
    return region if len(shape) <= 3 or region.whole_rows else None


def product_region(root: Node, graph: Graph, free: Collection[Node], extras: bool) -> Region | None:
    """The `extras` are low-rank terms, and reading the input where it lies. Only they may end in a norm or RoPE."""
    if not root.results[0][0]:
        return None
    grower = _Grower(root, graph, free, around_products=True, low_rank=extras)
    if root.op.name in ("rope", "rms_norm"):
        tables = root.present_inputs[1:] if root.op.name == "rope" else []
        if any(x.shape[-2:-1] not in ((), (1,)) for x in tables) or not (start := grower.peel_heads()):
            return None
        grower.take(start, 1)
    elif root.op.name == "linear":  # by itself, a low-rank term is a product like any other
        if root.inputs[3] is not None:
            return None
        grower.region.products.append(root)
        grower.take(root, 0)
    elif (count := grower.open_inputs(root)) is not None:
        grower.take(root, count)
    if not (region := grower.grow()).products:
        return None
    x = region.products[0].present_inputs[0]
    if extras and not any(
        x is other or key_of(x) == key_of(other)
        for node in region.nodes - {*region.products}
        for other in node.present_inputs
    ):
        grower.sealed.discard(key_of(x))
        if grower.is_ours_alone(source := producer(x)) and source and _is_readable_in_place(source):
            region.nodes.add(source)
    return region


def _is_readable_in_place(node: Node) -> bool:
    """A product can read a run of rows, or two matrices side by side, where they lie."""
    if any(x.shape[-1] % 256 for x in node.present_inputs if x.shape) or len(shape := node.results[0][0]) < 2:
        return False
    if node.op.name == "concat":
        return len(node.inputs) == 2 and node.attrs["axis"] == len(shape) - 1
    return node.op.name == "slice" and node.attrs["axis"] == 0 and node.attrs["step"] == 1
