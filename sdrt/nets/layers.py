"""The layers that UNets and VAEs are built from. Shapes are (batch, channels, height, width)."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from sdrt import nn, ops
from sdrt.graph.node import block
from sdrt.graph.tensor import Tensor

Layer = Callable[[Tensor], Any]


def in_turn(layers: Iterable[Layer], x: Tensor) -> Any:
    return functools.reduce(lambda value, layer: layer(value), layers, x)


def to_tokens(x: Tensor) -> Tensor:
    """To (batch, pixels, channels)."""
    return x.transpose(0, 2, 3, 1).reshape(len(x), -1, x.shape[1])


def from_tokens(tokens: Tensor, height: int, width: int) -> Tensor:
    return tokens.reshape(len(tokens), height, width, -1).transpose(0, 3, 1, 2)


def multi_head(q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool = False) -> Tensor:
    """Attention on (batch, tokens, heads * size)."""
    q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (q, k, v))
    return ops.attention(q, k, v, causal=causal).swapaxes(1, 2).reshape(len(q), q.shape[2], -1)


class TimeEmbedding(nn.Module):
    def __init__(
        self, inputs: int, width: int, condition: int | None = None, inner: int = 0, bias: bool = True
    ) -> None:
        self.linear_1, self.linear_2 = nn.Linear(inputs, inner or width, bias), nn.Linear(inner or width, width, bias)
        self.cond_proj = nn.Linear(condition, inputs, bias=False) if condition else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear_2(ops.silu(self.linear_1(x)))


class Resnet(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int | None, groups: int, eps: float) -> None:
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs, eps), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time_emb_proj = nn.Linear(time_width, outputs) if time_width else None
        self.norm2, self.conv2 = nn.GroupNorm(groups, outputs, eps), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None

    def __call__(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        """`time` is the time embedding after its SiLU."""
        with block("resnet"):
            h = self.conv1(ops.silu(self.norm1(x)))
            if self.time_emb_proj and time is not None:
                h += self.time_emb_proj(time)[:, :, None, None]
            return self.conv2(ops.silu(self.norm2(h))) + (self.conv_shortcut(x) if self.conv_shortcut else x)


class PixelAttention(nn.Module):
    def __init__(self, channels: int, heads: int, groups: int, eps: float) -> None:
        self.group_norm, self.heads = nn.GroupNorm(groups, channels, eps), heads
        self.to_q, self.to_k, self.to_v = (nn.Linear(channels, channels) for _ in range(3))
        self.to_out = [nn.Linear(channels, channels)]

    def __call__(self, x: Tensor) -> Tensor:
        with block("attention"):
            h = to_tokens(self.group_norm(x))
            h = multi_head(self.to_q(h), self.to_k(h), self.to_v(h), self.heads)
            return from_tokens(self.to_out[0](h) + to_tokens(x), *x.shape[2:])


class Downsample(nn.Module):
    def __init__(self, channels: int, padding: int) -> None:
        """No padding means a row below and a column to the right."""
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=padding or ((0, 1), (0, 1)))

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(x)


class Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def __call__(self, x: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        """Doubles the size, unless given one."""
        return self.conv(ops.upsample(x, 2, size))


class Stage(nn.Module):
    """The resnets at one resolution. The first so many are each followed by an attention."""

    def __init__(self, resnets: Iterable[Resnet], attentions: Iterable[Callable[..., Tensor]] = ()) -> None:
        self.resnets, self.attentions = list(resnets), list(attentions)
        self.downsamplers: list[Downsample] = []
        self.upsamplers: list[Upsample] = []

    def layer(self, i: int, x: Tensor, time: Tensor | None = None, *context: Tensor) -> Tensor:
        x = self.resnets[i](x, time)
        return self.attentions[i](x, *context) if i < len(self.attentions) else x

    def layers(self, time: Tensor | None = None, *context: Tensor) -> list[Layer]:
        def bound(i: int) -> Layer:
            return lambda x: self.layer(i, x, time, *context)

        return [*map(bound, range(len(self.resnets))), *self.downsamplers, *self.upsamplers]

    def __call__(self, x: Tensor, time: Tensor | None = None, *context: Tensor) -> Tensor:
        return in_turn(self.layers(time, *context), x)
