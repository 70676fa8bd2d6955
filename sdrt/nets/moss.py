"""MOSS-Image (OpenMOSS): one stream of image and text tokens, and one modulation for all its blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt import nn, ops
from sdrt.graph.node import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import Attention, FeedForward, from_patches, modulate, situ, to_patches
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Rope, grid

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


class Block(nn.Module):
    def __init__(self, c: MossConfig, bias: bool) -> None:
        self.norm1, self.attn = nn.RMSNorm(c.width, _EPS), Attention(c.width, c.head_size, bias, _EPS)
        self.norm2, self.mlp = nn.RMSNorm(c.width, _EPS), FeedForward(c.width, c.inner, situ, bias)

    def unmodulated(self, x: Tensor, rope: Rope) -> Tensor:
        with block("text"):
            x += self.attn(self.norm1(x), rope)
            return x + self.mlp(self.norm2(x))

    def __call__(self, x: Tensor, rope: Rope, modulation: Sequence[Tensor]) -> Tensor:
        shift_a, scale_a, gate_a, shift_f, scale_f, gate_f = modulation
        with block("block"):
            x += gate_a * self.attn(modulate(self.norm1(x), scale_a, shift_a), rope)
            return x + gate_f * self.mlp(modulate(self.norm2(x), scale_f, shift_f))


class Moss(nn.Module):
    patch = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = c = from_json(MossConfig, config)
        self.image_in, self.text_in = nn.Linear(c.channels, c.width), nn.Linear(c.text_width, c.width)
        self.time_in, self.modulation = TimeEmbedding(c.frequencies, c.width), nn.Linear(c.width, 6 * c.width)
        self.text_layers = [Block(c, bias=True) for _ in range(c.text_layers)]
        self.layers = [Block(c, bias=False) for _ in range(c.layers)]
        self.final_norm, self.final_modulation = nn.RMSNorm(c.width, _EPS), nn.Linear(c.width, 2 * c.width)
        self.image_out = nn.Linear(c.width, c.channels, bias=False)

    def _rope(self, *positions: Any) -> Rope:
        return Rope(np.concatenate(positions), [self.config.head_size // 4] * 4, 10000, interleaved=False)

    def embed_text(self, states: Tensor) -> Tensor:
        text, rope = self.text_in(states), self._rope(grid(0, range(len(states)), 0, 0))
        for layer in self.text_layers:
            text = layer.unmodulated(text, rope)
        return text

    def __call__(self, latent: Tensor, sigma: Tensor, text: Tensor, skip: int | None = None) -> Tensor:
        """The velocity, with the block numbered `skip` left out."""
        time = self.time_in(ops.timestep_embedding(1000 * sigma, self.config.frequencies))
        modulation = ops.split(self.modulation(time), 6, -1)
        rows, columns = (np.arange(side) - (side - 1) / 2 for side in latent.shape[1:])
        rope = self._rope(grid(0, len(text), rows, columns), grid(0, range(len(text)), 0, 0))

        x = ops.concat([self.image_in(to_patches(latent, self.patch)), text])
        for number, layer in enumerate(self.layers):
            if number != skip:
                x = layer(x, rope, modulation)

        shift, scale = ops.split(self.final_modulation(time), 2, -1)
        image = modulate(self.final_norm(x[: -len(text)]), scale, shift)
        return from_patches(self.image_out(image), latent, self.patch)
