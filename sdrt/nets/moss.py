"""MOSS-Image (OpenMOSS): one stream of image and text tokens, and one modulation for all blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import Attention, BlockModulation, FeedForward, modulate, patchify, situ, unpatchify
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Positions, Rope, grid
from sdrt.nets.staged import StagedTransformer

_EPS = 1e-6


@dataclass(frozen=True)
class MossConfig:
    width: int = 3072
    inner: int = 8192
    head_size: int = 128
    layers: int = 42
    text_layers: int = 2
    text_width: int = 4096
    channels: int = 128
    frequencies: int = 256


class MossState(NamedTuple):
    x: Tensor  # (image tokens + text tokens, width)
    time: Tensor
    modulation: BlockModulation
    text_tokens: int
    latent_shape: Shape
    skip: int | None  # the number of a block to leave out


class Block(nn.Module):
    def __init__(self, config: MossConfig, bias: bool) -> None:
        self.norm1 = nn.RMSNorm(config.width, _EPS)
        self.attn = Attention(config.width, config.head_size, bias, _EPS)
        self.norm2 = nn.RMSNorm(config.width, _EPS)
        self.mlp = FeedForward(config.width, config.inner, situ, bias)

    def unmodulated(self, x: Tensor, rope: Rope) -> Tensor:
        """Run the block without the time, as the text's own layers do."""
        with block("text"):
            x = x + self.attn(self.norm1(x), rope)
            return x + self.mlp(self.norm2(x))

    def __call__(self, x: Tensor, rope: Rope, mod: BlockModulation) -> Tensor:
        with block("block"):
            h = mod.attention.apply(self.norm1(x))
            x = x + mod.attention.gate * self.attn(h, rope)
            h = mod.mlp.apply(self.norm2(x))
            return x + mod.mlp.gate * self.mlp(h)


def _text_positions(tokens: int) -> Positions:
    return grid(0, range(tokens), 0, 0)


def _image_positions(latent_shape: Shape, text_tokens: int) -> Positions:
    """Place the image after the text, with rows and columns counted from its centre."""
    _, height, width = latent_shape
    rows = np.arange(height) - (height - 1) / 2
    columns = np.arange(width) - (width - 1) / 2
    return grid(0, text_tokens, rows, columns)


class Moss(StagedTransformer[MossState]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    block_lists: ClassVar = {"layers": 1}
    patch = 1

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(MossConfig, values)
        width = config.width
        self.image_in = nn.Linear(config.channels, width)
        self.text_in = nn.Linear(config.text_width, width)
        self.time_in = TimeEmbedding(config.frequencies, width)
        self.modulation = nn.Linear(width, 6 * width)
        self.text_layers = [Block(config, bias=True) for _ in range(config.text_layers)]
        self.layers = [Block(config, bias=False) for _ in range(config.layers)]
        self.final_norm = nn.RMSNorm(width, _EPS)
        self.final_modulation = nn.Linear(width, 2 * width)
        self.image_out = nn.Linear(width, config.channels, bias=False)

    def embed_text(self, states: Tensor) -> Tensor:
        """Project and refine the text encoder's states, which are the same at every step."""
        text = self.text_in(states)
        rope = self._rope(_text_positions(len(text)))
        for layer in self.text_layers:
            text = layer.unmodulated(text, rope)
        return text

    def embed(self, latent: Tensor, sigma: Tensor, text: Tensor, skip: int | None = None) -> MossState:
        """Embed the latent and the time. `text` is what `embed_text` returned.

        The block numbered `skip` will be left out, for skip-layer guidance.
        """
        time = self.time_in(ops.timestep_embedding(1000 * sigma, self.config.frequencies))
        modulation = BlockModulation.split(self.modulation(time))
        image = self.image_in(patchify(latent, self.patch))
        x = ops.concat([image, text])
        return MossState(x, time, modulation, len(text), latent.shape, skip)

    def run_first_block(self, state: MossState) -> MossState:
        return self._run_layers(state, range(1))

    def run_other_blocks(self, state: MossState) -> MossState:
        return self._run_layers(state, range(1, len(self.layers)))

    def _run_layers(self, state: MossState, numbers: range) -> MossState:
        image_positions = _image_positions(state.latent_shape, state.text_tokens)
        text_positions = _text_positions(state.text_tokens)
        rope = self._rope(np.concatenate([image_positions, text_positions]))

        x = state.x
        for number in numbers:
            if number != state.skip:
                x = self.layers[number](x, rope, state.modulation)
        return state._replace(x=x)

    def finish(self, state: MossState) -> Tensor:
        shift, scale = ops.split(self.final_modulation(state.time), 2, axis=-1)
        image = self.final_norm(state.x[: -state.text_tokens])
        patches = self.image_out(modulate(image, scale, shift))
        return unpatchify(patches, state.latent_shape, self.patch)

    def _rope(self, positions: Positions) -> Rope:
        axes_dims = [self.config.head_size // 4] * 4
        return Rope(positions, axes_dims, theta=10000, interleaved=False)
