"""Z-Image (Tongyi-MAI): text and image are refined apart and then run as one stream, with norms around each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt import nn, ops
from sdrt.graph.node import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import Attention, FeedForward, from_patches, modulate, swiglu, to_patches
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Rope, grid

_MULTIPLE = 32  # learned tokens pad the text and the image to this, and take part in attention
_FREQUENCIES = 256


@dataclass(frozen=True)
class ZImageConfig:
    width: int = 3840
    inner: int = 10240
    head_size: int = 128
    layers: int = 30
    refiner_layers: int = 2
    text_width: int = 2560
    channels: int = 64  # of a patch
    time_width: int = 256
    time_inner: int = 1024
    norm_eps: float = 1e-5
    axes_dims: Sequence[int] = (32, 48, 48)
    rope_theta: float = 256


class Block(nn.Module):
    def __init__(self, c: ZImageConfig, timed: bool) -> None:
        self.attn, self.mlp = Attention(c.width, c.head_size, False, 1e-5), FeedForward(c.width, c.inner, swiglu, False)
        self.attention_norm1, self.attention_norm2 = (nn.RMSNorm(c.width, c.norm_eps) for _ in range(2))
        self.ffn_norm1, self.ffn_norm2 = (nn.RMSNorm(c.width, c.norm_eps) for _ in range(2))
        if timed:
            self.mod = nn.Linear(c.time_width, 4 * c.width)

    def unmodulated(self, x: Tensor, rope: Rope) -> Tensor:
        with block("text"):
            x += self.attention_norm2(self.attn(self.attention_norm1(x), rope))
            return x + self.ffn_norm2(self.mlp(self.ffn_norm1(x)))

    def __call__(self, x: Tensor, rope: Rope, time: Tensor) -> Tensor:
        with block("block"):
            scale_a, gate_a, scale_f, gate_f = ops.split(self.mod(time), 4, -1)
            x += ops.tanh(gate_a) * self.attention_norm2(self.attn(modulate(self.attention_norm1(x), scale_a), rope))
            return x + ops.tanh(gate_f) * self.ffn_norm2(self.mlp(modulate(self.ffn_norm1(x), scale_f)))


def _padded(x: Tensor, token: Tensor) -> Tensor:
    extra = -len(x) % _MULTIPLE
    return ops.concat([x, ops.broadcast_to(token, (extra, x.shape[1]))]) if extra else x


class ZImage(nn.Module):
    patch = 2

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = c = from_json(ZImageConfig, config)
        self.image_in, self.text_in = nn.Linear(c.channels, c.width), nn.Linear(c.text_width, c.width)
        self.text_norm = nn.RMSNorm(c.text_width, c.norm_eps)
        self.time_in = TimeEmbedding(_FREQUENCIES, c.time_width, inner=c.time_inner)
        self.x_pad_token, self.cap_pad_token = nn.placeholder(1, c.width), nn.placeholder(1, c.width)
        self.context_refiner = [Block(c, timed=False) for _ in range(c.refiner_layers)]
        self.noise_refiner = [Block(c, timed=True) for _ in range(c.refiner_layers)]
        self.layers = [Block(c, timed=True) for _ in range(c.layers)]
        self.final_scale, self.image_out = nn.Linear(c.time_width, c.width), nn.Linear(c.width, c.channels)

    def _rope(self, *positions: Any) -> Rope:
        return Rope(np.concatenate(positions), self.config.axes_dims, self.config.rope_theta, interleaved=True)

    def embed_text(self, states: Tensor) -> Tensor:
        text = _padded(self.text_in(self.text_norm(states)), self.cap_pad_token)
        rope = self._rope(grid(range(1, len(text) + 1), 0, 0))
        for layer in self.context_refiner:
            text = layer.unmodulated(text, rope)
        return text

    def __call__(self, latent: Tensor, sigma: Tensor, text: Tensor) -> Tensor:
        """The velocity. The network's own time runs the other way."""
        time = self.time_in(ops.timestep_embedding(1000 - 1000 * sigma, _FREQUENCIES))
        pixels = grid(len(text) + 1, *(range(side // self.patch) for side in latent.shape[1:]))
        places = np.pad(pixels, [(0, -len(pixels) % _MULTIPLE), (0, 0)])

        x = _padded(self.image_in(to_patches(latent, self.patch, channels_first=False)), self.x_pad_token)
        rope = self._rope(places)
        for layer in self.noise_refiner:
            x = layer(x, rope, time)
        x, rope = ops.concat([x, text]), self._rope(places, grid(range(1, len(text) + 1), 0, 0))
        for layer in self.layers:
            x = layer(x, rope, time)

        image = modulate(ops.layer_norm(x[: len(pixels)], eps=1e-6), self.final_scale(ops.silu(time)))
        return -from_patches(self.image_out(image), latent, self.patch, channels_first=False)
