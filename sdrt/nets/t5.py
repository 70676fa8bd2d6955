"""The encoder of T5 1.1 (Raffel and others, 2020): transformers' T5EncoderModel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt import nn, ops
from sdrt.graph.node import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import FeedForward, attend, heads_of
from sdrt.nets.config import from_json


@dataclass(frozen=True)
class T5Config:
    vocab_size: int = 32128
    d_model: int = 4096
    d_ff: int = 10240
    d_kv: int = 64
    num_heads: int = 64
    num_layers: int = 24
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6


def _geglu(up: Tensor, gate: Tensor) -> Tensor:
    return ops.gelu(gate, "tanh") * up


def _buckets(tokens: int, c: T5Config) -> NDArray[Any]:
    """Half are for keys that come later. Of each half, half count single steps, and the rest grow geometrically."""
    half, offsets = c.relative_attention_num_buckets // 2, np.arange(tokens) - np.arange(tokens)[:, None]
    near, distance = half // 2, np.abs(offsets)
    growth = np.log(np.maximum(distance, 1) / near) / np.log(c.relative_attention_max_distance / near)
    far = np.minimum(near + (growth * (half - near) + 1e-9).astype(int), half - 1)
    return np.where(distance < near, distance, far) + half * (offsets > 0)


class Layer(nn.Module):
    def __init__(self, c: T5Config) -> None:
        inner, self.head_size = c.num_heads * c.d_kv, c.d_kv
        self.norm1, self.norm2 = (nn.RMSNorm(c.d_model, c.layer_norm_epsilon) for _ in range(2))
        self.q, self.k, self.v = (nn.Linear(c.d_model, inner, bias=False) for _ in range(3))
        self.out, self.mlp = nn.Linear(inner, c.d_model, bias=False), FeedForward(c.d_model, c.d_ff, _geglu, False)

    def __call__(self, x: Tensor, bias: Tensor) -> Tensor:
        with block("t5"):
            h = self.norm1(x)
            q, k, v = (heads_of(layer(h), self.head_size) for layer in (self.q, self.k, self.v))
            x += self.out(attend(q, k, v, mask=bias, scale=1))
            return x + self.mlp(self.norm2(x))


class T5(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = c = from_json(T5Config, config)
        self.embed_tokens = nn.Embedding(c.vocab_size, c.d_model)
        self.position_bias = nn.Embedding(c.relative_attention_num_buckets, c.num_heads)
        self.layers, self.norm = [Layer(c) for _ in range(c.num_layers)], nn.RMSNorm(c.d_model, c.layer_norm_epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` holds rows of `embed_tokens`."""
        bias = ops.embedding(_buckets(len(x), self.config), self.position_bias.weight).transpose(2, 0, 1)
        for layer in self.layers:
            x = layer(x, bias)
        return self.norm(x)
