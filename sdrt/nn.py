"""Layers with named weights, shaped and named as in PyTorch.

Their weights have no values until `load` is called.
"""

from collections.abc import Sequence
from typing import Any

from sdrt import ops
from sdrt.graph.module import Module
from sdrt.graph.padding import circular_axes
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import placeholder

__all__ = ["Conv2d", "Embedding", "GroupNorm", "LayerNorm", "Linear", "Module", "RMSNorm", "placeholder"]


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = placeholder(out_features, in_features)
        self.bias = placeholder(out_features) if bias else None
        # A LoRA that cannot be merged, because the weight is quantised.
        self.low_rank: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias, self.low_rank)


class Conv2d(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | Sequence[Any] = 0,
        bias: bool = True,
    ) -> None:
        self.weight = placeholder(out_channels, in_channels, kernel_size, kernel_size)
        self.bias = placeholder(out_channels) if bias else None
        self.stride = stride
        self.padding = padding

    def __call__(self, x: Tensor) -> Tensor:
        padding = self.padding
        if padding and any(circular_axes.get()):
            x, padding = _wrapped(x, padding)
        return ops.conv2d(x, self.weight, self.bias, self.stride, padding)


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
    def __init__(self, rows: int, width: int) -> None:
        self.weight = placeholder(rows, width)

    def __call__(self, ids: Tensor) -> Tensor:
        return ops.embedding(ids, self.weight)


class GroupNorm(Module):
    def __init__(self, groups: int, channels: int, eps: float = 1e-5) -> None:
        self.weight = placeholder(channels)
        self.bias = placeholder(channels)
        self.groups = groups
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.groups, self.weight, self.bias, self.eps)


class LayerNorm(Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.weight = placeholder(width)
        self.bias = placeholder(width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.weight = placeholder(width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, eps=self.eps)
