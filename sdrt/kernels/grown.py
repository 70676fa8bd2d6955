"""The two patterns that generated kernels register for. A match's detail is its Expression."""

import functools
from collections.abc import Collection

from sdrt.graph.graph import Graph
from sdrt.graph.node import Node
from sdrt.kernels import regions
from sdrt.kernels.expression import Expression
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Found, Grown


def _rows(root: Node, graph: Graph, free: Collection[Node]) -> Found | None:
    if not (region := regions.row_region(root, graph, free)):
        return None
    expression = Expression(region)
    return Found(region.nodes, expression.inputs, expression)


def _product(root: Node, graph: Graph, free: Collection[Node], *, extras: bool) -> Found | None:
    """Its inputs are x0 (and x1), w0 (and w1), and then the ending's."""
    region = regions.product_region(root, graph, free, extras)
    if not region or len((expression := Expression(region)).totals) > 2:
        return None
    x = region.products[0].present_inputs[0]
    parts = node.present_inputs if (node := region.inner(x)) else [x]
    sources = {f"x{i}": part for i, part in enumerate(parts)}
    weights = {f"w{i}": product.present_inputs[1] for i, (product, _) in enumerate(expression.totals)}
    return Found(region.nodes, sources | weights | expression.inputs, expression)


def names(match: Match, letter: str) -> list[str]:
    return [name for name in match.inputs if name[0] == letter]


_ENDINGS = regions.POINTWISE | {"linear", "glu"}
ROWS = Grown(
    "pointwise ops and a norm", regions.POINTWISE | regions.NORMS | {"glu", "rope", "rotate", "concat", "slice"}, _rows
)
PRODUCT = Grown("linear and pointwise ops", _ENDINGS, functools.partial(_product, extras=False))
PRODUCT_WITH_EXTRAS = Grown(
    "linear and its ending", _ENDINGS | {"rope", "rms_norm"}, functools.partial(_product, extras=True)
)
