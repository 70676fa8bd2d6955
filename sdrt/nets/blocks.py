"""What the transformers are built from. They take one sequence at a time, as (tokens, width)."""

from collections.abc import Callable
from typing import Any

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.positions import Rope


def modulate(x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    return x * (1 + scale) if shift is None else x * (1 + scale) + shift


def heads_of(x: Tensor, size: int) -> Tensor:
    return x.reshape(len(x), -1, size)


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """From (tokens, heads, size) to (tokens, width)."""
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    return ops.attention(q, k, v, **options).swapaxes(0, 1).reshape(q.shape[1], -1)


class Attention(nn.Module):
    """Queries and keys are normed and then rotated."""

    def __init__(self, width: int, head_size: int, bias: bool, eps: float, projects: bool = True) -> None:
        self.q, self.k, self.v = (nn.Linear(width, width, bias) for _ in range(3))
        self.q_norm, self.k_norm = nn.RMSNorm(head_size, eps), nn.RMSNorm(head_size, eps)
        if projects:
            self.out = nn.Linear(width, width, bias)

    def qkv(self, x: Tensor, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (heads_of(layer(x), len(self.q_norm.weight)) for layer in (self.q, self.k, self.v))
        return rope(self.q_norm(q)), rope(self.k_norm(k)), v

    def __call__(self, x: Tensor, rope: Rope) -> Tensor:
        return self.out(attend(*self.qkv(x, rope)))


Gate = Callable[[Tensor, Tensor], Tensor]


def swiglu(up: Tensor, gate: Tensor) -> Tensor:
    return ops.silu(gate) * up


def situ(up: Tensor, gate: Tensor) -> Tensor:
    """SwiGLU with both factors capped softly, so that it stays below 100."""
    return 100 * (ops.tanh(gate / 4) * ops.sigmoid(gate) * ops.tanh(up / 25))


class FeedForward(nn.Module):
    """Without a `gating` it has a GELU."""

    def __init__(self, width: int, inner: int, gating: Gate | None, bias: bool, projects: bool = True) -> None:
        self.up, self.gating = nn.Linear(width, inner, bias), gating
        if gating:
            self.gate = nn.Linear(width, inner, bias)
        if projects:
            self.down = nn.Linear(inner, width, bias)

    def hidden(self, x: Tensor) -> Tensor:
        return self.gating(self.up(x), self.gate(x)) if self.gating else ops.gelu(self.up(x), "tanh")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.hidden(x))


def to_patches(x: Tensor, size: int, channels_first: bool = True) -> Tensor:
    """From (channels, height, width) to a token for each square of pixels."""
    channels, height, width = x.shape
    squares = x.reshape(channels, height // size, size, width // size, size)
    return squares.transpose((1, 3, 0, 2, 4) if channels_first else (1, 3, 2, 4, 0)).reshape(-1, channels * size**2)


def from_patches(tokens: Tensor, like: Tensor, size: int, channels_first: bool = True) -> Tensor:
    _, height, width = like.shape
    squares = tokens.reshape(height // size, width // size, *((-1, size, size) if channels_first else (size, size, -1)))
    return squares.transpose((2, 0, 3, 1, 4) if channels_first else (4, 0, 2, 1, 3)).reshape(like.shape)
