"""FLUX.3 klein (Black Forest Labs).

The text, the picture and the references each pass through early blocks of their own, and then together through joint
ones. Text and references are modulated as at time 0. The distilled model is a flow map: it is also told the sigma
that a step ends at, and predicts the mean velocity on the way there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.nets.blocks import Attention, FeedForward, Modulation, modulate, patchify, swiglu, unpatchify
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Positions, Rope, grid
from sdrt.nets.staged import StagedTransformer

_EPS = 1e-6


@dataclass(frozen=True)
class Flux3Config:
    width: int = 3072
    inner: int = 9216
    head_size: int = 128
    early_layers: int = 5
    joint_layers: int = 28
    text_width: int = 20480
    channels: int = 128
    frequencies: int = 256
    flow_map: bool = False
    axes_dims_rope: Sequence[int] = (32, 32, 32, 32)
    rope_theta: float = 10000


class Flux3State(NamedTuple):
    x: Tensor  # (image tokens, width)
    context: Sequence[Tensor]  # the text's tokens, and then any references', before the joint blocks
    time: Tensor  # after a SiLU
    context_time: Tensor  # likewise
    latent_shape: Shape
    reference_grids: tuple[Shape, ...]  # the rows and columns of each


def _norm(x: Tensor) -> Tensor:
    return ops.layer_norm(x, eps=_EPS)


class Block(nn.Module):
    """The attention and the feed-forward layer run side by side."""

    def __init__(self, config: Flux3Config) -> None:
        self.attn = Attention(config.width, config.head_size, bias=False, eps=_EPS)
        self.mlp = FeedForward(config.width, config.inner, swiglu, bias=False)

    def __call__(self, x: Tensor, mod: Modulation, rope: Rope) -> Tensor:
        with block("block"):
            h = mod.apply(_norm(x))
            x = x + mod.gate * self.attn(h, rope)
            return x + mod.gate * self.mlp(h)


class Stream(nn.Module):
    """The layers that the text, the picture and the references each have for themselves."""

    def __init__(self, config: Flux3Config, in_features: int) -> None:
        self.embed = nn.Linear(in_features, config.width, bias=False)
        self.early_mod = nn.Linear(config.width, 3 * config.width, bias=False)
        self.joint_mod = nn.Linear(config.width, 3 * config.width, bias=False)
        self.blocks = [Block(config) for _ in range(config.early_layers)]

    def run(self, x: Tensor, time: Tensor, rope: Rope, blocks: slice = slice(None)) -> Tensor:
        mod = Modulation.split(self.early_mod(time))
        for early_block in self.blocks[blocks]:
            x = early_block(x, mod, rope)
        return x


class Flux3(StagedTransformer[Flux3State]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    patch = 1

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(Flux3Config, values)
        self.time_in = TimeEmbedding(config.frequencies, config.width, bias=False)
        self.next_time_in = TimeEmbedding(config.frequencies, config.width, bias=False) if config.flow_map else None
        self.txt = Stream(config, config.text_width)
        self.img = Stream(config, config.channels)
        self.ref = Stream(config, config.channels)
        self.joint_blocks = [Block(config) for _ in range(config.joint_layers)]
        self.final_shift = nn.Linear(config.width, config.width, bias=False)
        self.final_scale = nn.Linear(config.width, config.width, bias=False)
        self.img_out = nn.Linear(config.width, config.channels, bias=False)

    def embed_text(self, states: Tensor, *references: Tensor) -> list[Tensor]:
        """Do what is the same at every step to the text and the references' latents.

        That takes in their early blocks, except in a flow map, whose modulation follows the next sigma.
        """
        context = [self.txt.embed(states)]
        if references:
            context.append(self.ref.embed(ops.concat([patchify(latent, self.patch) for latent in references])))
        if self.config.flow_map:
            return context
        return self._run_context(context, ops.silu(self._time_zero()), tuple(each.shape[1:] for each in references))

    def embed(self, latent: Tensor, sigmas: Tensor, context: Sequence[Tensor], grids: tuple[Shape, ...]) -> Flux3State:
        """`sigmas` has the sample's, and for a flow map the next. `context` is what `embed_text` returned."""
        time = self.time_in(self._sinusoids(sigmas[:1]))
        context_time = self._time_zero()
        if self.next_time_in:
            next_time = self.next_time_in(self._sinusoids(sigmas[1:]))
            time = time + next_time
            context_time = context_time + next_time
        x = self.img.embed(patchify(latent, self.patch))
        return Flux3State(x, context, ops.silu(time), ops.silu(context_time), latent.shape, grids)

    def run_first_block(self, state: Flux3State) -> Flux3State:
        rope = self._rope(_picture_positions([state.latent_shape[1:]], first=0))
        return state._replace(x=self.img.run(state.x, state.time, rope, slice(0, 1)))

    def run_other_blocks(self, state: Flux3State) -> Flux3State:
        image_positions = _picture_positions([state.latent_shape[1:]], first=0)
        image = self.img.run(state.x, state.time, self._rope(image_positions), slice(1, None))
        context = state.context
        if self.config.flow_map:
            context = self._run_context(context, state.context_time, state.reference_grids)

        # Each token of the joint sequence has its own stream's modulation.
        vectors = [self.img.joint_mod(state.time)]
        vectors += [stream.joint_mod(state.context_time) for stream in (self.txt, self.ref)[: len(context)]]
        sequences = [image, *context]
        by_stream = [
            [ops.broadcast_to(part, tokens.shape) for part in ops.split(vector, 3, axis=-1)]
            for vector, tokens in zip(vectors, sequences, strict=True)
        ]
        mod = Modulation(*(ops.concat(parts) for parts in zip(*by_stream, strict=True)))
        rope = self._rope(np.concatenate([image_positions, *_context_positions(context, state.reference_grids)]))

        x = ops.concat(sequences)
        for joint_block in self.joint_blocks:
            x = joint_block(x, mod, rope)
        return state._replace(x=x[: len(image)])

    def finish(self, state: Flux3State) -> Tensor:
        x = modulate(_norm(state.x), self.final_scale(state.time), self.final_shift(state.time))
        return unpatchify(self.img_out(x), state.latent_shape, self.patch)

    def _run_context(self, context: Sequence[Tensor], time: Tensor, grids: Sequence[Shape]) -> list[Tensor]:
        streams = zip((self.txt, self.ref), context, _context_positions(context, grids), strict=False)
        return [stream.run(x, time, self._rope(positions)) for stream, x, positions in streams]

    def _time_zero(self) -> Tensor:
        return self.time_in(self._sinusoids(Weight(np.zeros(1), "time")))

    def _sinusoids(self, sigma: Tensor) -> Tensor:
        return ops.timestep_embedding(1000 * sigma, self.config.frequencies)

    def _rope(self, positions: Positions) -> Rope:
        return Rope(positions, self.config.axes_dims_rope, self.config.rope_theta, interleaved=True)


def _picture_positions(grids: Sequence[Shape], first: int) -> Positions:
    """Rows and columns count in halves. On the last axis, the pictures count down from `first`."""
    return np.concatenate(
        [grid(0, np.arange(rows) / 2, np.arange(columns) / 2, first - i) for i, (rows, columns) in enumerate(grids)]
    )


def _context_positions(context: Sequence[Tensor], grids: Sequence[Shape]) -> list[Positions]:
    text = grid(0, 0, 0, range(len(context[0])))
    return [text, _picture_positions(grids, first=-1)] if grids else [text]
