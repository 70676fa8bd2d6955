"""The encoder of T5 1.1 (Raffel and others, 2020) and of UMT5: transformers' T5EncoderModel and UMT5EncoderModel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import QKV, FeedForward, attend, geglu, split_heads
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


def _relative_position_buckets(tokens: int, config: T5Config) -> NDArray[Any]:
    """Find the bucket of each key's distance from each query, as (queries, keys).

    Half the buckets are for keys that come later. Of each half, half count single steps, and the
    rest grow geometrically.
    """
    per_direction = config.relative_attention_num_buckets // 2
    exact = per_direction // 2
    offset = np.arange(tokens) - np.arange(tokens)[:, None]
    distance = np.abs(offset)

    log_range = np.log(config.relative_attention_max_distance / exact)
    fraction = np.log(np.maximum(distance, 1) / exact) / log_range
    far_bucket = exact + (fraction * (per_direction - exact) + 1e-9).astype(int)
    far_bucket = np.minimum(far_bucket, per_direction - 1)

    bucket = np.where(distance < exact, distance, far_bucket)
    return np.where(offset > 0, bucket + per_direction, bucket)


def _bias_table(config: T5Config) -> nn.Embedding:
    return nn.Embedding(config.relative_attention_num_buckets, config.num_heads)


class Layer(nn.Module):
    def __init__(self, config: T5Config, has_own_bias: bool) -> None:
        width = config.d_model
        inner = config.num_heads * config.d_kv
        self.head_size = config.d_kv
        self.norm1 = nn.RMSNorm(width, config.layer_norm_epsilon)
        self.norm2 = nn.RMSNorm(width, config.layer_norm_epsilon)
        self.q = nn.Linear(width, inner, bias=False)
        self.k = nn.Linear(width, inner, bias=False)
        self.v = nn.Linear(width, inner, bias=False)
        self.out = nn.Linear(inner, width, bias=False)
        self.mlp = FeedForward(width, config.d_ff, geglu, bias=False)
        self.position_bias = _bias_table(config) if has_own_bias else None

    def __call__(self, x: Tensor, position_bias: Tensor) -> Tensor:
        with block("t5"):
            h = self.norm1(x)
            q = split_heads(self.q(h), self.head_size)
            k = split_heads(self.k(h), self.head_size)
            v = split_heads(self.v(h), self.head_size)
            x = x + self.out(attend(QKV(q, k, v), mask=position_bias, scale=1))
            return x + self.mlp(self.norm2(x))


class T5(nn.Module):
    def __init__(self, values: Mapping[str, Any], bias_in_every_layer: bool = False) -> None:
        self.config = config = from_json(T5Config, values)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.position_bias = _bias_table(config)  # the first layer's, which in T5 serves them all
        self.layers = [Layer(config, bias_in_every_layer and number > 0) for number in range(config.num_layers)]
        self.norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Encode `x`: rows of `embed_tokens` that the caller has looked up, as (tokens, width)."""
        buckets = _relative_position_buckets(len(x), self.config)

        def looked_up(table: nn.Embedding) -> Tensor:
            bias = ops.embedding(buckets, table.weight).transpose(2, 0, 1)  # (heads, queries, keys)
            return bias if mask is None else bias + mask

        shared = looked_up(self.position_bias)
        for layer in self.layers:
            x = layer(x, looked_up(layer.position_bias) if layer.position_bias else shared)
        return self.norm(x)
