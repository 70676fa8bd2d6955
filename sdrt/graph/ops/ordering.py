"""Extremes, sorting and running sums. NaN counts as the largest value, and of equal ones the first comes first."""

from typing import Any

from sdrt.errors import ShapeError
from sdrt.graph.dtypes import I32, activation_type
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.gathering import gather
from sdrt.graph.ops.reductions import Axes, cumulative_sum, reduce_rows
from sdrt.graph.ops.shapes import swapaxes
from sdrt.graph.tensor import Tensor

# Their nodes work over the last axis.
_EXTREME = declare("sdrt.extreme", "x")
_ARGSORT = declare("sdrt.argsort", "x")


def _extreme(name: str, x: Any, axis: Axes, keepdims: bool, largest: bool, gives_position: bool) -> Tensor:
    x = checks.tensor(name, x)
    dtype = I32 if gives_position else activation_type(x.dtype)
    attrs = {"largest": largest, "gives_position": gives_position}
    return reduce_rows(
        name, x, axis, keepdims, lambda rows: checks.apply(_EXTREME, [rows], rows.shape[:-1], dtype, **attrs)
    )


def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Take the largest value over the given axes, or by default over all. Any NaN gives NaN."""
    return _extreme("max", x, axis, keepdims, largest=True, gives_position=False)


def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Take the smallest value over the given axes, or by default over all. Any NaN gives NaN."""
    return _extreme("min", x, axis, keepdims, largest=False, gives_position=False)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Find the first largest value, or NaN, along an axis, or by default in the flattened tensor."""
    return _extreme("argmax", x, axis, keepdims, largest=True, gives_position=True)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Find the first smallest value, or NaN, along an axis, or by default in the flattened tensor."""
    return _extreme("argmin", x, axis, keepdims, largest=False, gives_position=True)


def _first_in_order(name: str, x: Tensor, axis: int, count: int | None, descending: bool) -> Tensor:
    rows = swapaxes(x, checks.axis_of(name, x, axis), -1)
    count = count or rows.shape[-1]
    if count > rows.shape[-1]:
        raise ShapeError(f"{name}: axis {axis} of shape {x.shape} has fewer than {count} values")
    order = checks.apply(_ARGSORT, [rows], (*rows.shape[:-1], count), I32, descending=bool(descending))
    return swapaxes(order, axis, -1)


def argsort(x: Any, axis: int = -1, descending: bool = False) -> Tensor:
    """Return the positions that sort x along an axis. The sort is stable."""
    return _first_in_order("argsort", checks.tensor("argsort", x), axis, None, descending)


def top_k(x: Any, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """Return the k largest values along an axis, the largest first, and their positions."""
    x = checks.tensor("top_k", x)
    positions = _first_in_order("top_k", x, axis, checks.integer("top_k", "k", k, least=1), descending=True)
    return gather(x, positions, axis), positions


def cumsum(x: Any, axis: int = -1) -> Tensor:
    """Add up the values so far along an axis. Booleans are counted."""
    x = checks.tensor("cumsum", x)
    rows = swapaxes(x, checks.axis_of("cumsum", x, axis), -1)
    return swapaxes(cumulative_sum(rows), axis, -1)
