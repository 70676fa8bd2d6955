"""Operator fusion: from one result, back over every op that a generated kernel can compute with it.

A region sees each value as a matrix of (all axes but the last, the last). It has pointwise ops
around either one norm, or the linear layers of one input.
"""

import heapq
import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of, producer

_POINTWISE_NAMES = """
    add subtract multiply divide affine clip leaky_relu abs exp log sqrt rsqrt square sin cos tanh
    sigmoid relu silu softplus gelu gelu_tanh quick_gelu cast
"""
POINTWISE = frozenset(_POINTWISE_NAMES.split())
NORMS = frozenset({"layer_norm", "rms_norm"})
MAX_WIDTH = 16384  # of a row that one program holds whole
MAX_RANK = 256  # of a low-rank term that is added to a product in its epilogue
_MAX_NODES = 24
_HEAD_SIZES = (16, 32, 64, 128)  # that an epilogue can norm or rotate


def rows_in(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


@dataclass
class Region:
    """The nodes that one kernel computes, for a result of `rows` by `width`."""

    root: Node
    rows: int
    width: int
    nodes: set[Node] = field(default_factory=set)
    products: list[Node] = field(default_factory=list)  # linear layers, without the low-rank ones
    head_size: int = 0  # where the products' columns are split into heads, to be normed or rotated
    whole_rows: bool = False  # a program must hold all of a row

    def inner(self, tensor: Tensor | None) -> Node | None:
        """Return the node that makes `tensor`, if it is inside the region."""
        node = None if tensor is None else producer(tensor)
        return node if node in self.nodes else None


class _RegionBuilder:
    """Adds producers to a region, latest first, so that each is seen after all its users."""

    def __init__(
        self,
        root: Node,
        graph: Graph,
        free: Collection[Node],
        around_products: bool,
        allows_low_rank: bool = False,
    ) -> None:
        shape, _ = root.results[0]
        self.region = Region(root, math.prod(shape[:-1]), shape[-1])
        self.graph = graph
        self.free = free
        self.around_products = around_products
        self.allows_low_rank = allows_low_rank
        self.has_norm = False
        self.from_memory: set[Hashable] = set()  # values that must not be fused
        self.pending: list[tuple[int, Node]] = []  # a heap of (-serial, node)

    def is_used_only_inside(self, node: Node) -> bool:
        """Say whether a node is free, and has one result that only the region needs."""
        if node not in self.free or node in self.region.nodes or len(node.results) != 1:
            return False
        [result] = outputs_of(node)
        if key_of(result) in self.from_memory or self.graph.is_output(result):
            return False
        return self.region.nodes.issuperset(self.graph.users(result))

    def add(self, node: Node, fusable_inputs: int) -> None:
        """Add a node. The producers of its first so many inputs may be fused too."""
        self.region.nodes.add(node)
        for position, tensor in enumerate(node.inputs):
            if tensor is None:
                continue
            if position >= fusable_inputs:
                self.from_memory.add(key_of(tensor))
                continue
            source = producer(tensor)
            if source and (-source.serial, source) not in self.pending:
                heapq.heappush(self.pending, (-source.serial, source))

    def admit(self, node: Node) -> int | None:
        """Note what a node asks of the region, and return how many of its inputs are fusable.

        Returns None for a node that cannot be fused.
        """
        region = self.region
        op = node.op.name
        x = node.present_inputs[0]
        [(shape, dtype)] = node.results
        if not shape or not dtype.is_float or not x.dtype.is_float:
            return None
        if op in POINTWISE:
            return 2

        axis = node.attrs.get("axis")
        along_columns = axis == len(shape) - 1
        is_dense_slice = op == "slice" and node.attrs["step"] == 1
        if is_dense_slice and along_columns and shape[-1] >= region.width:
            return 1
        if math.prod(shape[:-1]) != region.rows or shape[-1] < region.width:
            return None  # it is broadcast
        if op == "glu" or (op == "reshape" and x.shape[-1:] == shape[-1:]):
            return 1
        if is_dense_slice and axis == 0:
            return 0

        same_width = shape[-1] == region.width
        if op == "concat" and same_width and len(node.inputs) == 2 and (along_columns or axis == 0):
            return 0
        if self.around_products:
            if op == "linear" and self.admit_linear(node):
                return 0
            return None
        if op in NORMS and same_width and not self.has_norm and region.width <= MAX_WIDTH:
            self.has_norm = True
            region.whole_rows = True
            return 1
        if op == "rope" and same_width and _rotates_whole_heads(node):
            region.whole_rows = True
            return 1
        return None

    def admit_linear(self, node: Node) -> bool:
        """Accept a low-rank term, or up to two linear layers of the same input."""
        if _has_low_rank_operands(node):
            return False
        if _is_low_rank_term(node, self.graph):
            return self.allows_low_rank
        products = self.region.products
        if len(products) == 2 or (products and not _share_input(products[0], node)):
            return False
        products.append(node)
        return True

    def add_producers(self) -> Region:
        """Fuse all that can be fused, and return the region."""
        while self.pending and len(self.region.nodes) < _MAX_NODES:
            _, node = heapq.heappop(self.pending)
            if self.is_used_only_inside(node):
                fusable_inputs = self.admit(node)
                if fusable_inputs is not None:
                    self.add(node, fusable_inputs)
        return self.region

    def add_head_ops(self) -> Node | None:
        """Add rope(rms_norm(...)), or just one of the two, and return the reshape into heads below."""
        region = self.region
        node = region.root
        for op in ("rope", "rms_norm"):
            if node.op.name != op or (op == "rope" and not _rotates_whole_heads(node)):
                continue
            self.add(node, 0)
            self.from_memory.discard(key_of(node.present_inputs[0]))
            source = producer(node.present_inputs[0])
            if source is None or not self.is_used_only_inside(source):
                return None
            node = source
        if node.op.name != "reshape" or not region.nodes:
            return None

        shape, _ = node.results[0]
        x = node.present_inputs[0]
        splits_last_axis = shape[:-2] == x.shape[:-1] and len(shape) == x.ndim + 1
        if not splits_last_axis or shape[-1] not in _HEAD_SIZES:
            return None
        region.rows = rows_in(x)
        region.width = x.shape[-1]
        region.head_size = shape[-1]
        return node

    def add_in_place_input(self) -> None:
        """Add the slice or concatenation that makes the products' input, if only they read it."""
        region = self.region
        x = region.products[0].present_inputs[0]
        key = key_of(x)
        for node in region.nodes.difference(region.products):
            if any(key_of(other) == key for other in node.present_inputs):
                return
        self.from_memory.discard(key)
        source = producer(x)
        if source and self.is_used_only_inside(source) and _is_readable_in_place(source):
            region.nodes.add(source)


def row_region(root: Node, graph: Graph, free: Collection[Node]) -> Region | None:
    """Find the pointwise ops, around at most one norm, that end in `root`, which may be `rotate`.

    Pictures are left out, because they are channels-last.
    """
    shape, _ = root.results[0]
    if not shape:
        return None
    builder = _RegionBuilder(root, graph, free, around_products=False)
    if root.op.name == "rotate":
        builder.region.whole_rows = True
        fusable_inputs = 1 if shape[-1] <= MAX_WIDTH else None
    else:
        fusable_inputs = builder.admit(root)
    if fusable_inputs is None:
        return None
    builder.add(root, fusable_inputs)
    region = builder.add_producers()
    return region if len(shape) <= 3 or region.whole_rows else None


def product_region(root: Node, graph: Graph, free: Collection[Node], extras: bool) -> Region | None:
    """Find the linear layers, and their epilogue, that end in `root`.

    The `extras` are low-rank terms, and reading the input where it lies. Only a pattern with them
    may end in a norm or RoPE.
    """
    shape, _ = root.results[0]
    if not shape:
        return None
    builder = _RegionBuilder(root, graph, free, around_products=True, allows_low_rank=extras)
    if root.op.name in ("rope", "rms_norm"):
        if root.op.name == "rope" and _has_tables_by_head(root):
            return None
        reshape = builder.add_head_ops()
        if not reshape:
            return None
        builder.add(reshape, 1)
    elif root.op.name == "linear":  # by itself, a low-rank term is a product like any other
        if _has_low_rank_operands(root):
            return None
        builder.region.products.append(root)
        builder.add(root, 0)
    else:
        fusable_inputs = builder.admit(root)
        if fusable_inputs is None:
            return None
        builder.add(root, fusable_inputs)

    region = builder.add_producers()
    if not region.products:
        return None
    if extras:
        builder.add_in_place_input()
    return region


def _rotates_whole_heads(rope: Node) -> bool:
    x, cos, _ = rope.present_inputs
    size = x.shape[-1]
    is_power_of_two = size & (size - 1) == 0
    return size == 2 * cos.shape[-1] and size <= MAX_WIDTH and is_power_of_two


def _has_tables_by_head(rope: Node) -> bool:
    _, cos, sin = rope.present_inputs
    return any(table.shape[-2:-1] not in ((), (1,)) for table in (cos, sin))


def _share_input(first: Node, second: Node) -> bool:
    return key_of(first.present_inputs[0]) == key_of(second.present_inputs[0])


def _has_low_rank_operands(linear: Node) -> bool:
    """Say whether a linear layer still has `down` and `up`, which its reference splits off."""
    return linear.inputs[3] is not None


def _is_low_rank_term(linear: Node, graph: Graph) -> bool:
    """Say whether this is a shallow product of unquantised weights, added to another product."""
    _, weight, *bias = linear.present_inputs
    if bias or weight.shape[1] > MAX_RANK or weight.dtype.quantised:
        return False
    users = graph.users(outputs_of(linear)[0])
    if len(users) != 1 or users[0].op.name != "add":
        return False
    first, second = map(producer, users[0].present_inputs)
    if second is not linear or first is None:
        return False
    return first.op.name == "linear" and first.results == linear.results


def _is_readable_in_place(node: Node) -> bool:
    """Say whether this is a run of rows, or two matrices side by side, which a product can read."""
    shape, _ = node.results[0]
    if len(shape) < 2 or any(x.shape[-1] % 256 for x in node.present_inputs if x.shape):
        return False
    if node.op.name == "concat":
        return len(node.inputs) == 2 and node.attrs["axis"] == len(shape) - 1
    return node.op.name == "slice" and node.attrs["axis"] == 0 and node.attrs["step"] == 1
