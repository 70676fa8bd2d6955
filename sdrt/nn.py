"""Layers with named weights, shaped and named as in PyTorch.

Their weights have no values until `load` is called.
"""

from collections.abc import Sequence
from typing import Any

from sdrt import ops
from sdrt.graph.module import Module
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
        return ops.conv2d(x, self.weight, self.bias, self.stride, self.padding)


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
