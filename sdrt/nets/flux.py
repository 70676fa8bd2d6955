"""FLUX.1 and FLUX.2 (Black Forest Labs).

Double blocks keep a stream each for the text and the image; single blocks then run both as one.
FLUX.2 has no biases and no pooled text, gates its feed-forward layers, and shares each modulation
among its blocks.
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
    Attention,
    BlockModulation,
    FeedForward,
    Modulation,
    attend,
    modulate,
    patch_grid,
    patchify,
    swiglu,
    unpatchify,
)
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Positions, Rope, grid
from sdrt.nets.pulid import Face
from sdrt.nets.staged import StagedTransformer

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
    extra_channels: int = 0  # that it takes beside those: Fill's masked picture and mask
    frequencies: int = 256
    guided: bool = True  # it was distilled, and takes the guidance as an input
    axes_dims_rope: Sequence[int] = (16, 56, 56)
    rope_theta: float = 10000

    @property
    def is_flux1(self) -> bool:
        return self.version == 1

    @property
    def blocks_project_modulation(self) -> bool:
        return self.is_flux1


class StreamModulations(NamedTuple):
    text: BlockModulation
    image: BlockModulation


class SharedModulation(NamedTuple):
    """FLUX.2's modulation, which is the same in every block."""

    double: StreamModulations
    single: Modulation


class FluxState(NamedTuple):
    x: Tensor  # (image tokens, width): the picture's, and then those of any references
    text: Tensor  # (text tokens, width)
    condition: Tensor  # the time, pooled text and guidance, summed and after a SiLU
    shared: SharedModulation | None  # None in FLUX.1, whose blocks each project the condition
    latent_shape: Shape
    reference_grids: tuple[Shape, ...]  # the rows and columns of each
    face: Face | None  # PuLID's


class Ropes(NamedTuple):
    text: Rope
    image: Rope
    joint: Rope


def _norm(x: Tensor) -> Tensor:
    return ops.layer_norm(x, eps=_EPS)


class Stream(nn.Module):
    """The layers that a double block has for the text, and again for the image."""

    def __init__(self, config: FluxConfig) -> None:
        bias = config.is_flux1
        gating = None if config.is_flux1 else swiglu
        if config.blocks_project_modulation:
            self.mod = nn.Linear(config.width, 6 * config.width)
        self.attn = Attention(config.width, config.head_size, bias, _EPS)
        self.mlp = FeedForward(config.width, config.inner, gating, bias)

    def qkv(self, x: Tensor, rope: Rope, mod: BlockModulation) -> QKV:
        """Project this stream for the joint attention."""
        return self.attn.qkv(mod.attention.apply(_norm(x)), rope)

    def update(self, x: Tensor, attended: Tensor, mod: BlockModulation) -> Tensor:
        """Add the attention and the feed-forward layer to this stream, each through its gate."""
        x = x + mod.attention.gate * self.attn.out(attended)
        h = mod.mlp.apply(_norm(x))
        return x + mod.mlp.gate * self.mlp(h)


class DoubleBlock(nn.Module):
    """Text and image have their own weights, and meet only in the attention."""

    def __init__(self, config: FluxConfig) -> None:
        self.txt = Stream(config)
        self.img = Stream(config)

    def __call__(
        self,
        text: Tensor,
        image: Tensor,
        ropes: Ropes,
        condition: Tensor,
        given: StreamModulations | None,
    ) -> tuple[Tensor, Tensor]:
        with block("double"):
            text_mod = given.text if given else BlockModulation.split(self.txt.mod(condition))
            image_mod = given.image if given else BlockModulation.split(self.img.mod(condition))

            text_qkv = self.txt.qkv(text, ropes.text, text_mod)
            image_qkv = self.img.qkv(image, ropes.image, image_mod)
            attended = attend(text_qkv.concat(image_qkv))
            text_attended, image_attended = ops.split(attended, [len(text)])

            text = self.txt.update(text, text_attended, text_mod)
            image = self.img.update(image, image_attended, image_mod)
            return text, image


class SingleBlock(nn.Module):
    """The attention and the feed-forward layer run side by side, and share their last layer."""

    def __init__(self, config: FluxConfig) -> None:
        bias = config.is_flux1
        gating = None if config.is_flux1 else swiglu
        if config.blocks_project_modulation:
            self.mod = nn.Linear(config.width, 3 * config.width)
        self.attn = Attention(config.width, config.head_size, bias, _EPS, project_out=False)
        self.mlp = FeedForward(config.width, config.inner, gating, bias, project_out=False)
        self.out = nn.Linear(config.width + config.inner, config.width, bias)

    def __call__(self, x: Tensor, rope: Rope, condition: Tensor, given: Modulation | None) -> Tensor:
        with block("single"):
            mod = given or Modulation.split(self.mod(condition))
            h = mod.apply(_norm(x))
            attended = attend(self.attn.qkv(h, rope))  # (tokens, width)
            hidden = self.mlp.hidden(h)  # (tokens, inner)
            return x + mod.gate * self.out(ops.concat([attended, hidden], axis=-1))


class Flux(StagedTransformer[FluxState]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    block_lists: ClassVar = {"double_blocks": 2, "single_blocks": 1}

    config_class = FluxConfig

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(self.config_class, values)
        self.patch = 2 if config.is_flux1 else 1  # FLUX.2's VAE has done the packing
        bias = config.is_flux1
        self.img_in = nn.Linear(config.channels + config.extra_channels, config.width, bias)
        self.txt_in = nn.Linear(config.text_width, config.width, bias)
        self.guidance_in: TimeEmbedding | None = None
        self.vector_in: TimeEmbedding | None = None
        self.add_conditioning()
        self.double_blocks = [DoubleBlock(config) for _ in range(config.double_layers)]
        self.single_blocks = [SingleBlock(config) for _ in range(config.single_layers)]
        self.img_out = nn.Linear(config.width, config.channels, bias)

    def embed_text(self, states: Tensor, pooled: Tensor | None = None, guidance: Tensor | None = None) -> list[Tensor]:
        """Embed what is the same at every step: the text's tokens, then vectors to add to the time's."""
        vectors = []
        if self.vector_in and pooled is not None:
            vectors.append(self.vector_in(pooled))
        if self.guidance_in and guidance is not None:
            vectors.append(self.guidance_in(self._sinusoids(guidance)))
        return [self.txt_in(states), *vectors]

    def embed_reference(self, latent: Tensor) -> Tensor:
        """Embed a reference's latent, as (rows, columns, width)."""
        tokens = self.img_in(patchify(latent, self.patch))
        return tokens.reshape(*patch_grid(latent.shape, self.patch), -1)

    def embed(self, latent: Tensor, sigma: Tensor, embedded: Sequence[Tensor], *others: Tensor | Face) -> FluxState:
        """Embed the latent and the time. The rest is from `embed_text` and `embed_reference`, and perhaps a face."""
        text, *vectors = embedded
        references = [each for each in others if not isinstance(each, Face)]
        face = next((each for each in others if isinstance(each, Face)), None)
        condition, shared = self.condition(sigma, vectors)
        image = self.img_in(patchify(latent, self.patch))
        if references:
            image = ops.concat([image, *(each.reshape(-1, self.config.width) for each in references)])
        latent_shape = (self.config.channels // self.patch**2, *latent.shape[1:])
        reference_grids = tuple(each.shape[:2] for each in references)
        return FluxState(image, text, condition, shared, latent_shape, reference_grids, face)

    def run_first_block(self, state: FluxState) -> FluxState:
        given = self.double_modulation(state, 0)
        text, image = self.double_blocks[0](state.text, state.x, self._ropes(state), state.condition, given)
        return state._replace(x=state.face.after_double(0, image) if state.face else image, text=text)

    def run_other_blocks(self, state: FluxState) -> FluxState:
        text = state.text
        image = state.x
        ropes = self._ropes(state)
        for number, double_block in enumerate(self.double_blocks[1:], 1):
            text, image = double_block(text, image, ropes, state.condition, self.double_modulation(state, number))
            if state.face:
                image = state.face.after_double(number, image)

        x = ops.concat([text, image])
        for number, single_block in enumerate(self.single_blocks):
            x = single_block(x, ropes.joint, state.condition, self.single_modulation(state, number))
            if state.face:
                x = state.face.after_single(number, x, len(text))
        return state._replace(x=x[len(text) :])

    def finish(self, state: FluxState) -> Tensor:
        rows, columns = patch_grid(state.latent_shape, self.patch)
        image = _norm(state.x[: rows * columns])
        patches = self.img_out(modulate(image, *self.final_modulation(state)))
        return unpatchify(patches, state.latent_shape, self.patch)

    # Conditioning, which Chroma replaces

    def add_conditioning(self) -> None:
        config = self.config
        width = config.width
        bias = config.is_flux1
        self.time_in = TimeEmbedding(config.frequencies, width, bias=bias)
        if config.guided:
            self.guidance_in = TimeEmbedding(config.frequencies, width, bias=bias)
        if config.is_flux1:
            self.vector_in = TimeEmbedding(config.pooled_width, width)
        else:
            self.shared_mod = {
                "txt": nn.Linear(width, 6 * width, bias=False),
                "img": nn.Linear(width, 6 * width, bias=False),
                "single": nn.Linear(width, 3 * width, bias=False),
            }
        self.final_shift = nn.Linear(width, width, bias)
        self.final_scale = nn.Linear(width, width, bias)

    def condition(self, sigma: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, SharedModulation | None]:
        condition = self.time_in(self._sinusoids(sigma))
        for vector in vectors:
            condition = condition + vector
        condition = ops.silu(condition)
        if self.config.is_flux1:
            return condition, None
        double = StreamModulations(*(BlockModulation.split(self.shared_mod[x](condition)) for x in ("txt", "img")))
        return condition, SharedModulation(double, Modulation.split(self.shared_mod["single"](condition)))

    def double_modulation(self, state: FluxState, number: int) -> StreamModulations | None:
        """Return a block's modulation, or None if it projects its own."""
        return state.shared and state.shared.double

    def single_modulation(self, state: FluxState, number: int) -> Modulation | None:
        return state.shared and state.shared.single

    def final_modulation(self, state: FluxState) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift."""
        return self.final_scale(state.condition), self.final_shift(state.condition)

    def _sinusoids(self, value: Tensor) -> Tensor:
        return ops.timestep_embedding(1000 * value, self.config.frequencies)

    # Positions

    def _ropes(self, state: FluxState) -> Ropes:
        """The first axis tells the picture, at 0, from each reference."""
        grids = list(enumerate([patch_grid(state.latent_shape, self.patch), *state.reference_grids]))
        if self.config.is_flux1:
            text = np.zeros((len(state.text), 3))
            pictures = [grid(i, range(rows), range(columns)) for i, (rows, columns) in grids]
        else:  # a fourth axis counts the text's tokens
            text = grid(0, 0, 0, range(len(state.text)))
            pictures = [grid(10 * i, range(rows), range(columns), 0) for i, (rows, columns) in grids]
        image = np.concatenate(pictures)
        joint = np.concatenate([text, image])
        return Ropes(self._rope(text), self._rope(image), self._rope(joint))

    def _rope(self, positions: Positions) -> Rope:
        return Rope(positions, self.config.axes_dims_rope, self.config.rope_theta, interleaved=True)
