"""Matrix products, and the rotation of activations that meet a matrix of 8-bit codes."""

import functools
import math
import weakref
from collections.abc import Hashable
from typing import Any

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.dtypes import F32, I8
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import expand_dims, reshape, squeeze
from sdrt.graph.scaled import RequantisedWeight, ScaledWeight, hadamard, largest_group
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of, producer
from sdrt.graph.weight import Weight


def _linear_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
) -> Tensor:
    """Take apart a product that has a low-rank term, or a scale for each row."""
    if down is not None:
        return linear(x, weight, bias) + _low_rank_term(x, down, up)
    assert isinstance(weight, ScaledWeight)
    product = linear(x, weight.codes_for_ggml()) * weight.scales()
    return product if bias is None else product + bias


def _rotate_reference(x: Tensor, *, group: int, codes: str) -> Tensor:
    if not group:
        return x
    return linear(x.reshape(-1, group), _rotation_matrix(group)).reshape(x.shape)


def _requantise_reference(weight: Tensor, *, group: int) -> Tensor:
    return _rotate_reference(weight.astype(F32), group=group, codes="i8")


_LINEAR = declare("linear", "x weight bias down up", _linear_reference)
_MATMUL = declare("matmul", "a b")
_ROTATE = declare("rotate", "x", _rotate_reference)
_REQUANTISE = declare("requantise", "weight", _requantise_reference)  # a rotation of a weight's blocks

# With fewer rows, an INT8 product saves less than it costs to requantise its weight.
_ROWS_TO_REQUANTISE = 512

_traced_rotations: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def linear(x: Any, weight: Any, bias: Any = None, low_rank: tuple[Any, Any] | None = None) -> Tensor:
    """Compute x @ weight.T + bias, for a weight of (out, in).

    `low_rank=(down, up)` adds a LoRA's term, x @ down.T @ up.T.
    """
    x = checks.floats("linear", x)
    weight = checks.floats("linear", weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: x of shape {x.shape} must end in the `in` of an (out, in) weight, got {weight.shape}"
        )
    bias = checks.optional_floats("linear", "bias", bias, weight.shape[:1], weight)
    down, up = low_rank_pair("linear", low_rank, weight)
    shape = (*x.shape[:-1], len(weight))
    if isinstance(weight, ScaledWeight):
        inputs = [rotate(balanced(x, weight), weight), weight.in_rotated_basis(), bias, None, None]
    elif isinstance(weight, RequantisedWeight) and math.prod(x.shape[:-1]) >= _ROWS_TO_REQUANTISE:
        group = largest_group(weight.shape[1])
        rotated_x = _shared_rotation(x, group, "i8")
        inputs = [rotated_x, checks.apply(_REQUANTISE, [weight], weight.shape, group=group), bias, None, None]
    else:
        return checks.apply(_LINEAR, [x, weight, bias, down, up], shape)
    product = checks.apply(_LINEAR, inputs, shape)
    return product if down is None else product + _low_rank_term(x, down, up)


def matmul(a: Any, b: Any) -> Tensor:
    """Compute a @ b, by NumPy's rules."""
    a = checks.floats("matmul", a)
    b = checks.floats("matmul", b)
    inner_axis_of_b = max(b.ndim - 2, 0)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[inner_axis_of_b]:
        raise ShapeError(f"matmul: the inner sizes of shapes {a.shape} and {b.shape} differ")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    batch = checks.broadcast("matmul", a.shape[:-2], b.shape[:-2], of=[a, b])
    return checks.apply(_MATMUL, [a, b], (*batch, a.shape[-2], b.shape[-1]))


def low_rank_pair(
    name: str,
    low_rank: Any,
    weight: Tensor,
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Check a LoRA's factors against `weight`, and return them with as many axes as it has.

    `down` has the weight's shape with the rank first. `up` is (out, rank), with trailing ones
    allowed.
    """
    if low_rank is None:
        return None, None
    if not isinstance(low_rank, tuple | list) or len(low_rank) != 2:
        raise GraphError(f"{name}: low_rank must be a pair (down, up), got {low_rank!r}")
    down, up = (checks.floats(name, factor) for factor in low_rank)
    if (
        down.shape[1:] != weight.shape[1:]
        or up.shape[:2] != (len(weight), len(down))
        or any(size != 1 for size in up.shape[2:])
    ):
        raise ShapeError(f"{name}: low-rank factors {down.shape} and {up.shape} do not fit a weight of {weight.shape}")
    trailing_ones = (1,) * (weight.ndim - 2)
    return down, reshape(up, up.shape[:2] + trailing_ones)


def _low_rank_term(x: Tensor, down: Tensor, up: Tensor | None) -> Tensor:
    """Compute x @ down.T @ up.T."""
    node = producer(x)
    if node and node.op.name in ("concat", "slice") and not isinstance(down, ScaledWeight):
        # A kernel reads one of these in place only if nothing else needs it, so this term gets its
        # own.
        [x] = outputs_of(Node(node.op, node.inputs, node.attrs, node.results))
    return linear(linear(x, down), up)


def balanced(x: Tensor, weight: ScaledWeight) -> Tensor:
    """Multiply x by the factors that a weight's faint columns were divided by."""
    return x if weight.balance is None else x * weight.balance


def rotate(x: Tensor, weight: ScaledWeight) -> Tensor:
    """Rotate x into the basis of a weight's codes. Layers that read one value share its rotation.

    The node is added even for a weight that is not rotated, since it marks where a kernel may
    quantise.
    """
    return _shared_rotation(x, weight.group, "i8" if weight.codes.dtype is I8 else "f8")


def _shared_rotation(x: Tensor, group: int, codes: str) -> Tensor:
    key = (key_of(x), group, codes)
    result = _traced_rotations.get(key)
    if result is None:
        result = checks.apply(_ROTATE, [x], x.shape, group=group, codes=codes)
        _traced_rotations[key] = result
    return result


@functools.cache
def _rotation_matrix(group: int) -> Weight:
    return Weight(hadamard(group), f"rotation by {group}")
