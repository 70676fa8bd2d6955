"""Qwen-Image 2.1 (Alibaba).

One stream holds the text, any references, and last the picture. Attention is causal, except within a picture. All
that comes before the picture, the prefix, is modulated as at time 0, so its keys and values are computed only once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import BF16, F32, Shape
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.nets.blocks import (
    QKV,
    Attention,
    BlockModulation,
    FeedForward,
    Modulation,
    attend,
    modulate,
    patchify,
    swiglu,
    unpatchify,
)
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Positions, Rope, centred_grid
from sdrt.nets.staged import StagedTransformer

_EPS = 1e-6
_FREQUENCIES = 256


@dataclass(frozen=True)
class QwenImage21Config:
    width: int = 4096
    inner: int = 12288
    head_size: int = 128
    layers: int = 32
    text_width: int = 4096
    channels: int = 64
    axes_dims_rope: Sequence[int] = (16, 56, 56)


class KeysAndValues(NamedTuple):
    k: Tensor  # (prefix tokens, heads, head size)
    v: Tensor


class QwenImage21State(NamedTuple):
    x: Tensor  # (image tokens, width)
    prefix: Sequence[KeysAndValues]  # for each block
    position: int  # the picture's, on the first axis
    time: Tensor  # after a SiLU
    mod: BlockModulation
    latent_shape: Shape


def _norm(x: Tensor) -> Tensor:
    return ops.layer_norm(x, eps=_EPS)


class Block(nn.Module):
    def __init__(self, config: QwenImage21Config) -> None:
        self.attn = Attention(config.width, config.head_size, bias=False, eps=_EPS)
        self.mlp = FeedForward(config.width, config.inner, swiglu, bias=False)

    def __call__(self, x: Tensor, prefix: KeysAndValues, rope: Rope, mod: BlockModulation) -> Tensor:
        """Run the picture's tokens, which see one another and the whole prefix."""
        with block("block"):
            q, k, v = self.attn.qkv(mod.attention.apply(_norm(x)), rope)
            attended = attend(QKV(q, ops.concat([prefix.k, k]), ops.concat([prefix.v, v])))
            return self._update(x, attended, mod)

    def run_prefix(
        self, x: Tensor, pieces: Sequence[Shape], rope: Rope, mod: BlockModulation, dtype: Any
    ) -> tuple[Tensor, KeysAndValues]:
        """Run the prefix. Its `pieces` are texts of (tokens,) and pictures of (rows, columns)."""
        with block("prefix"):
            q, k, v = self.attn.qkv(mod.attention.apply(_norm(x)), rope)
            attended = []
            start = 0
            for piece in pieces:
                end = start + int(np.prod(piece))
                mask = _causal_mask(start, end) if len(piece) == 1 else None
                attended.append(attend(QKV(q[start:end], k[:end], v[:end]), mask=mask))
                start = end
            return self._update(x, ops.concat(attended), mod), KeysAndValues(k.astype(dtype), v.astype(dtype))

    def _update(self, x: Tensor, attended: Tensor, mod: BlockModulation) -> Tensor:
        x = x + mod.attention.gate * self.attn.out(attended)
        return x + mod.mlp.gate * self.mlp(mod.mlp.apply(_norm(x)))


def _causal_mask(start: int, end: int) -> Weight:
    """Let each token from `start` to `end` see itself and all before it."""
    is_visible = np.arange(end) <= np.arange(start, end)[:, None]
    return Weight(np.where(is_visible, 0, -np.inf), "mask")


def position_after(pieces: Sequence[Shape]) -> int:
    """Text advances the position by its length, and a picture by its longer side."""
    return sum(map(max, pieces))


class QwenImage21(StagedTransformer[QwenImage21State]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    block_lists: ClassVar = {"blocks": 1}
    patch = 1

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(QwenImage21Config, values)
        width = config.width
        self.img_in = nn.Linear(config.channels, width, bias=False)
        self.txt_norm = nn.RMSNorm(config.text_width, _EPS)
        self.txt_up = nn.Linear(config.text_width, width, bias=False)
        self.txt_down = nn.Linear(width, width, bias=False)
        self.time_in = TimeEmbedding(_FREQUENCIES, width, bias=False)
        self.mod = nn.Linear(width, 4 * width, bias=False)
        self.blocks = [Block(config) for _ in range(config.layers)]
        self.final_scale = nn.Linear(width, width, bias=False)
        self.img_out = nn.Linear(width, config.channels, bias=False)

    def embed_text(self, *inputs: Tensor) -> list[KeysAndValues]:
        """Compute each block's keys and values of the prefix, from its text states and references' latents in order."""
        pieces = [each.shape[1:] if each.ndim == 3 else each.shape[:1] for each in inputs]
        x = ops.concat([self._embed_image(each) if each.ndim == 3 else self._embed_states(each) for each in inputs])
        positions = [_positions(piece, position_after(pieces[:i])) for i, piece in enumerate(pieces)]
        rope = self._rope(np.concatenate(positions))
        mod = self._modulation(self._time(Weight(np.zeros(1), "time")))
        dtype = F32 if self.img_in.weight.dtype is F32 else BF16  # a reference's keys and values take gigabytes

        prefix = []
        for each_block in self.blocks:
            x, keys_and_values = each_block.run_prefix(x, pieces, rope, mod, dtype)
            prefix.append(keys_and_values)
        return prefix

    def embed(self, latent: Tensor, sigma: Tensor, prefix: Sequence[KeysAndValues], position: int) -> QwenImage21State:
        time = self._time(sigma)
        return QwenImage21State(self._embed_image(latent), prefix, position, time, self._modulation(time), latent.shape)

    def run_first_block(self, state: QwenImage21State) -> QwenImage21State:
        return self._run(state, slice(0, 1))

    def run_other_blocks(self, state: QwenImage21State) -> QwenImage21State:
        return self._run(state, slice(1, None))

    def finish(self, state: QwenImage21State) -> Tensor:
        x = modulate(_norm(state.x), self.final_scale(state.time))
        return unpatchify(self.img_out(x), state.latent_shape, self.patch)

    def _run(self, state: QwenImage21State, blocks: slice) -> QwenImage21State:
        rope = self._rope(_positions(state.latent_shape[1:], state.position))
        x = state.x
        for each_block, prefix in zip(self.blocks[blocks], state.prefix[blocks], strict=True):
            x = each_block(x, prefix, rope, state.mod)
        return state._replace(x=x)

    def _embed_image(self, latent: Tensor) -> Tensor:
        return self.img_in(patchify(latent, self.patch))

    def _embed_states(self, states: Tensor) -> Tensor:
        return self.txt_down(ops.gelu(self.txt_up(self.txt_norm(states)), "tanh"))

    def _time(self, sigma: Tensor) -> Tensor:
        return ops.silu(self.time_in(ops.timestep_embedding(1000 * sigma, _FREQUENCIES)))

    def _modulation(self, time: Tensor) -> BlockModulation:
        """It is the same in every block, and has no shifts."""
        attention_scale, attention_gate, mlp_scale, mlp_gate = ops.split(self.mod(time), 4, axis=-1)
        return BlockModulation(
            attention=Modulation(None, attention_scale, ops.tanh(attention_gate)),
            mlp=Modulation(None, mlp_scale, ops.tanh(mlp_gate)),
        )

    def _rope(self, positions: Positions) -> Rope:
        return Rope(positions, self.config.axes_dims_rope, 10000, interleaved=True)


def _positions(piece: Shape, first: int) -> Positions:
    """Text counts up on all three axes. A picture keeps one value on the first, and is centred on the others."""
    if len(piece) == 1:
        return np.arange(first, first + piece[0])[:, None].repeat(3, 1)
    return centred_grid(first, *piece)
