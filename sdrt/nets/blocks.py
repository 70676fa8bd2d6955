"""What the transformers are built from. They take one sequence at a time, as (tokens, width)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sdrt import nn, ops
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.positions import Rope


def modulate(x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    """Scale and shift normed tokens, as in adaptive layer norm (adaLN)."""
    scaled = x * (1 + scale)
    return scaled if shift is None else scaled + shift


class Modulation(NamedTuple):
    """The adaLN vectors of one layer: `shift` and `scale` for its input, `gate` for its output."""

    shift: Tensor | None
    scale: Tensor
    gate: Tensor

    @classmethod
    def split(cls, vectors: Tensor) -> "Modulation":
        """Split a projection that is three times the model's width."""
        shift, scale, gate = ops.split(vectors, 3, axis=-1)
        return cls(shift, scale, gate)

    def apply(self, x: Tensor) -> Tensor:
        return modulate(x, self.scale, self.shift)


class BlockModulation(NamedTuple):
    """The modulation of a block's two layers."""

    attention: Modulation
    mlp: Modulation

    @classmethod
    def split(cls, vectors: Tensor) -> "BlockModulation":
        """Split a projection that is six times the model's width."""
        parts = ops.split(vectors, 6, axis=-1)
        return cls(attention=Modulation(*parts[:3]), mlp=Modulation(*parts[3:]))


class QKV(NamedTuple):
    """Queries, keys and values, each (tokens, heads, head size)."""

    q: Tensor
    k: Tensor
    v: Tensor

    def concat(self, other: "QKV") -> "QKV":
        """Append another sequence's tokens, for joint attention over both."""
        q = ops.concat([self.q, other.q])
        k = ops.concat([self.k, other.k])
        v = ops.concat([self.v, other.v])
        return QKV(q, k, v)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.reshape(len(x), -1, head_size)  # (tokens, heads, head size)


def attend(qkv: QKV, **options: Any) -> Tensor:
    """Compute attention and merge the heads. `options` are those of `ops.attention`."""
    q, k, v = (x.swapaxes(0, 1) for x in qkv)  # (heads, tokens, head size)
    attended = ops.attention(q, k, v, **options)
    return attended.swapaxes(0, 1).reshape(len(qkv.q), -1)  # (tokens, width)


class Attention(nn.Module):
    """Self-attention whose queries and keys are usually normed and then rotated.

    Without `project_out` it has no last layer, and the block that holds it calls `qkv`.
    """

    def __init__(
        self, width: int, head_size: int, bias: bool, eps: float, project_out: bool = True, normed: bool = True
    ) -> None:
        self.head_size = head_size
        self.normed = normed
        self.q = nn.Linear(width, width, bias)
        self.k = nn.Linear(width, width, bias)
        self.v = nn.Linear(width, width, bias)
        if normed:
            self.q_norm = nn.RMSNorm(head_size, eps)
            self.k_norm = nn.RMSNorm(head_size, eps)
        if project_out:
            self.out = nn.Linear(width, width, bias)

    def qkv(self, x: Tensor, rope: Rope | None) -> QKV:
        """Project tokens to queries, keys and values that are ready for `attend`."""
        q = split_heads(self.q(x), self.head_size)
        k = split_heads(self.k(x), self.head_size)
        v = split_heads(self.v(x), self.head_size)
        if self.normed:
            q = self.q_norm(q)
            k = self.k_norm(k)
        return QKV(rope(q), rope(k), v) if rope else QKV(q, k, v)

    def __call__(self, x: Tensor, rope: Rope | None) -> Tensor:
        return self.out(attend(self.qkv(x, rope)))


GatedActivation = Callable[[Tensor, Tensor], Tensor]  # of the up projection and the gate's


def swiglu(up: Tensor, gate: Tensor) -> Tensor:
    return ops.silu(gate) * up


def geglu(up: Tensor, gate: Tensor) -> Tensor:
    return ops.gelu(gate, "tanh") * up


def situ(up: Tensor, gate: Tensor) -> Tensor:
    """Compute SwiGLU with both factors capped softly, so that it stays below 100."""
    return 100 * (ops.tanh(gate / 4) * ops.sigmoid(gate) * ops.tanh(up / 25))


class FeedForward(nn.Module):
    """A two-layer MLP with a gated activation or, where `gating` is None, a plain GELU.

    Without `project_out` it has no last layer, and the block that holds it calls `hidden`.
    """

    def __init__(
        self,
        width: int,
        inner: int,
        gating: GatedActivation | None,
        bias: bool,
        project_out: bool = True,
    ) -> None:
        self.gating = gating
        self.up = nn.Linear(width, inner, bias)
        if gating:
            self.gate = nn.Linear(width, inner, bias)
        if project_out:
            self.down = nn.Linear(inner, width, bias)

    def hidden(self, x: Tensor) -> Tensor:
        """Run the first layer and the activation, giving (tokens, inner)."""
        if self.gating:
            return self.gating(self.up(x), self.gate(x))
        return ops.gelu(self.up(x), "tanh")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.hidden(x))


def patchify(latent: Tensor, patch: int, channels_first: bool = True) -> Tensor:
    """Make a token of each square of `patch` by `patch` pixels, row by row.

    `channels_first` says whether a token's values are ordered by channel or by pixel.
    """
    channels, height, width = latent.shape
    order = (1, 3, 0, 2, 4) if channels_first else (1, 3, 2, 4, 0)
    x = latent.reshape(channels, height // patch, patch, width // patch, patch)
    x = x.transpose(order)  # rows and columns of patches come first
    return x.reshape(-1, channels * patch**2)


def unpatchify(tokens: Tensor, shape: Shape, patch: int, channels_first: bool = True) -> Tensor:
    """Undo `patchify`, giving a latent of `shape`: (channels, height, width)."""
    rows, columns = patch_grid(shape, patch)
    if channels_first:
        x = tokens.reshape(rows, columns, -1, patch, patch).transpose(2, 0, 3, 1, 4)
    else:
        x = tokens.reshape(rows, columns, patch, patch, -1).transpose(4, 0, 2, 1, 3)
    return x.reshape(shape)  # from (channels, rows, patch, columns, patch)


def patch_grid(shape: Shape, patch: int) -> tuple[int, int]:
    """Count the rows and the columns of patches in a latent of `shape`."""
    _, height, width = shape
    return height // patch, width // patch
