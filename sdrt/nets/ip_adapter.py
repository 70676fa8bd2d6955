"""IP-Adapter (Ye and others, 2023), in its makers' names: a picture becomes tokens that the UNet attends to."""

from collections.abc import Sequence
from typing import Any

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import multi_head_attention

_HEAD_SIZE = 64


class Projection(nn.Module):
    """Spreads CLIP's pooled vector over a few tokens."""

    reads_pooled = True

    def __init__(self, image_width: int, width: int, tokens: int) -> None:
        self.image_width = image_width
        self.proj = nn.Linear(image_width, tokens * width)
        self.norm = nn.LayerNorm(width)

    def __call__(self, pooled: Tensor) -> Tensor:
        return self.norm(self.proj(pooled).reshape(1, -1, len(self.norm.weight)))


class ResamplerLayer(nn.Module):
    def __init__(self, width: int, inner: int, head_size: int) -> None:
        self.heads = inner // head_size
        self.attn: dict[str, Any] = {
            "norm1": nn.LayerNorm(width),
            "norm2": nn.LayerNorm(width),
            "to_q": nn.Linear(width, inner, bias=False),
            "to_kv": nn.Linear(width, 2 * inner, bias=False),
            "to_out": nn.Linear(inner, width, bias=False),
        }
        self.ff: dict[str, Any] = {
            "0": nn.LayerNorm(width),
            "1": nn.Linear(width, 4 * width, bias=False),
            "3": nn.Linear(4 * width, width, bias=False),
        }

    def __call__(self, tokens: Tensor, states: Tensor) -> Tensor:
        attn = self.attn
        queries = attn["norm2"](tokens)
        k, v = ops.split(attn["to_kv"](ops.concat([attn["norm1"](states), queries], axis=1)), 2, axis=-1)
        tokens = tokens + attn["to_out"](multi_head_attention(attn["to_q"](queries), k, v, self.heads))
        return tokens + self.ff["3"](ops.gelu(self.ff["1"](self.ff["0"](tokens))))


class Perceiver(nn.Module):
    """A few tokens attend to CLIP's states."""

    def __init__(self, image_width: int, width: int, hidden: int, inner: int, depth: int, head_size: int) -> None:
        self.image_width = image_width
        self.proj_in = nn.Linear(image_width, hidden)
        self.layers = [ResamplerLayer(hidden, inner, head_size) for _ in range(depth)]
        self.proj_out = nn.Linear(hidden, width)
        self.norm_out = nn.LayerNorm(width)

    def resample(self, tokens: Tensor, states: Tensor) -> Tensor:
        states = self.proj_in(states)
        for layer in self.layers:
            tokens = layer(tokens, states)
        return self.norm_out(self.proj_out(tokens))


class Resampler(Perceiver):
    """That of the Plus versions, whose tokens are learned."""

    reads_pooled = False

    def __init__(self, image_width: int, width: int, tokens: int, hidden: int, inner: int, depth: int) -> None:
        super().__init__(image_width, width, hidden, inner, depth, _HEAD_SIZE)
        self.latents = nn.placeholder(1, tokens, hidden)

    def __call__(self, states: Tensor) -> Tensor:
        return self.resample(self.latents, states)


class IpAdapter(nn.Module):
    def __init__(self, image_proj: Projection | Resampler, width: int, layer_widths: Sequence[int]) -> None:
        """`layer_widths` are those of the UNet's cross-attention layers, which have the odd numbers in a file."""
        self.image_proj = image_proj
        self.ip_adapter = {
            str(2 * number + 1): {name: nn.Linear(width, layer_width, bias=False) for name in ("to_k_ip", "to_v_ip")}
            for number, layer_width in enumerate(layer_widths)
        }
