"""Sums along axes, and the norms and softmax built on them."""

import math
from collections.abc import Sequence
from typing import Any

from sdrt.errors import ShapeError
from sdrt.graph.node import Op, declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import reshape, swapaxes, transpose
from sdrt.graph.tensor import Tensor

_SUM, _MEAN, _SOFTMAX = declare("sum", "x"), declare("mean", "x"), declare("softmax", "x")  # over the last axis
_LAYER_NORM, _RMS_NORM = declare("layer_norm", "x weight bias"), declare("rms_norm", "x weight bias")
_GROUP_NORM = declare("group_norm", "x weight bias")

Axes = int | Sequence[int] | None


def _reduce(op: Op, x: Any, axis: Axes, keepdims: bool) -> Tensor:
    x = checks.floats(op.name, x)
    given = range(x.ndim) if axis is None else checks.integers(op.name, "axis", axis)
    gone = sorted(checks.axis_of(op.name, x, item) for item in given)
    if len(set(gone)) != len(gone):
        raise ShapeError(f"{op.name}: axes {axis} of shape {x.shape} repeat")
    kept = [item for item in range(x.ndim) if item not in gone]
    shape = tuple(x.shape[item] for item in kept)
    rows = reshape(transpose(x, kept + gone), (*shape, math.prod(x.shape[item] for item in gone)))
    result = checks.apply(op, [rows], shape)
    return reshape(result, [1 if i in gone else size for i, size in enumerate(x.shape)]) if keepdims else result


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(_SUM, x, axis, keepdims)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(_MEAN, x, axis, keepdims)


def softmax(x: Any, axis: int = -1) -> Tensor:
    x = checks.floats("softmax", x)
    rows = swapaxes(x, checks.axis_of("softmax", x, axis), -1)
    return swapaxes(checks.apply(_SOFTMAX, [rows], rows.shape), axis, -1)


def _norm(op: Op, x: Tensor, axis: int, weight: Any, bias: Any, eps: float, **attrs: int) -> Tensor:
    shape = (x.shape[checks.axis_of(op.name, x, axis)],)
    weight = checks.optional_floats(op.name, "weight", weight, shape, x)
    bias = checks.optional_floats(op.name, "bias", bias, shape, x)
    return checks.apply(op, [x, weight, bias], x.shape, eps=checks.number(op.name, "eps", eps, least=0), **attrs)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis."""
    return _norm(_LAYER_NORM, checks.floats("layer_norm", x), -1, weight, bias, eps)


def rms_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight + bias, over the last axis."""
    return _norm(_RMS_NORM, checks.floats("rms_norm", x), -1, weight, bias, eps)


def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Layer norm over each group of channels of each sample of (batch, channels, ...); a weight and bias a channel."""
    x, groups = checks.floats("group_norm", x), checks.integer("group_norm", "groups", groups, least=1)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(
            f"group_norm: shape {x.shape} must be (batch, channels, ...) with channels a multiple of {groups}"
        )
    return _norm(_GROUP_NORM, x, 1, weight, bias, eps, groups=groups)
