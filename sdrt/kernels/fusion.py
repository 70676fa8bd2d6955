"""The patterns of the generated kernels `rows` and `linear`, which fuse as many ops as they can.

The `detail` of such a match is its Expression.
"""

import functools
from collections.abc import Collection

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node
from sdrt.kernels import pattern, regions
from sdrt.kernels.expression import Expression
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Binding, Fusion, FusionPattern


def _fuse_rows(root: Node, graph: Graph, free: Collection[Node]) -> Fusion | None:
    region = regions.row_region(root, graph, free)
    if not region:
        return None
    expression = Expression(region)
    return Fusion(region.nodes, expression.inputs, expression)


def _fuse_product(root: Node, graph: Graph, free: Collection[Node], *, extras: bool) -> Fusion | None:
    """Fuse linear layers with their epilogue.

    The inputs are x0 (and x1, of a concatenation), w0 (and w1), and then the epilogue's.
    """
    region = regions.product_region(root, graph, free, extras)
    if not region:
        return None
    expression = Expression(region)
    if len(expression.totals) > 2:
        return None

    x = region.products[0].present_inputs[0]
    source = region.inner(x)  # a slice or a concatenation that is read in place
    parts = source.present_inputs if source else [x]
    activations = {f"x{i}": part for i, part in enumerate(parts)}
    weights = {f"w{i}": total.node.present_inputs[1] for i, total in enumerate(expression.totals)}
    return Fusion(region.nodes, activations | weights | expression.inputs, expression)


def product_at(root: Node | None, graph: Graph, free: Collection[Node]) -> Binding | None:
    """Match the linear layers and the epilogue that end in a node, for a kernel that has them as a stage."""
    if root is None or root not in free or root.op.name not in PRODUCT_WITH_EXTRAS.root_ops:
        return None
    return next(pattern.find([PRODUCT_WITH_EXTRAS], root, graph, free), None)


def names(match: Match, letter: str) -> list[str]:
    """Return the names of a fused product's activations (for "x") or weights (for "w")."""
    return [name for name in match.inputs if name[0] == letter]


_ROW_OPS = regions.POINTWISE | regions.NORMS | {"glu", "rope", "rotate", "concat", "slice"}
_PRODUCT_OPS = regions.POINTWISE | {"linear", "glu"}

ROWS = FusionPattern("pointwise ops and a norm", _ROW_OPS, _fuse_rows)
PRODUCT = FusionPattern(
    "linear and pointwise ops",
    _PRODUCT_OPS,
    functools.partial(_fuse_product, extras=False),
)
PRODUCT_WITH_EXTRAS = FusionPattern(
    "linear and its epilogue",
    _PRODUCT_OPS | {"rope", "rms_norm"},
    functools.partial(_fuse_product, extras=True),
)
