"""Anima (CircleStone Labs): the transformer of NVIDIA's Cosmos-Predict2, for one frame.

It was trained on T5's states. An adapter makes their like from T5's tokens and a language model's states.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import QKV, Attention, Modulation, attend, modulate, patch_grid, patchify, split_heads, unpatchify
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Rope, grid
from sdrt.nets.staged import StagedTransformer

_EPS = 1e-6
_THETA = 10000


@dataclass(frozen=True)
class AnimaConfig:
    width: int = 2048
    inner: int = 8192
    head_size: int = 128
    layers: int = 28
    rank: int = 256  # of the modulations' projections
    channels: int = 64  # of a patch
    text_width: int = 1024
    rope_scale: Sequence[float] = (1, 4, 4)  # by which RoPE is stretched in time, rows and columns
    vocab_size: int = 32128  # T5's
    llm_width: int = 1024
    adapter_inner: int = 4096
    adapter_head_size: int = 64
    adapter_layers: int = 6


class KeysAndValues(NamedTuple):
    k: Tensor
    v: Tensor


class AnimaState(NamedTuple):
    x: Tensor  # (image tokens, width)
    text: Sequence[KeysAndValues]  # for each block
    time: Tensor  # after a SiLU
    shared: Tensor  # a shift, scale and gate that are added to every layer's own
    latent_shape: Shape


class CrossAttention(Attention):
    def __init__(self, width: int, context_width: int, head_size: int) -> None:
        super().__init__(width, head_size, False, _EPS)
        self.k = nn.Linear(context_width, width, bias=False)
        self.v = nn.Linear(context_width, width, bias=False)

    def read(self, context: Tensor) -> KeysAndValues:
        k = self.k_norm(split_heads(self.k(context), self.head_size))
        return KeysAndValues(k, split_heads(self.v(context), self.head_size))

    def queries(self, x: Tensor) -> Tensor:
        return self.q_norm(split_heads(self.q(x), self.head_size))


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        self.up = nn.Linear(width, inner, bias)
        self.down = nn.Linear(inner, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(ops.gelu(self.up(x)))


class AdapterBlock(nn.Module):
    def __init__(self, config: AnimaConfig) -> None:
        width = config.text_width
        self.norm1, self.norm2, self.norm3 = (nn.RMSNorm(width, _EPS) for _ in range(3))
        self.attn = Attention(width, config.adapter_head_size, False, _EPS)
        self.cross = CrossAttention(width, config.llm_width, config.adapter_head_size)
        self.mlp = Mlp(width, config.adapter_inner, bias=True)

    def __call__(self, x: Tensor, states: Tensor, mask: Tensor, states_mask: Tensor, rope: Rope) -> Tensor:
        with block("adapter"):
            x = x + self.attn.out(attend(self.attn.qkv(self.norm1(x), rope), mask=mask))
            k, v = self.cross.read(states)
            q = self.cross.queries(self.norm2(x))
            x = x + self.cross.out(attend(QKV(rope(q), rope(k), v), mask=states_mask))
            return x + self.mlp(self.norm3(x))


class Adapter(nn.Module):
    def __init__(self, config: AnimaConfig) -> None:
        self.head_size = config.adapter_head_size
        self.embed = nn.Embedding(config.vocab_size, config.text_width)
        self.blocks = [AdapterBlock(config) for _ in range(config.adapter_layers)]
        self.out_proj = nn.Linear(config.text_width, config.text_width)
        self.norm = nn.RMSNorm(config.text_width, _EPS)

    def __call__(self, x: Tensor, states: Tensor, mask: Tensor, states_mask: Tensor) -> Tensor:
        """`x` is rows of `embed` that the caller has looked up. It and the `states` are padded to one length."""
        rope = Rope(grid(range(len(x))), [self.head_size], _THETA, interleaved=False)
        for each in self.blocks:
            x = each(x, states, mask, states_mask, rope)
        return self.norm(self.out_proj(x))


class LowRank(nn.Module):
    def __init__(self, config: AnimaConfig, vectors: int) -> None:
        self.linear_1 = nn.Linear(config.width, config.rank, bias=False)
        self.linear_2 = nn.Linear(config.rank, vectors * config.width, bias=False)

    def __call__(self, time: Tensor) -> Tensor:
        return self.linear_2(self.linear_1(time))


def _norm(x: Tensor) -> Tensor:
    return ops.layer_norm(x, eps=_EPS)


class Block(nn.Module):
    def __init__(self, config: AnimaConfig) -> None:
        self.attn_mod, self.cross_mod, self.mlp_mod = (LowRank(config, 3) for _ in range(3))
        self.attn = Attention(config.width, config.head_size, False, _EPS)
        self.cross = CrossAttention(config.width, config.text_width, config.head_size)
        self.mlp = Mlp(config.width, config.inner, bias=False)

    def __call__(self, x: Tensor, text: KeysAndValues, rope: Rope, time: Tensor, shared: Tensor) -> Tensor:
        with block("cosmos"):
            mod = Modulation.split(self.attn_mod(time) + shared)
            x = x + mod.gate * self.attn(mod.apply(_norm(x)), rope)

            mod = Modulation.split(self.cross_mod(time) + shared)
            q = self.cross.queries(mod.apply(_norm(x)))
            x = x + mod.gate * self.cross.out(attend(QKV(q, *text)))

            mod = Modulation.split(self.mlp_mod(time) + shared)
            return x + mod.gate * self.mlp(mod.apply(_norm(x)))


class Anima(StagedTransformer[AnimaState]):
    """Predicts the velocity of a latent of (channels, height, width)."""

    block_lists: ClassVar = {"blocks": 1}
    patch = 2

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(AnimaConfig, values)
        width = config.width
        self.adapter = Adapter(config)
        self.img_in = nn.Linear(config.channels + self.patch**2, width, bias=False)
        self.time_in = TimeEmbedding(width, 3 * width, inner=width, bias=False)
        self.time_norm = nn.RMSNorm(width, _EPS)
        self.blocks = [Block(config) for _ in range(config.layers)]
        self.final_mod = LowRank(config, 2)
        self.img_out = nn.Linear(width, config.channels, bias=False)

    def embed_text(self, states: Tensor) -> list[KeysAndValues]:
        embedded = []
        for each in self.blocks:
            with block("keys"):
                embedded.append(each.cross.read(states))
        return embedded

    def embed(self, latent: Tensor, sigma: Tensor, text: Sequence[KeysAndValues]) -> AnimaState:
        masked = ops.pad(latent, [(0, 1), (0, 0), (0, 0)])  # a last channel marks padding, of which there is none
        sinusoids = ops.timestep_embedding(sigma, self.config.width)
        time = ops.silu(self.time_norm(sinusoids))
        return AnimaState(self.img_in(patchify(masked, self.patch)), text, time, self.time_in(sinusoids), latent.shape)

    def run_first_block(self, state: AnimaState) -> AnimaState:
        return self._run(state, range(1))

    def run_other_blocks(self, state: AnimaState) -> AnimaState:
        return self._run(state, range(1, len(self.blocks)))

    def finish(self, state: AnimaState) -> Tensor:
        shift, scale = ops.split(self.final_mod(state.time) + state.shared[:, : 2 * self.config.width], 2, axis=-1)
        patches = self.img_out(modulate(_norm(state.x), scale, shift))
        return unpatchify(patches, state.latent_shape, self.patch, channels_first=False)

    def _run(self, state: AnimaState, numbers: range) -> AnimaState:
        x = state.x
        rope = self._rope(*patch_grid(state.latent_shape, self.patch))
        for number in numbers:
            x = self.blocks[number](x, state.text[number], rope, state.time, state.shared)
        return state._replace(x=x)

    def _rope(self, rows: int, columns: int) -> Rope:
        """A third of each head goes to the rows and a third to the columns. The rest is for time, which is 0."""
        dims = self.config.head_size // 6 * 2
        theta = _THETA * self.config.rope_scale[1] ** (dims / (dims - 2))
        axes_dims = [self.config.head_size - 2 * dims, dims, dims]
        return Rope(grid(0, range(rows), range(columns)), axes_dims, theta, interleaved=False)
