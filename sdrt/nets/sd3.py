"""Stable Diffusion 3 and 3.5 (Esser and others, 2024): diffusers' SD3Transformer2DModel.

Text and image have their own weights, and meet in each block's attention. Positions are a table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight, gathered
from sdrt.nets.blocks import Attention, FeedForward, Modulation, attend, modulate, patch_grid, patchify, unpatchify
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import grid
from sdrt.nets.staged import StagedTransformer

_EPS = 1e-6
_FREQUENCIES = 256


@dataclass(frozen=True)
class Sd3Config:
    width: int = 2432
    inner: int = 9728
    head_size: int = 64
    layers: int = 38
    text_width: int = 4096
    pooled_width: int = 2048
    channels: int = 64  # of a patch
    table_side: int = 192  # of the square of positions
    normed: bool = True  # queries and keys are, since 3.5
    dual_attention_layers: Sequence[int] = ()  # whose image also attends to itself alone

    def attention(self, project_out: bool = True) -> Attention:
        return Attention(self.width, self.head_size, True, _EPS, project_out, self.normed)


class Sd3State(NamedTuple):
    x: Tensor  # (image tokens, width)
    text: Tensor
    condition: Tensor  # the time and the pooled text, summed and after a SiLU
    latent_shape: Shape


def _norm(x: Tensor) -> Tensor:
    return ops.layer_norm(x, eps=_EPS)


class Stream(nn.Module):
    """The layers that a block has for the text, and again for the image."""

    def __init__(self, config: Sd3Config, dual: bool = False) -> None:
        self.mod = nn.Linear(config.width, (9 if dual else 6) * config.width)
        self.attn = config.attention()
        self.attn2 = config.attention() if dual else None
        self.mlp = FeedForward(config.width, config.inner, None, bias=True)

    def modulations(self, condition: Tensor) -> list[Modulation]:
        """Return those of the joint attention, the feed-forward layer, and any second attention."""
        parts = ops.split(self.mod(condition), 9 if self.attn2 else 6, axis=-1)
        return [Modulation(*parts[i : i + 3]) for i in range(0, len(parts), 3)]

    def update(self, x: Tensor, attended: Tensor, mods: Sequence[Modulation]) -> Tensor:
        updated = x + mods[0].gate * self.attn.out(attended)
        if self.attn2:
            updated = updated + mods[2].gate * self.attn2(mods[2].apply(_norm(x)), None)
        return updated + mods[1].gate * self.mlp(mods[1].apply(_norm(updated)))


class Block(nn.Module):
    def __init__(self, config: Sd3Config, dual: bool) -> None:
        self.txt = Stream(config)
        self.img = Stream(config, dual)

    def __call__(self, text: Tensor, image: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        with block("joint"):
            text_mods = self.txt.modulations(condition)
            image_mods = self.img.modulations(condition)
            text_qkv = self.txt.attn.qkv(text_mods[0].apply(_norm(text)), None)
            image_qkv = self.img.attn.qkv(image_mods[0].apply(_norm(image)), None)
            text_attended, image_attended = ops.split(attend(text_qkv.concat(image_qkv)), [len(text)])
            return self.txt.update(text, text_attended, text_mods), self.img.update(image, image_attended, image_mods)


class LastBlock(nn.Module):
    """The text is only read."""

    def __init__(self, config: Sd3Config, dual: bool) -> None:
        self.text_shift = nn.Linear(config.width, config.width)
        self.text_scale = nn.Linear(config.width, config.width)
        self.txt = {"attn": config.attention(project_out=False)}
        self.img = Stream(config, dual)

    def __call__(self, text: Tensor, image: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        with block("last"):
            mods = self.img.modulations(condition)
            modulated = modulate(_norm(text), self.text_scale(condition), self.text_shift(condition))
            text_qkv = self.txt["attn"].qkv(modulated, None)
            image_qkv = self.img.attn.qkv(mods[0].apply(_norm(image)), None)
            attended = attend(text_qkv.concat(image_qkv))[len(text) :]
            return text, self.img.update(image, attended, mods)


class Sd3(StagedTransformer[Sd3State]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    block_lists: ClassVar = {"blocks": 2}
    patch = 2

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(Sd3Config, values)
        width = config.width
        self.img_in = nn.Linear(config.channels, width)
        self.positions = nn.Embedding(config.table_side**2, width)
        self.txt_in = nn.Linear(config.text_width, width)
        self.time_in = TimeEmbedding(_FREQUENCIES, width)
        self.vector_in = TimeEmbedding(config.pooled_width, width)
        kinds: list[type[Block | LastBlock]] = [*[Block] * (config.layers - 1), LastBlock]
        self.blocks = [kind(config, i in config.dual_attention_layers) for i, kind in enumerate(kinds)]
        self.final_shift = nn.Linear(width, width)
        self.final_scale = nn.Linear(width, width)
        self.img_out = nn.Linear(width, config.channels)

    def embed_text(self, states: Tensor, pooled: Tensor) -> list[Tensor]:
        return [self.txt_in(states), self.vector_in(pooled)]

    def embed(self, latent: Tensor, sigma: Tensor, embedded: Sequence[Tensor]) -> Sd3State:
        text, pooled = embedded
        time = self.time_in(ops.timestep_embedding(1000 * sigma, _FREQUENCIES))
        image = self.img_in(patchify(latent, self.patch)) + self._positions(*patch_grid(latent.shape, self.patch))
        return Sd3State(image, text, ops.silu(time + pooled), latent.shape)

    def run_first_block(self, state: Sd3State) -> Sd3State:
        return _run(self.blocks[:1], state)

    def run_other_blocks(self, state: Sd3State) -> Sd3State:
        return _run(self.blocks[1:], state)

    def finish(self, state: Sd3State) -> Tensor:
        x = modulate(_norm(state.x), self.final_scale(state.condition), self.final_shift(state.condition))
        return unpatchify(self.img_out(x), state.latent_shape, self.patch, channels_first=False)

    def _positions(self, rows: int, columns: int) -> Weight:
        """Cut the middle out of the table, on the host: all of it takes up to 450 MB."""
        side = self.config.table_side
        places = grid(range(rows), range(columns)) + ((side - rows) // 2, (side - columns) // 2)
        return Weight(gathered(self.positions.weight, places @ (side, 1)), "positions")


def _run(blocks: Sequence[Block | LastBlock], state: Sd3State) -> Sd3State:
    text, image = state.text, state.x
    for each in blocks:
        text, image = each(text, image, state.condition)
    return state._replace(x=image, text=text)
