"""The layers that UNets and VAEs are built from. Shapes are (batch, channels, height, width)."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor

Layer = Callable[[Tensor], Any]
AttentionLayer = Callable[..., Tensor]  # takes the pixels, and the context if it attends to one


def apply_layers(layers: Iterable[Layer], x: Tensor) -> Any:
    """Apply the layers one after another, like `torch.nn.Sequential`."""
    for layer in layers:
        x = layer(x)
    return x


def to_tokens(x: Tensor) -> Tensor:
    """Make a token of each pixel, giving (batch, pixels, channels)."""
    batch, channels, _, _ = x.shape
    return x.transpose(0, 2, 3, 1).reshape(batch, -1, channels)


def from_tokens(tokens: Tensor, height: int, width: int) -> Tensor:
    """Undo `to_tokens`."""
    return tokens.reshape(len(tokens), height, width, -1).transpose(0, 3, 1, 2)


def on_rows(function: Callable[..., Tensor], *pictures: Tensor) -> Tensor:
    """Apply pointwise ops to pictures of one shape, as rows of (width * channels), where they fuse into one kernel.

    That is how the pictures lie in memory, so nothing is copied.
    """
    batch, channels, height, width = pictures[0].shape
    rows = function(*(x.transpose(0, 2, 3, 1).reshape(batch * height, -1) for x in pictures))
    return rows.reshape(batch, height, width, channels).transpose(0, 3, 1, 2)


def multi_head_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool = False) -> Tensor:
    """Compute attention on tensors of (batch, tokens, heads * head size)."""

    def split_heads(x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        return x.reshape(batch, tokens, heads, -1).swapaxes(1, 2)  # (batch, heads, tokens, head size)

    batch, queries, _ = q.shape
    attended = ops.attention(split_heads(q), split_heads(k), split_heads(v), causal=causal)
    return attended.swapaxes(1, 2).reshape(batch, queries, -1)


class TimeEmbedding(nn.Module):
    """The two-layer MLP that embeds a timestep's sinusoids, or another vector.

    With a `condition_width` it also holds `cond_proj`, which the caller adds to the input.
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        condition_width: int | None = None,
        inner: int = 0,
        bias: bool = True,
    ) -> None:
        inner = inner or width
        self.linear_1 = nn.Linear(in_features, inner, bias)
        self.linear_2 = nn.Linear(inner, width, bias)
        self.cond_proj = nn.Linear(condition_width, in_features, bias=False) if condition_width else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear_2(ops.silu(self.linear_1(x)))


class Resnet(nn.Module):
    """Two convolutions with the time added between them: diffusers' ResnetBlock2D."""

    def __init__(self, in_channels: int, out_channels: int, time_width: int | None, groups: int, eps: float) -> None:
        self.norm1 = nn.GroupNorm(groups, in_channels, eps)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.time_emb_proj = nn.Linear(time_width, out_channels) if time_width else None
        self.norm2 = nn.GroupNorm(groups, out_channels, eps)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(in_channels, out_channels, 1) if in_channels != out_channels else None

    def __call__(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        """Run the block. `time` is the time embedding after its SiLU."""
        with block("resnet"):
            h = self.conv1(ops.silu(self.norm1(x)))
            if self.time_emb_proj and time is not None:
                h = h + self.time_emb_proj(time)[:, :, None, None]
            h = self.conv2(ops.silu(self.norm2(h)))
            shortcut = self.conv_shortcut(x) if self.conv_shortcut else x
            return h + shortcut


class PixelAttention(nn.Module):
    """Self-attention among all pixels, added to its input."""

    def __init__(self, channels: int, heads: int, groups: int, eps: float) -> None:
        self.heads = heads
        self.group_norm = nn.GroupNorm(groups, channels, eps)
        self.to_q = nn.Linear(channels, channels)
        self.to_k = nn.Linear(channels, channels)
        self.to_v = nn.Linear(channels, channels)
        self.to_out = [nn.Linear(channels, channels)]

    def __call__(self, x: Tensor) -> Tensor:
        _, _, height, width = x.shape
        with block("attention"):
            h = to_tokens(self.group_norm(x))
            h = multi_head_attention(self.to_q(h), self.to_k(h), self.to_v(h), self.heads)
            h = self.to_out[0](h) + to_tokens(x)
            return from_tokens(h, height, width)


class Downsample(nn.Module):
    """Halves the size. A `padding` of 0 means a row below and a column to the right."""

    def __init__(self, channels: int, padding: int) -> None:
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=padding or ((0, 1), (0, 1)))

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(x)


class Upsample(nn.Module):
    """Doubles the size, unless it is called with one."""

    def __init__(self, channels: int) -> None:
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def __call__(self, x: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        return self.conv(ops.upsample(x, 2, size))


class Stage(nn.Module):
    """A part of a VAE that is one level by itself when it runs in strips. It may end by changing the size."""


class ResnetStack(nn.Module):
    """The resnets at one resolution: diffusers' down, mid and up blocks.

    Resnet `i` is followed by attention `i`, if there is one. The owner may add a resampler.
    """

    def __init__(self, resnets: Iterable[Resnet], attentions: Iterable[AttentionLayer] = ()) -> None:
        self.resnets = list(resnets)
        self.attentions = list(attentions)
        self.downsamplers: list[Downsample] = []
        self.upsamplers: list[Upsample] = []

    def run_layer(self, i: int, x: Tensor, time: Tensor | None = None, context: Tensor | None = None) -> Tensor:
        """Run resnet `i` and its attention."""
        x = self.resnets[i](x, time)
        if i >= len(self.attentions):
            return x
        attention = self.attentions[i]
        return attention(x) if context is None else attention(x, context)

    def layers(self, time: Tensor | None = None, context: Tensor | None = None) -> list[Layer]:
        """List the stack's steps as functions of the pixels alone."""
        resnets = [functools.partial(self.run_layer, i, time=time, context=context) for i in range(len(self.resnets))]
        return [*resnets, *self.downsamplers, *self.upsamplers]

    def __call__(self, x: Tensor, time: Tensor | None = None, context: Tensor | None = None) -> Tensor:
        return apply_layers(self.layers(time, context), x)
