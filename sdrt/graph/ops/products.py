"""Matrix products."""

from typing import Any

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.node import Node, declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.rotation import rotate
from sdrt.graph.ops.shapes import expand_dims, reshape, squeeze
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.tensor import Tensor, outputs_of, producer


def _low_rank_term(x: Tensor, down: Tensor, up: Tensor | None) -> Tensor:
    """It gets a join or a slice of its own, since a kernel reads one in place only if nothing else needs it."""
    if (node := producer(x)) and node.op.name in ("concat", "slice"):
        [x] = outputs_of(Node(node.op, node.inputs, node.attrs, node.results))
    return linear(linear(x, down), up)


def _in_parts(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor | None) -> Tensor:
    if down is not None:
        return linear(x, weight, bias) + _low_rank_term(x, down, up)
    assert isinstance(weight, ScaledWeight)
    product = linear(x, weight.codes_for_ggml()) * weight.scales()
    return product if bias is None else product + bias


_LINEAR = declare("linear", "x weight bias down up", _in_parts)
_MATMUL = declare("matmul", "a b")


def low_rank_pair(name: str, low_rank: Any, weight: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """`down` has the weight's shape with the rank first; `up` is (out, rank), with trailing ones allowed."""
    if low_rank is None:
        return None, None
    if not isinstance(low_rank, tuple | list) or len(low_rank) != 2:
        raise GraphError(f"{name}: low_rank must be a pair (down, up), got {low_rank!r}")
    down, up = (checks.floats(name, factor) for factor in low_rank)
    if down.shape[1:] != weight.shape[1:] or up.shape[:2] != (len(weight), len(down)) or set(up.shape[2:]) - {1}:
        raise ShapeError(f"{name}: low-rank factors {down.shape} and {up.shape} do not fit a weight of {weight.shape}")
    return down, reshape(up, up.shape[:2] + (1,) * (weight.ndim - 2))


def linear(x: Any, weight: Any, bias: Any = None, low_rank: tuple[Any, Any] | None = None) -> Tensor:
    """x @ weight.T + bias, for a weight of (out, in). `low_rank=(down, up)` adds x @ down.T @ up.T."""
    x, weight = checks.floats("linear", x), checks.floats("linear", weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: x of shape {x.shape} must end in the `in` of an (out, in) weight, got {weight.shape}"
        )
    bias = checks.optional_floats("linear", "bias", bias, weight.shape[:1], weight)
    down, up = low_rank_pair("linear", low_rank, weight)
    shape = (*x.shape[:-1], len(weight))
    if isinstance(weight, ScaledWeight):
        product = checks.apply(_LINEAR, [rotate(x, weight), weight.in_rotated_basis(), bias, None, None], shape)
        return product if down is None else product + _low_rank_term(x, down, up)
    return checks.apply(_LINEAR, [x, weight, bias, down, up], shape)


def matmul(a: Any, b: Any) -> Tensor:
    """a @ b, by NumPy's rules."""
    a, b = checks.floats("matmul", a), checks.floats("matmul", b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"matmul: the inner sizes of shapes {a.shape} and {b.shape} differ")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    batch = checks.broadcast("matmul", a.shape[:-2], b.shape[:-2], of=[a, b])
    return checks.apply(_MATMUL, [a, b], (*batch, a.shape[-2], b.shape[-1]))
