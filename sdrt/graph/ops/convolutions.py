"""Convolutions along one axis or three, and transposed ones. Each becomes a `conv2d`, and so gets its kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.dtypes import Shape, activation_type
from sdrt.graph.ops import checks
from sdrt.graph.ops.shapes import expand_dims, pad, slice_axis, stack
from sdrt.graph.ops.spatial import conv2d
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight, derived_weight

Sizes = int | Sequence[int]  # one for all axes, or one for each


def _operands(name: str, x: Any, weight: Any, axes: int) -> tuple[Tensor, Tensor]:
    x, weight = (checks.floats(name, each) for each in (x, weight))
    if x.ndim != 2 + axes or weight.ndim != 2 + axes:
        raise ShapeError(f"{name}: x of shape {x.shape} and a weight of {weight.shape} must each have {2 + axes} axes")
    return x, weight


def _rearranged(weight: Tensor, rearrange: Callable[[Any], Any]) -> Tensor:
    """Apply a function that suits arrays and tensors alike. A weight stays one, as kernels pack only those."""
    traced = rearrange(weight)
    if not isinstance(weight, Weight):
        return traced
    dtype = activation_type(weight.dtype)
    return derived_weight(weight, traced.shape, dtype, lambda: rearrange(weight.numpy()).astype(dtype.numpy))


def conv1d(
    x: Any, weight: Any, bias: Any = None, stride: int = 1, padding: Sizes = 0, dilation: int = 1, groups: int = 1
) -> Tensor:
    """Convolve (batch, channels, length) with a weight of (out, in / groups, size). `padding` may be a pair."""
    x, weight = _operands("conv1d", x, weight, 1)
    pads = checks.integers("conv1d", "padding", padding, least=0, count=2)
    filters = _rearranged(weight, lambda w: w[:, :, None])
    return conv2d(x[:, :, None], filters, bias, (1, stride), (0, pads), (1, dilation), groups)[:, :, 0]


def conv3d(
    x: Any, weight: Any, bias: Any = None, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1, groups: int = 1
) -> Tensor:
    """Convolve (batch, channels, depth, height, width) with a weight of (out, in / groups, depth, height, width).

    The frames that each result reads are first copied side by side, as channels.
    """
    x, weight = _operands("conv3d", x, weight, 3)
    step, *strides = checks.integers("conv3d", "stride", stride, least=1, count=3)
    gap, *dilations = checks.integers("conv3d", "dilation", dilation, least=1, count=3)
    margin, *pads = checks.integers("conv3d", "padding", padding, least=0, count=3)
    x = pad(x, [(0, 0), (0, 0), (margin, margin), (0, 0), (0, 0)])
    batch, _, depth, height, width = x.shape
    starts = range(0, depth - gap * (weight.shape[2] - 1), step)
    if not starts:
        raise ShapeError(f"conv3d: a weight of {weight.shape} does not fit inside the padded {x.shape}")

    taps = [slice_axis(x, 2, range(tap * gap, depth, step)[: len(starts)]) for tap in range(weight.shape[2])]
    pictures = stack(taps, 2).transpose(0, 3, 1, 2, 4, 5).reshape(batch * len(starts), -1, height, width)
    filters = _rearranged(weight, lambda w: w.reshape(len(w), -1, *w.shape[3:]))
    result = conv2d(pictures, filters, bias, strides, pads, dilations, groups)
    return result.reshape(batch, len(starts), *result.shape[1:]).swapaxes(1, 2)


def _spread(x: Tensor, axis: int, stride: int, before: int, after: int) -> Tensor:
    """Put stride - 1 zeros between values along an axis, and pad its ends. A negative end is cut."""
    widths = [(0, 0)] * (x.ndim + 1)
    widths[axis + 1] = (0, stride - 1)
    length = x.shape[axis] * stride
    x = pad(expand_dims(x, axis + 1), widths).reshape(*x.shape[:axis], length, *x.shape[axis + 1 :])
    after -= stride - 1
    widths = [(max(before, 0), max(after, 0)) if each == axis else (0, 0) for each in range(x.ndim)]
    start = max(-before, 0)
    return slice_axis(pad(x, widths), axis, range(start, start + before + length + after))


def _transposed(name: str, axes: int, x: Any, weight: Any, bias: Any, groups: int, sizes: dict[str, Sizes]) -> Tensor:
    """Spread x out with zeros, and convolve it with the flipped weight."""
    x, weight = _operands(name, x, weight, axes)
    groups = checks.integer(name, "groups", groups, least=1)
    if x.shape[1] != len(weight) or len(weight) % groups:
        raise ShapeError(f"{name}: x of shape {x.shape} does not fit a weight of {weight.shape} with groups={groups}")
    strides, pads, extras, dilations = (
        checks.integers(name, role, value, least=int("padding" not in role), count=axes)
        for role, value in sizes.items()
    )
    for i, taps in enumerate(weight.shape[2:]):
        margin = dilations[i] * (taps - 1) - pads[i]
        if extras[i] >= max(strides[i], dilations[i]):
            raise GraphError(f"{name}: output_padding {extras} must be less than the stride or the dilation")
        if (x.shape[2 + i] - 1) * strides[i] + margin - pads[i] + extras[i] < 0:
            raise ShapeError(f"{name}: padding {pads} leaves nothing of the result for shape {x.shape}")
        x = _spread(x, 2 + i, strides[i], margin, margin + extras[i])

    def flipped(w: Any) -> Any:
        by_group = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        return by_group.reshape(-1, *by_group.shape[2:])[(..., *[np.s_[::-1]] * axes)]

    convolve: Callable[..., Tensor] = (conv1d, conv2d, conv3d)[axes - 1]
    spacing: Shape | int = dilations if axes > 1 else dilations[0]
    return convolve(x, _rearranged(weight, flipped), bias, dilation=spacing, groups=groups)


def _define_transposed(axes: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{axes}d"

    def function(
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        sizes = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
        return _transposed(name, axes, x, weight, bias, groups, sizes)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""Apply PyTorch's transposed {axes}-D convolution, with a weight of (in, out / groups, ...).

    It costs as much as a convolution at the size of its result.
    """
    return function


conv_transpose1d = _define_transposed(1)
conv_transpose2d = _define_transposed(2)
conv_transpose3d = _define_transposed(3)
