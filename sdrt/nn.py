"""Layers with named weights, shaped and named as in PyTorch.

Their weights have no values until `load` is called.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from sdrt import ops
from sdrt.graph.module import Module
from sdrt.graph.ops import checks
from sdrt.graph.padding import circular_axes
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import placeholder

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "RMSNorm",
    "placeholder",
]


class Linear(Module):
    """Apply `ops.linear`, with `weight` and `bias`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = placeholder(out_features, in_features)
        self.bias = placeholder(out_features) if bias else None
        # A LoRA that cannot be merged, because the weight is quantised.
        self.low_rank: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias, self.low_rank)


_Sizes = int | Sequence[Any]  # one for all axes, or one for each


class _Convolution(Module):
    """Unlike PyTorch's, it takes `bias` before the options that are seldom given, which go by name."""

    _axes: ClassVar[int]
    _op: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sizes,
        stride: _Sizes = 1,
        padding: _Sizes = 0,
        bias: bool = True,
        *,
        dilation: _Sizes = 1,
        groups: int = 1,
    ) -> None:
        taps = checks.integers(type(self).__name__, "kernel_size", kernel_size, count=self._axes)
        self.weight = placeholder(out_channels, in_channels // groups, *taps)
        self.bias = placeholder(out_channels) if bias else None
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.groups = groups

    def __call__(self, x: Tensor) -> Tensor:
        return type(self)._op(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    """Apply `ops.conv1d`, with `weight` and `bias`."""

    _axes, _op = 1, ops.conv1d


class Conv2d(_Convolution):
    """Apply `ops.conv2d`, with `weight` and `bias`."""

    _axes = 2

    def __call__(self, x: Tensor) -> Tensor:
        padding = self.padding
        if padding and any(circular_axes.get()):
            x, padding = _wrapped(x, padding)
        return ops.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv3d(_Convolution):
    """Apply `ops.conv3d`, with `weight` and `bias`."""

    _axes, _op = 3, ops.conv3d


class _TransposedConvolution(_Convolution):
    def __init__(
        self, in_channels: int, out_channels: int, *sizes: Any, output_padding: _Sizes = 0, **named: Any
    ) -> None:
        super().__init__(in_channels, out_channels, *sizes, **named)
        self.weight = placeholder(in_channels, out_channels // self.groups, *self.weight.shape[2:])
        self.output_padding = output_padding

    def __call__(self, x: Tensor) -> Tensor:
        sizes = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return type(self)._op(x, self.weight, self.bias, *sizes)


class ConvTranspose1d(_TransposedConvolution):
    """Apply `ops.conv_transpose1d`, with `weight` and `bias`. The other arguments are those of `Conv1d`."""

    _axes, _op = 1, ops.conv_transpose1d


class ConvTranspose2d(_TransposedConvolution):
    """Apply `ops.conv_transpose2d`, with `weight` and `bias`. The other arguments are those of `Conv2d`."""

    _axes, _op = 2, ops.conv_transpose2d


class ConvTranspose3d(_TransposedConvolution):
    """Apply `ops.conv_transpose3d`, with `weight` and `bias`. The other arguments are those of `Conv3d`."""

    _axes, _op = 3, ops.conv_transpose3d


def _wrapped(x: Tensor, padding: int | Sequence[Any]) -> tuple[Tensor, list[tuple[int, int]]]:
    """Pad each circular axis from its other end. Return the picture, and the padding that is left to do."""
    pads = [
        (pad, pad) if isinstance(pad, int) else pad for pad in ([padding] * 2 if isinstance(padding, int) else padding)
    ]
    for axis, is_circular in enumerate(circular_axes.get()):
        if is_circular:
            before, after = pads[axis]
            size = x.shape[2 + axis]
            leading = (slice(None),) * (2 + axis)
            spans = [(size - before, size), (0, size), (0, after)]
            x = ops.concat([x[(*leading, slice(*span))] for span in spans if span[0] < span[1]], axis=2 + axis)
            pads[axis] = (0, 0)
    return x, pads


class Embedding(Module):
    """Look up rows of `weight` by their ids."""

    def __init__(self, rows: int, width: int) -> None:
        self.weight = placeholder(rows, width)

    def __call__(self, ids: Tensor) -> Tensor:
        return ops.embedding(ids, self.weight)


class BatchNorm2d(Module):
    """Apply `ops.batch_norm`, always with the stored statistics. It takes any number of axes."""

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = True) -> None:
        self.weight = placeholder(num_features) if affine else None
        self.bias = placeholder(num_features) if affine else None
        self.running_mean = placeholder(num_features)
        self.running_var = placeholder(num_features)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.eps)


BatchNorm1d = BatchNorm3d = BatchNorm2d


class GroupNorm(Module):
    """Apply `ops.group_norm`, with `weight` and `bias`."""

    def __init__(self, groups: int, channels: int, eps: float = 1e-5) -> None:
        self.weight = placeholder(channels)
        self.bias = placeholder(channels)
        self.groups = groups
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.groups, self.weight, self.bias, self.eps)


class LayerNorm(Module):
    """Apply `ops.layer_norm`, with `weight` and `bias`."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.weight = placeholder(width)
        self.bias = placeholder(width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Apply `ops.rms_norm`, with `weight`."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.weight = placeholder(width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, eps=self.eps)
