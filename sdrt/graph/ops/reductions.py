"""Sums along axes, and the norms and softmax built on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from sdrt.errors import ShapeError
from sdrt.graph.dtypes import BOOL, F32, I32, activation_type
from sdrt.graph.op_registry import Op, declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import cast, reshape, swapaxes, transpose
from sdrt.graph.tensor import Tensor

# The nodes of these four work over the last axis.
_SUM = declare("sum", "x")
_MEAN = declare("mean", "x")
_SOFTMAX = declare("softmax", "x")
_CUMSUM = declare("sdrt.cumsum", "x")
_MAX_EXACT_COUNT = 2**24  # in F32

_LAYER_NORM = declare("layer_norm", "x weight bias")
_RMS_NORM = declare("rms_norm", "x weight bias")
_GROUP_NORM = declare("group_norm", "x weight bias")

Axes = int | Sequence[int] | None


def reduce_rows(name: str, x: Tensor, axis: Axes, keepdims: bool, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduce over any axes, by merging them into one last axis for `reduce`."""
    axes = range(x.ndim) if axis is None else checks.integers(name, "axis", axis)
    reduced = sorted(checks.axis_of(name, x, index) for index in axes)
    if len(set(reduced)) != len(reduced):
        raise ShapeError(f"{name}: axes {axis} of shape {x.shape} repeat")
    kept = [index for index in range(x.ndim) if index not in reduced]
    kept_shape = tuple(x.shape[index] for index in kept)
    row_length = math.prod(x.shape[index] for index in reduced)
    result = reduce(reshape(transpose(x, kept + reduced), (*kept_shape, row_length)))
    if not keepdims:
        return result
    return reshape(result, [1 if index in reduced else size for index, size in enumerate(x.shape)])


def cumulative_sum(rows: Tensor) -> Tensor:
    if rows.dtype is BOOL and rows.shape[-1] <= _MAX_EXACT_COUNT:  # floats stay on a GPU
        return cast(cumulative_sum(cast(rows, F32)), I32)
    return checks.apply(_CUMSUM, [rows], rows.shape, None if rows.dtype.is_float else I32)


def _sum_of_rows(rows: Tensor) -> Tensor:
    return checks.apply(_SUM, [rows], rows.shape[:-1]) if rows.dtype.is_float else cumulative_sum(rows)[..., -1]


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Sum over the given axes, or by default over all. Booleans are counted."""
    return reduce_rows("sum", checks.tensor("sum", x), axis, keepdims, _sum_of_rows)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Average over the given axes, or by default over all."""
    x = checks.floats("mean", x)
    return reduce_rows("mean", x, axis, keepdims, lambda rows: checks.apply(_MEAN, [rows], rows.shape[:-1]))


def var(x: Any, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """Compute the variance over the given axes, or by default over all.

    As in NumPy, the squares' sum is divided by their count less `ddof`. PyTorch's default is `ddof=1`.
    """
    x = checks.floats("var", x)
    wide = cast(x, F32)
    squares = sum((wide - mean(wide, axis, keepdims=True)) ** 2, axis, keepdims)
    count = x.size // squares.size - checks.integer("var", "ddof", ddof, least=0)
    return cast(squares / max(count, 0), activation_type(x.dtype))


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


def batch_norm(
    x: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each channel of (batch, channels, ...) by its stored mean and variance, as at inference."""
    x = checks.floats("batch_norm", x)
    channels = (x.shape[checks.axis_of("batch_norm", x, 1)],)

    def by_channel(role: str, value: Any) -> Tensor:
        vector = checks.optional_floats("batch_norm", role, checks.tensor("batch_norm", value), channels, x)
        return reshape(cast(vector, F32), channels + (1,) * (x.ndim - 2))

    scale = (by_channel("running_var", running_var) + checks.number("batch_norm", "eps", eps, least=0)) ** -0.5
    if weight is not None:
        scale = scale * by_channel("weight", weight)
    result = (x - by_channel("running_mean", running_mean)) * scale
    return cast(result if bias is None else result + by_channel("bias", bias), activation_type(x.dtype))
