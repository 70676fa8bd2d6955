"""Causal language models as text encoders: Llama, Qwen3, and Qwen3.5, most of whose layers attend linearly."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.graph.node import block
from sdrt.graph.ops.recurrence import gated_delta
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import FeedForward, attend, heads_of, swiglu
from sdrt.nets.config import from_json
from sdrt.nets.positions import Rope, grid


@dataclass(frozen=True)
class DecoderConfig:
    kind: str = "qwen3"  # or llama, or qwen3_5
    vocab_size: int = 151936
    width: int = 2560
    inner: int = 9728
    layers: int = 36
    heads: int = 32
    shared_heads: int = 8
    head_size: int = 128
    rotated_share: float = 1
    rope_theta: float = 1e6
    eps: float = 1e-6
    linear_layers: Sequence[int] = ()
    linear_key_heads: int = 16
    linear_heads: int = 32
    linear_size: int = 128
    taps: int = 4
    llama_cpp_order: bool = False  # its files pair Llama's channels as neighbours, and deal value heads out in turn


class FullAttention(nn.Module):
    def __init__(self, c: DecoderConfig) -> None:
        self.config, inner = c, c.heads * c.head_size
        self.q = nn.Linear(c.width, inner * (2 if c.kind == "qwen3_5" else 1), bias=False)
        self.k, self.v = (nn.Linear(c.width, c.shared_heads * c.head_size, bias=False) for _ in range(2))
        self.out = nn.Linear(inner, c.width, bias=False)
        if c.kind != "llama":
            self.q_norm, self.k_norm = nn.RMSNorm(c.head_size, c.eps), nn.RMSNorm(c.head_size, c.eps)

    def __call__(self, x: Tensor, rope: Rope, mask: Tensor | None) -> Tensor:
        c = self.config
        q, *gate = ops.split(self.q(x).reshape(len(x), c.heads, -1), 2 if c.kind == "qwen3_5" else 1, -1)
        k, v = heads_of(self.k(x), c.head_size), heads_of(self.v(x), c.head_size)
        if c.kind != "llama":
            q, k = self.q_norm(q), self.k_norm(k)
        seen = attend(rope(q), rope(k), v, mask=mask, causal=True)
        return self.out(seen * ops.sigmoid(gate[0].reshape(seen.shape)) if gate else seen)


class LinearAttention(nn.Module):
    def __init__(self, c: DecoderConfig) -> None:
        self.config, values = c, c.linear_heads * c.linear_size
        channels = 2 * c.linear_key_heads * c.linear_size + values
        self.in_proj_qkv, self.in_proj_z = (nn.Linear(c.width, size, bias=False) for size in (channels, values))
        self.in_proj_a, self.in_proj_b = (nn.Linear(c.width, c.linear_heads, bias=False) for _ in range(2))
        self.taps = nn.placeholder(channels, c.taps)
        self.A_log, self.dt_bias = nn.placeholder(c.linear_heads), nn.placeholder(c.linear_heads)
        self.norm, self.out_proj = nn.RMSNorm(c.linear_size, c.eps), nn.Linear(values, c.width, bias=False)

    def _for_each_value_head(self, x: Tensor) -> Tensor:
        """Of unit length, and repeated for the value heads that share it."""
        c, (tokens, heads, size) = self.config, x.shape
        unit, copies = ops.rms_norm(x, eps=1e-6 / size) * size**-0.5, c.linear_heads // heads
        if c.llama_cpp_order:
            return ops.broadcast_to(unit[:, None], (tokens, copies, heads, size)).reshape(tokens, -1, size)
        return ops.broadcast_to(unit[:, :, None], (tokens, heads, copies, size)).reshape(tokens, -1, size)

    def __call__(self, x: Tensor) -> Tensor:
        c, earlier = self.config, ops.pad(self.in_proj_qkv(x), [(self.config.taps - 1, 0), (0, 0)])
        mixed = functools.reduce(operator.add, (earlier[i : i + len(x)] * self.taps[:, i] for i in range(c.taps)))
        q, k, v = ops.split(heads_of(ops.silu(mixed), c.linear_size), [c.linear_key_heads, 2 * c.linear_key_heads], 1)
        log_decay = -ops.exp(self.A_log) * ops.softplus(self.in_proj_a(x) + self.dt_bias)
        q, k = self._for_each_value_head(q), self._for_each_value_head(k)
        seen = self.norm(gated_delta(q, k, v, log_decay, ops.sigmoid(self.in_proj_b(x))))
        return self.out_proj(seen.reshape(len(x), -1) * ops.silu(self.in_proj_z(x)))


class Layer(nn.Module):
    def __init__(self, c: DecoderConfig, linear: bool) -> None:
        self.norm1, self.norm2 = nn.RMSNorm(c.width, c.eps), nn.RMSNorm(c.width, c.eps)
        self.attn = LinearAttention(c) if linear else FullAttention(c)
        self.mlp = FeedForward(c.width, c.inner, swiglu, bias=False)

    def __call__(self, x: Tensor, rope: Rope, mask: Tensor | None) -> Tensor:
        with block("decoder"):
            h = self.norm1(x)
            x += self.attn(h) if isinstance(self.attn, LinearAttention) else self.attn(h, rope, mask)
            return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, config: Mapping[str, Any], normed: bool = True) -> None:
        """`normed`: its last states are used, and they pass through the final norm."""
        self.config = c = from_json(DecoderConfig, config)
        self.embed_tokens = nn.Embedding(c.vocab_size, c.width)
        self.layers = [Layer(c, number in c.linear_layers) for number in range(c.layers)]
        self.norm = nn.RMSNorm(c.width, c.eps) if normed else None

    def __call__(self, x: Tensor, mask: Tensor | None, *depths: int) -> Tensor:
        """The states after each of these numbers of layers, side by side. `x` holds rows of `embed_tokens`."""
        c, states = self.config, [x]
        neighbours = c.kind == "llama" and c.llama_cpp_order
        rope = Rope(grid(range(len(x))), [int(c.head_size * c.rotated_share)], c.rope_theta, neighbours)
        for layer in self.layers[: max(depths)]:
            states.append(layer(states[-1], rope, mask))
        return ops.concat([self.norm(states[depth]) if self.norm else states[depth] for depth in depths], -1)
