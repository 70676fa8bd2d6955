"""FLUX.1 and FLUX.2 (Black Forest Labs): blocks with a stream each for text and image, then blocks with one for both.

FLUX.2 has no biases and no pooled text, gates its feed-forward layers, and shares each modulation among its blocks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdrt import nn, ops
from sdrt.graph.node import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import Attention, FeedForward, attend, from_patches, modulate, swiglu, to_patches
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Rope, grid

_EPS = 1e-6


@dataclass(frozen=True)
class FluxConfig:
    version: int = 1
    width: int = 3072
    inner: int = 12288
    head_size: int = 128
    double_layers: int = 19
    single_layers: int = 38
    text_width: int = 4096
    pooled_width: int = 768
    channels: int = 64  # of a patch
    frequencies: int = 256
    guided: bool = True  # it was distilled, and takes the guidance as an input
    axes_dims_rope: Sequence[int] = (16, 56, 56)
    rope_theta: float = 10000


def _norm(x: Tensor) -> Tensor:
    return ops.layer_norm(x, eps=_EPS)


class Stream(nn.Module):
    """One stream's layers in a block, which takes so many `vectors` of modulation."""

    def __init__(self, c: FluxConfig, vectors: int) -> None:
        first, double, self.vectors = c.version == 1, vectors == 6, vectors
        self.mod = nn.Linear(c.width, vectors * c.width) if first else None
        self.attn = Attention(c.width, c.head_size, first, _EPS, projects=double)
        self.mlp = FeedForward(c.width, c.inner, None if first else swiglu, first, projects=double)

    def modulation(self, condition: Tensor, shared: Sequence[Tensor]) -> Sequence[Tensor]:
        return ops.split(self.mod(condition), self.vectors, -1) if self.mod else shared


class DoubleBlock(nn.Module):
    def __init__(self, c: FluxConfig) -> None:
        self.txt, self.img = Stream(c, 6), Stream(c, 6)

    def __call__(
        self, xs: Sequence[Tensor], ropes: Sequence[Rope], condition: Tensor, shared: Sequence[Sequence[Tensor]]
    ) -> list[Tensor]:
        """Each sequence has the text's item and then the image's."""
        with block("double"):
            streams = self.txt, self.img
            modulations = [stream.modulation(condition, given) for stream, given in zip(streams, shared, strict=True)]
            each = [
                stream.attn.qkv(modulate(_norm(x), scale, shift), rope)
                for stream, x, rope, (shift, scale, *_) in zip(streams, xs, ropes, modulations, strict=True)
            ]
            mixed = ops.split(attend(*map(ops.concat, zip(*each, strict=True))), [len(xs[0])])
            results = []
            for stream, x, seen, (*_, gate_a, shift, scale, gate_f) in zip(
                streams, xs, mixed, modulations, strict=True
            ):
                x += gate_a * stream.attn.out(seen)
                results.append(x + gate_f * stream.mlp(modulate(_norm(x), scale, shift)))
            return results


class SingleBlock(Stream):
    def __init__(self, c: FluxConfig) -> None:
        super().__init__(c, 3)
        self.out = nn.Linear(c.width + c.inner, c.width, bias=c.version == 1)

    def __call__(self, x: Tensor, rope: Rope, condition: Tensor, shared: Sequence[Tensor]) -> Tensor:
        with block("single"):
            shift, scale, gate = self.modulation(condition, shared)
            h = modulate(_norm(x), scale, shift)
            return x + gate * self.out(ops.concat([attend(*self.attn.qkv(h, rope)), self.mlp.hidden(h)], -1))


class Flux(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = c = from_json(FluxConfig, config)
        first = c.version == 1
        self.patch = 2 if first else 1  # FLUX.2's VAE has done the packing
        self.img_in, self.txt_in = nn.Linear(c.channels, c.width, first), nn.Linear(c.text_width, c.width, first)
        self.time_in = TimeEmbedding(c.frequencies, c.width, bias=first)
        self.guidance_in = TimeEmbedding(c.frequencies, c.width, bias=first) if c.guided else None
        self.vector_in = TimeEmbedding(c.pooled_width, c.width) if first else None
        vectors = {} if first else {"txt": 6, "img": 6, "single": 3}
        self.shared_mod = {name: nn.Linear(c.width, count * c.width, bias=False) for name, count in vectors.items()}
        self.double_blocks = [DoubleBlock(c) for _ in range(c.double_layers)]
        self.single_blocks = [SingleBlock(c) for _ in range(c.single_layers)]
        self.final_shift, self.final_scale = (nn.Linear(c.width, c.width, first) for _ in range(2))
        self.img_out = nn.Linear(c.width, c.channels, first)

    def embed_text(self, states: Tensor, pooled: Tensor | None = None, guidance: Tensor | None = None) -> list[Tensor]:
        """The text's tokens, and then whatever joins the time as a condition."""
        conditions = [self.vector_in(pooled)] if self.vector_in and pooled is not None else []
        if self.guidance_in and guidance is not None:
            conditions.append(self.guidance_in(ops.timestep_embedding(1000 * guidance, self.config.frequencies)))
        return [self.txt_in(states), *conditions]

    def _ropes(self, tokens: int, latent: Tensor) -> list[Rope]:
        """For the text, the image, and both."""
        c, (rows, columns) = self.config, (range(side // self.patch) for side in latent.shape[1:])
        text = np.zeros((tokens, 3)) if c.version == 1 else grid(0, 0, 0, range(tokens))
        image = grid(0, rows, columns) if c.version == 1 else grid(0, rows, columns, 0)
        return [Rope(x, c.axes_dims_rope, c.rope_theta, True) for x in (text, image, np.concatenate([text, image]))]

    def __call__(self, latent: Tensor, sigma: Tensor, embedded: Sequence[Tensor]) -> Tensor:
        """The velocity."""
        text, *conditions = embedded
        condition = ops.silu(
            sum(conditions, self.time_in(ops.timestep_embedding(1000 * sigma, self.config.frequencies)))
        )
        shared = [ops.split(x(condition), len(x.weight) // self.config.width, -1) for x in self.shared_mod.values()]
        *shared_apart, shared_joint = shared or [[], [], []]
        *ropes_apart, rope = self._ropes(len(text), latent)

        xs = [text, self.img_in(to_patches(latent, self.patch))]
        for double in self.double_blocks:
            xs = double(xs, ropes_apart, condition, shared_apart)
        x = ops.concat(xs)
        for single in self.single_blocks:
            x = single(x, rope, condition, shared_joint)

        image = modulate(_norm(x[len(text) :]), self.final_scale(condition), self.final_shift(condition))
        return from_patches(self.img_out(image), latent, self.patch)
