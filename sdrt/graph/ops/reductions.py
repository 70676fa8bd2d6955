"""Sums along axes, and the norms and softmax built on them."""

import math
from collections.abc import Sequence
from typing import Any

from sdrt.errors import ShapeError
from sdrt.graph.op_registry import Op, declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import reshape, swapaxes, transpose
from sdrt.graph.tensor import Tensor

# The nodes of these three work over the last axis.
_SUM = declare("sum", "x")
_MEAN = declare("mean", "x")
_SOFTMAX = declare("softmax", "x")

_LAYER_NORM = declare("layer_norm", "x weight bias")
_RMS_NORM = declare("rms_norm", "x weight bias")
_GROUP_NORM = declare("group_norm", "x weight bias")

Axes = int | Sequence[int] | None


def _reduce(op: Op, x: Any, axis: Axes, keepdims: bool) -> Tensor:
    """Apply a reduction over any axes, by merging them into one last axis."""
    x = checks.floats(op.name, x)
    axes = range(x.ndim) if axis is None else checks.integers(op.name, "axis", axis)
    reduced = sorted(checks.axis_of(op.name, x, index) for index in axes)
    if len(set(reduced)) != len(reduced):
        raise ShapeError(f"{op.name}: axes {axis} of shape {x.shape} repeat")
    kept = [index for index in range(x.ndim) if index not in reduced]
    kept_shape = tuple(x.shape[index] for index in kept)
    row_length = math.prod(x.shape[index] for index in reduced)
    rows = reshape(transpose(x, kept + reduced), (*kept_shape, row_length))
    result = checks.apply(op, [rows], kept_shape)
    if not keepdims:
        return result
    return reshape(result, [1 if index in reduced else size for index, size in enumerate(x.shape)])


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Sum over the given axes, or by default over all."""
    return _reduce(_SUM, x, axis, keepdims)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Average over the given axes, or by default over all."""
    return _reduce(_MEAN, x, axis, keepdims)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """Compute exp(x) / sum(exp(x)) along an axis."""
    x = checks.floats("softmax", x)
    rows = swapaxes(x, checks.axis_of("softmax", x, axis), -1)
    return swapaxes(checks.apply(_SOFTMAX, [rows], rows.shape), axis, -1)


def _norm(op: Op, x: Tensor, axis: int, weight: Any, bias: Any, eps: float, **attrs: int) -> Tensor:
    """Apply a norm whose weight and bias, if it has them, run along `axis`."""
    axis = checks.axis_of(op.name, x, axis)
    shape = (x.shape[axis],)
    weight = checks.optional_floats(op.name, "weight", weight, shape, x)
    bias = checks.optional_floats(op.name, "bias", bias, shape, x)
    eps = checks.number(op.name, "eps", eps, least=0)
    return checks.apply(op, [x, weight, bias], x.shape, eps=eps, **attrs)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Normalise the last axis: (x - mean) / sqrt(variance + eps) * weight + bias."""
    return _norm(_LAYER_NORM, checks.floats("layer_norm", x), -1, weight, bias, eps)


def rms_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-6) -> Tensor:
    """Normalise the last axis: x / sqrt(mean(x²) + eps) * weight + bias."""
    return _norm(_RMS_NORM, checks.floats("rms_norm", x), -1, weight, bias, eps)


def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Normalise each group of channels of each sample, as `layer_norm` does a row.

    x is (batch, channels, ...). `weight` and `bias` have a value for each channel.
    """
    x = checks.floats("group_norm", x)
    groups = checks.integer("group_norm", "groups", groups, least=1)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(
            f"group_norm: shape {x.shape} must be (batch, channels, ...) with channels a multiple of {groups}"
        )
    return _norm(_GROUP_NORM, x, 1, weight, bias, eps, groups=groups)
