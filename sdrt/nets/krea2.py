"""Krea 2.

One stream holds the text and the picture. Attention is gated, and its query heads share keys. The text is a language
model's states at several depths, which are fused first across those depths and then across the tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import FeedForward, modulate, patch_grid, patchify, swiglu, unpatchify
from sdrt.nets.config import from_json
from sdrt.nets.positions import Rope, grid
from sdrt.nets.staged import StagedTransformer


@dataclass(frozen=True)
class Krea2Config:
    width: int = 6144
    inner: int = 16384
    head_size: int = 128
    shared_heads: int = 12  # of keys and values
    layers: int = 28
    channels: int = 64  # of a patch
    frequencies: int = 256
    state_width: int = 2560  # the language model's
    depths: int = 12
    text_inner: int = 6912
    text_head_size: int = 128
    text_shared_heads: int = 20
    depth_layers: int = 2
    token_layers: int = 2
    axes_dims_rope: Sequence[int] = (32, 48, 48)
    rope_theta: float = 1000
    norm_eps: float = 1e-5

    @property
    def text_width(self) -> int:
        return self.depths * self.state_width


class Krea2State(NamedTuple):
    x: Tensor  # (text and image tokens, width)
    time: Tensor
    mod: Tensor  # which each block adds its own table to
    latent_shape: Shape


class GatedAttention(nn.Module):
    """It takes (..., tokens, width)."""

    def __init__(self, width: int, head_size: int, shared_heads: int, eps: float) -> None:
        self.head_size = head_size
        self.q, self.gate, self.out = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.k, self.v = (nn.Linear(width, shared_heads * head_size, bias=False) for _ in range(2))
        self.q_norm = nn.RMSNorm(head_size, eps)
        self.k_norm = nn.RMSNorm(head_size, eps)

    def __call__(self, x: Tensor, rope: Rope | None = None) -> Tensor:
        q, k, v = (layer(x).reshape(*x.shape[:-1], -1, self.head_size) for layer in (self.q, self.k, self.v))
        q = self.q_norm(q)
        k = self.k_norm(k)
        if rope:
            q = rope(q)
            k = rope(k)
        attended = ops.attention(q.swapaxes(-2, -3), k.swapaxes(-2, -3), v.swapaxes(-2, -3))
        return self.out(attended.swapaxes(-2, -3).reshape(x.shape) * ops.sigmoid(self.gate(x)))


class TextBlock(nn.Module):
    def __init__(self, config: Krea2Config) -> None:
        width = config.state_width
        self.norm1 = nn.RMSNorm(width, config.norm_eps)
        self.norm2 = nn.RMSNorm(width, config.norm_eps)
        self.attn = GatedAttention(width, config.text_head_size, config.text_shared_heads, config.norm_eps)
        self.mlp = FeedForward(width, config.text_inner, swiglu, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        with block("text"):
            x = x + self.attn(self.norm1(x))
            return x + self.mlp(self.norm2(x))


class Block(nn.Module):
    def __init__(self, config: Krea2Config) -> None:
        self.mod_table = nn.placeholder(6 * config.width)
        self.norm1 = nn.RMSNorm(config.width, config.norm_eps)
        self.norm2 = nn.RMSNorm(config.width, config.norm_eps)
        self.attn = GatedAttention(config.width, config.head_size, config.shared_heads, config.norm_eps)
        self.mlp = FeedForward(config.width, config.inner, swiglu, bias=False)

    def __call__(self, x: Tensor, mod: Tensor, rope: Rope) -> Tensor:
        with block("block"):
            attention_mod, mlp_mod = ops.split(mod + self.mod_table, 2, axis=-1)
            scale, shift, gate = ops.split(attention_mod, 3, axis=-1)
            x = x + gate * self.attn(modulate(self.norm1(x), scale, shift), rope)
            scale, shift, gate = ops.split(mlp_mod, 3, axis=-1)
            return x + gate * self.mlp(modulate(self.norm2(x), scale, shift))


class GeluEmbedding(nn.Module):
    def __init__(self, in_features: int, width: int) -> None:
        self.linear_1 = nn.Linear(in_features, width)
        self.linear_2 = nn.Linear(width, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear_2(ops.gelu(self.linear_1(x), "tanh"))


class Krea2(StagedTransformer[Krea2State]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    block_lists: ClassVar = {"blocks": 1}
    patch = 2

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(Krea2Config, values)
        width = config.width
        self.img_in = nn.Linear(config.channels, width)
        self.time_in = GeluEmbedding(config.frequencies, width)
        self.mod = nn.Linear(width, 6 * width)
        self.depth_blocks = [TextBlock(config) for _ in range(config.depth_layers)]
        self.depth_mix = nn.Linear(config.depths, 1, bias=False)
        self.token_blocks = [TextBlock(config) for _ in range(config.token_layers)]
        self.text_norm = nn.RMSNorm(config.state_width, config.norm_eps)
        self.text_in = GeluEmbedding(config.state_width, width)
        self.blocks = [Block(config) for _ in range(config.layers)]
        self.final_table = nn.placeholder(2 * width)
        self.final_norm = nn.RMSNorm(width, config.norm_eps)
        self.img_out = nn.Linear(width, config.channels)

    def embed_text(self, states: Tensor) -> Tensor:
        """Fuse the states of (tokens, depths * state width) into the text's tokens."""
        x = states.reshape(len(states), self.config.depths, -1)
        for depth_block in self.depth_blocks:
            x = depth_block(x)
        x = self.depth_mix(x.swapaxes(1, 2)).reshape(len(states), -1)
        for token_block in self.token_blocks:
            x = token_block(x)
        return self.text_in(self.text_norm(x))

    def embed(self, latent: Tensor, sigma: Tensor, text: Tensor) -> Krea2State:
        time = self.time_in(ops.timestep_embedding(1000 * sigma, self.config.frequencies))
        x = ops.concat([text, self.img_in(patchify(latent, self.patch))])
        return Krea2State(x, time, self.mod(ops.gelu(time, "tanh")), latent.shape)

    def run_first_block(self, state: Krea2State) -> Krea2State:
        return self._run(state, self.blocks[:1])

    def run_other_blocks(self, state: Krea2State) -> Krea2State:
        return self._run(state, self.blocks[1:])

    def finish(self, state: Krea2State) -> Tensor:
        rows, columns = patch_grid(state.latent_shape, self.patch)
        scale, shift = ops.split(self.final_table, 2)
        x = modulate(self.final_norm(state.x[-rows * columns :]), state.time + scale, state.time + shift)
        return unpatchify(self.img_out(x), state.latent_shape, self.patch)

    def _run(self, state: Krea2State, blocks: Sequence[Block]) -> Krea2State:
        rows, columns = patch_grid(state.latent_shape, self.patch)
        text = np.zeros((len(state.x) - rows * columns, 3))
        positions = np.concatenate([text, grid(0, range(rows), range(columns))])
        rope = Rope(positions, self.config.axes_dims_rope, self.config.rope_theta, interleaved=True)
        x = state.x
        for each_block in blocks:
            x = each_block(x, state.mod, rope)
        return state._replace(x=x)
