"""Causal language models as text encoders: Llama and Mistral, Qwen2.5-VL, Qwen3, Qwen3-VL and Qwen3.5.

Most of Qwen3.5's layers have linear attention.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.ops.recurrence import gated_delta
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import QKV, FeedForward, attend, split_heads, swiglu
from sdrt.nets.config import from_json
from sdrt.nets.positions import Rope, grid


@dataclass(frozen=True)
class DecoderConfig:
    kind: str = "qwen3"  # or llama, qwen2_5_vl, qwen3_vl or qwen3_5
    vocab_size: int = 151936
    width: int = 2560
    inner: int = 9728
    layers: int = 36
    heads: int = 32
    shared_heads: int = 8  # of keys and values
    head_size: int = 128
    rotated_share: float = 1  # of a head's channels, by RoPE
    rope_theta: float = 1e6
    rope_sections: Sequence[int] = (24, 20, 20)  # a VL's pairs of channels for time, rows and columns
    eps: float = 1e-6
    linear_layers: Sequence[int] = ()  # the numbers of the layers with linear attention
    linear_key_heads: int = 16
    linear_heads: int = 32  # of values
    linear_size: int = 128  # of a head
    taps: int = 4  # the kernel size of the linear attention's convolution
    # llama.cpp's files pair Llama's channels as neighbours, and deal value heads out in turn.
    llama_cpp_order: bool = False


class Placement(NamedTuple):
    """What a vision-language model takes beside its tokens."""

    cos: Any  # RoPE's tables, as (tokens, 1, head size / 2)
    sin: Any
    additions: Sequence[Any]  # features of pictures as (tokens, width), to add after each of the first layers


Rotation = Callable[[Tensor], Tensor]


class FullAttention(nn.Module):
    """Causal grouped-query attention. Qwen3 norms queries and keys, and Qwen3.5 gates the result."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.gated = config.kind == "qwen3_5"
        self.qk_norm = config.kind.startswith("qwen3")
        bias = config.kind == "qwen2_5_vl"
        q_width = config.heads * config.head_size
        kv_width = config.shared_heads * config.head_size
        self.q = nn.Linear(config.width, 2 * q_width if self.gated else q_width, bias)
        self.k = nn.Linear(config.width, kv_width, bias)
        self.v = nn.Linear(config.width, kv_width, bias)
        self.out = nn.Linear(q_width, config.width, bias=False)
        if self.qk_norm:
            self.q_norm = nn.RMSNorm(config.head_size, config.eps)
            self.k_norm = nn.RMSNorm(config.head_size, config.eps)

    def __call__(self, x: Tensor, rope: Rotation, mask: Tensor | None) -> Tensor:
        q = self.q(x).reshape(len(x), self.config.heads, -1)
        if self.gated:
            q, gate = ops.split(q, 2, axis=-1)  # each head holds its query, then its gate
        k = split_heads(self.k(x), self.config.head_size)
        v = split_heads(self.v(x), self.config.head_size)
        if self.qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)

        attended = attend(QKV(rope(q), rope(k), v), mask=mask, causal=True)
        if self.gated:
            attended = attended * ops.sigmoid(gate.reshape(attended.shape))
        return self.out(attended)


class LinearAttention(nn.Module):
    """Qwen3.5's Gated DeltaNet: a short causal convolution, then the gated delta rule."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        key_width = config.linear_key_heads * config.linear_size
        value_width = config.linear_heads * config.linear_size
        qkv_width = 2 * key_width + value_width
        self.in_proj_qkv = nn.Linear(config.width, qkv_width, bias=False)
        self.in_proj_z = nn.Linear(config.width, value_width, bias=False)
        self.in_proj_a = nn.Linear(config.width, config.linear_heads, bias=False)
        self.in_proj_b = nn.Linear(config.width, config.linear_heads, bias=False)
        self.taps = nn.placeholder(qkv_width, config.taps)
        self.A_log = nn.placeholder(config.linear_heads)
        self.dt_bias = nn.placeholder(config.linear_heads)
        self.norm = nn.RMSNorm(config.linear_size, config.eps)
        self.out_proj = nn.Linear(value_width, config.width, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        key_heads = self.config.linear_key_heads
        qkv = ops.silu(self._causal_conv(self.in_proj_qkv(x)))
        qkv = split_heads(qkv, self.config.linear_size)
        q, k, v = ops.split(qkv, [key_heads, 2 * key_heads], axis=1)

        log_decay = -ops.exp(self.A_log) * ops.softplus(self.in_proj_a(x) + self.dt_bias)
        q = self._repeat_heads(_l2_norm(q))
        k = self._repeat_heads(_l2_norm(k))
        beta = ops.sigmoid(self.in_proj_b(x))

        attended = self.norm(gated_delta(q, k, v, log_decay, beta))
        attended = attended.reshape(len(x), -1)  # (tokens, value width)
        gate = ops.silu(self.in_proj_z(x))
        return self.out_proj(attended * gate)

    def _causal_conv(self, x: Tensor) -> Tensor:
        """Convolve each channel of (tokens, channels) with its values at the tokens before."""
        tokens = len(x)
        padded = ops.pad(x, [(self.config.taps - 1, 0), (0, 0)])
        result = padded[:tokens] * self.taps[:, 0]
        for i in range(1, self.config.taps):
            result = result + padded[i : i + tokens] * self.taps[:, i]
        return result

    def _repeat_heads(self, x: Tensor) -> Tensor:
        """Repeat each query or key head for the value heads that share it."""
        tokens, heads, size = x.shape
        copies = self.config.linear_heads // heads
        if self.config.llama_cpp_order:
            x = ops.broadcast_to(x[:, None], (tokens, copies, heads, size))
        else:
            x = ops.broadcast_to(x[:, :, None], (tokens, heads, copies, size))
        return x.reshape(tokens, -1, size)


def _l2_norm(x: Tensor) -> Tensor:
    """Scale the last axis to unit length."""
    size = x.shape[-1]
    return ops.rms_norm(x, eps=1e-6 / size) * size**-0.5


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, linear: bool) -> None:
        self.norm1 = nn.RMSNorm(config.width, config.eps)
        self.norm2 = nn.RMSNorm(config.width, config.eps)
        self.attn = LinearAttention(config) if linear else FullAttention(config)
        self.mlp = FeedForward(config.width, config.inner, swiglu, bias=False)

    def __call__(self, x: Tensor, rope: Rotation, mask: Tensor | None) -> Tensor:
        with block("decoder"):
            h = self.norm1(x)
            h = self.attn(h) if isinstance(self.attn, LinearAttention) else self.attn(h, rope, mask)
            x = x + h
            return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    """A language model without its head.

    normed: its last hidden states are used, and they pass through the final norm.
    """

    def __init__(self, values: Mapping[str, Any], normed: bool = True) -> None:
        self.config = config = from_json(DecoderConfig, values)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = [Layer(config, linear=i in config.linear_layers) for i in range(config.layers)]
        self.norm = nn.RMSNorm(config.width, config.eps) if normed else None

    def __call__(self, x: Tensor, mask: Tensor | None, *depths: int) -> Tensor:
        """Return the hidden states after each of these numbers of layers, side by side.

        `x` is rows of `embed_tokens` that the caller has looked up, as (tokens, width).
        """
        return self._states(x, mask, self._rope(len(x)), [], depths)

    def placed(self, x: Tensor, mask: Tensor | None, placement: Placement, *depths: int) -> Tensor:
        """Do as a call does, for tokens whose positions are given."""

        def rope(heads: Tensor) -> Tensor:
            return ops.rope(heads, placement.cos, placement.sin, False)

        return self._states(x, mask, rope, placement.additions, depths)

    def _states(
        self, x: Tensor, mask: Tensor | None, rope: Rotation, additions: Sequence[Tensor], depths: Sequence[int]
    ) -> Tensor:
        hidden_states = [x]
        for number, layer in enumerate(self.layers[: max(depths)]):
            x = layer(x, rope, mask)
            if number < len(additions):
                x = x + additions[number]
            hidden_states.append(x)

        chosen = [hidden_states[depth] for depth in depths]
        if self.norm:
            chosen = [self.norm(states) for states in chosen]
        return ops.concat(chosen, axis=-1)

    def _rope(self, tokens: int) -> Rope:
        config = self.config
        rotated_channels = int(config.head_size * config.rotated_share)
        interleaved = config.kind == "llama" and config.llama_cpp_order
        return Rope(grid(range(tokens)), [rotated_channels], config.rope_theta, interleaved)
