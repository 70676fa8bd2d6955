"""Wan 2.1 and 2.2 (Alibaba): a transformer over a clip's tokens, with cross-attention to the text.

Tokens are (frames, tokens of a frame, width), so that a frame can have a time of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import (
    QKV,
    BlockModulation,
    FeedForward,
    Modulation,
    attend,
    modulate,
    patch_grid,
    patchify,
    split_heads,
    unpatchify,
)
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Rope, grid
from sdrt.nets.staged import StagedTransformer

_EPS = 1e-6
MAX_HIDDEN_VALUES = 2**30  # of an MLP's first layer. GPU kernels index in 32 bits, so a long clip goes in pieces.


@dataclass(frozen=True)
class WanConfig:
    width: int = 1536
    inner: int = 8960
    attention_head_dim: int = 128
    layers: int = 30
    text_width: int = 4096
    frequencies: int = 256  # of the time's embedding
    channels: int = 64  # of a patch
    extra_channels: int = 0  # of a patch of the key frames, which an image-to-video model takes beside it


class WanState(NamedTuple):
    x: Tensor
    text: Tensor  # (text tokens, width)
    time: Tensor  # (frames or 1, 1, width)
    latent_shape: Shape


class Attention(nn.Module):
    """Its queries and keys are normed across all heads."""

    def __init__(self, config: WanConfig) -> None:
        width = config.width
        self.head_size = config.attention_head_dim
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(width, width)
        self.v = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.q_norm = nn.RMSNorm(width, _EPS)
        self.k_norm = nn.RMSNorm(width, _EPS)

    def __call__(self, x: Tensor, text: Tensor | None = None, rope: Rope | None = None) -> Tensor:
        """Attend to the text, or else among the clip's own tokens."""
        tokens = x.reshape(-1, x.shape[-1])
        seen = tokens if text is None else text
        q = split_heads(self.q_norm(self.q(tokens)), self.head_size)
        k = split_heads(self.k_norm(self.k(seen)), self.head_size)
        v = split_heads(self.v(seen), self.head_size)
        attended = attend(QKV(rope(q), rope(k), v) if rope else QKV(q, k, v))
        return self.out(attended.reshape(x.shape))


class Block(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        self.inner = config.inner
        self.modulation = nn.placeholder(6 * config.width)  # added to the vectors that all blocks share
        self.attn = Attention(config)
        self.cross_norm = nn.LayerNorm(config.width, _EPS)
        self.cross = Attention(config)
        self.mlp = FeedForward(config.width, config.inner, None, bias=True)

    def __call__(self, x: Tensor, text: Tensor, vectors: Tensor, rope: Rope) -> Tensor:
        with block("wan"):
            mod = BlockModulation.split(vectors + self.modulation)
            x = x + mod.attention.gate * self.attn(mod.attention.apply(_norm(x)), rope=rope)
            x = x + self.cross(self.cross_norm(x), text)

            count = max(MAX_HIDDEN_VALUES // (x.shape[1] * self.inner), 1)
            pieces = [slice(first, first + count) for first in range(0, len(x), count)]
            return ops.concat([self._feed_forward(x, mod.mlp, frames) for frames in pieces])

    def _feed_forward(self, x: Tensor, mod: Modulation, frames: slice) -> Tensor:
        if len(mod.gate) > 1:  # each frame has its own time
            mod = Modulation(*(each[frames] for each in mod if each is not None))
        x = x[frames]
        return x + mod.gate * self.mlp(mod.apply(_norm(x)))


def _norm(x: Tensor) -> Tensor:
    return ops.layer_norm(x, eps=_EPS)


class Wan(StagedTransformer[WanState]):
    """Predicts the velocity of a latent of (channels, frames, height, width)."""

    block_lists: ClassVar = {"blocks": 1}
    patch = 2

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(WanConfig, values)
        width = config.width
        self.img_in = nn.Linear(config.channels + config.extra_channels, width)
        self.text_in_1 = nn.Linear(config.text_width, width)
        self.text_in_2 = nn.Linear(width, width)
        self.time_in = TimeEmbedding(config.frequencies, width)
        self.time_mod = nn.Linear(width, 6 * width)
        self.blocks = [Block(config) for _ in range(config.layers)]
        self.final_modulation = nn.placeholder(2 * width)
        self.img_out = nn.Linear(width, config.channels)

    def embed_text(self, states: Tensor) -> Tensor:
        return self.text_in_2(ops.gelu(self.text_in_1(states), "tanh"))

    def embed_reference(self, latent: Tensor) -> Tensor:
        """Cut a latent, such as that of the key frames, into patches."""
        channels, frames, _, width = latent.shape
        patches = patchify(latent.reshape(channels, -1, width), self.patch)  # the frames lie one below another
        return patches.reshape(frames, -1, patches.shape[-1])

    def embed(self, latent: Tensor, sigma: Tensor, text: Tensor, key_frames: Tensor | None = None) -> WanState:
        """Without extra channels, a key frame takes the first frame's place, at time 0."""
        patches = self.embed_reference(latent)
        if key_frames is not None and self.config.extra_channels:
            patches = ops.concat([patches, key_frames], -1)
        elif key_frames is not None:
            is_later = np.arange(len(patches)).clip(0, 1).astype(np.float32)
            patches = patches * is_later[:, None, None] + key_frames * (1 - is_later)[:, None, None]
            sigma = sigma * is_later
        time = self.time_in(ops.timestep_embedding(1000 * sigma, self.config.frequencies))
        return WanState(self.img_in(patches), text, time[:, None], latent.shape)

    def run_first_block(self, state: WanState) -> WanState:
        return self._run(state, self.blocks[:1])

    def run_other_blocks(self, state: WanState) -> WanState:
        return self._run(state, self.blocks[1:])

    def run_blocks(self, state: WanState) -> WanState:
        return self._run(state, self.blocks)

    def finish(self, state: WanState) -> Tensor:
        shift, scale = ops.split(self.final_modulation, 2)
        patches = self.img_out(modulate(_norm(state.x), scale + state.time, shift + state.time))
        channels, frames, height, width = state.latent_shape
        stacked = unpatchify(patches, (channels, frames * height, width), self.patch, channels_first=False)
        return stacked.reshape(state.latent_shape)

    def _run(self, state: WanState, blocks: Sequence[Block]) -> WanState:
        vectors = self.time_mod(ops.silu(state.time))
        rope = self._rope(state.latent_shape)
        x = state.x
        for each_block in blocks:
            x = each_block(x, state.text, vectors, rope)
        return state._replace(x=x)

    def _rope(self, latent_shape: Shape) -> Rope:
        """Rows and columns each turn a third of a head, and time the rest."""
        rows, columns = patch_grid(latent_shape[1:], self.patch)
        head_size = self.config.attention_head_dim
        third = head_size // 6 * 2
        positions = grid(range(latent_shape[1]), range(rows), range(columns))
        return Rope(positions, (head_size - 2 * third, third, third), 10000, interleaved=True)
