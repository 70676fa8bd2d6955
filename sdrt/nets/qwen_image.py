"""Qwen-Image (Alibaba): FLUX.1's double blocks, and no single ones. Its Edit versions also attend to references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.nets.blocks import QKV, BlockModulation, attend, modulate, patch_grid, patchify, unpatchify
from sdrt.nets.config import from_json
from sdrt.nets.flux import FluxConfig, Stream
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Rope, centred_grid
from sdrt.nets.staged import StagedTransformer

_EPS = 1e-6
_FREQUENCIES = 256


@dataclass(frozen=True)
class QwenImageConfig:
    width: int = 3072
    inner: int = 12288
    head_size: int = 128
    layers: int = 60
    text_width: int = 3584
    channels: int = 64  # of a patch
    zero_cond_t: bool = False  # its file says that references are modulated as at time 0
    axes_dims_rope: Sequence[int] = (16, 56, 56)


class Context(NamedTuple):
    """What is the same at every step."""

    text: Tensor  # (text tokens, width)
    references: Tensor | None  # the tokens of all
    reference_grids: tuple[Shape, ...]  # the rows and columns of each
    reference_mods: Sequence[Tensor]  # for each block, where that is the modulation of time 0


class QwenImageState(NamedTuple):
    x: Tensor  # (image tokens, width)
    context: Context
    time: Tensor  # after a SiLU
    latent_shape: Shape


class Block(nn.Module):
    def __init__(self, config: FluxConfig) -> None:
        self.txt = Stream(config)
        self.img = Stream(config)

    def __call__(
        self, sequences: Sequence[Tensor], ropes: Sequence[Rope], time: Tensor, reference_mod: Tensor | None
    ) -> list[Tensor]:
        """Run the text, the picture, and any references. Those have the picture's weights."""
        with block("double"):
            image_mod = self.img.mod(time)
            vectors = [self.txt.mod(time), image_mod, image_mod if reference_mod is None else reference_mod]
            mods = [BlockModulation.split(vector) for vector in vectors]
            streams = [self.txt, self.img, self.img]

            qkvs = [streams[i].qkv(x, ropes[i], mods[i]) for i, x in enumerate(sequences)]
            attended = attend(QKV(*(ops.concat(parts) for parts in zip(*qkvs, strict=True))))
            ends = np.cumsum([len(x) for x in sequences]).tolist()
            shares = ops.split(attended, ends[:-1])
            return [streams[i].update(x, shares[i], mods[i]) for i, x in enumerate(sequences)]


class QwenImage(StagedTransformer[QwenImageState]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    block_lists: ClassVar = {"blocks": 1}
    patch = 2

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(QwenImageConfig, values)
        width = config.width
        self.img_in = nn.Linear(config.channels, width)
        self.txt_norm = nn.RMSNorm(config.text_width, _EPS)
        self.txt_in = nn.Linear(config.text_width, width)
        self.time_in = TimeEmbedding(_FREQUENCIES, width)
        block_config = FluxConfig(width=width, inner=config.inner, head_size=config.head_size)
        self.blocks = [Block(block_config) for _ in range(config.layers)]
        self.final_shift = nn.Linear(width, width)
        self.final_scale = nn.Linear(width, width)
        self.img_out = nn.Linear(width, config.channels)

    def embed_text(self, states: Tensor, latents: Sequence[Tensor], at_time_zero: bool) -> Context:
        """Embed the text and the references' latents."""
        text = self.txt_in(self.txt_norm(states))
        if not latents:
            return Context(text, None, (), [])
        references = self.img_in(ops.concat([patchify(latent, self.patch) for latent in latents]))
        grids = tuple(patch_grid(latent.shape, self.patch) for latent in latents)
        time = self._time(Weight(np.zeros(1), "time"))
        mods = []
        for each_block in self.blocks if at_time_zero else []:
            with block("modulation"):
                mods.append(each_block.img.mod(time))
        return Context(text, references, grids, mods)

    def embed(self, latent: Tensor, sigma: Tensor, context: Context) -> QwenImageState:
        return QwenImageState(self.img_in(patchify(latent, self.patch)), context, self._time(sigma), latent.shape)

    def run_first_block(self, state: QwenImageState) -> QwenImageState:
        return self._run(state, range(1))

    def run_other_blocks(self, state: QwenImageState) -> QwenImageState:
        return self._run(state, range(1, len(self.blocks)))

    def finish(self, state: QwenImageState) -> Tensor:
        x = modulate(ops.layer_norm(state.x, eps=_EPS), self.final_scale(state.time), self.final_shift(state.time))
        return unpatchify(self.img_out(x), state.latent_shape, self.patch)

    def _run(self, state: QwenImageState, numbers: range) -> QwenImageState:
        context = state.context
        sequences = [x for x in (context.text, state.x, context.references) if x is not None]
        ropes = self._ropes(state)
        for number in numbers:
            reference_mod = context.reference_mods[number] if context.reference_mods else None
            sequences = self.blocks[number](sequences, ropes, state.time, reference_mod)
        text, image, *references = sequences
        context = context._replace(text=text, references=references[0] if references else None)
        return state._replace(x=image, context=context)

    def _time(self, sigma: Tensor) -> Tensor:
        return ops.silu(self.time_in(ops.timestep_embedding(1000 * sigma, _FREQUENCIES)))

    def _ropes(self, state: QwenImageState) -> list[Rope]:
        """Pictures are numbered on the first axis. The text counts up on all three, from half the longest side."""
        grids = [patch_grid(state.latent_shape, self.patch), *state.context.reference_grids]
        image, *references = (centred_grid(number, *each) for number, each in enumerate(grids))
        text = max(map(max, grids)) // 2 + np.arange(len(state.context.text))[:, None].repeat(3, 1)
        positions = [text, image, np.concatenate(references)] if references else [text, image]
        return [Rope(each, self.config.axes_dims_rope, 10000, interleaved=True) for each in positions]
