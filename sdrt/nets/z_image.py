"""Z-Image (Tongyi-MAI): text and image are refined apart, and then run as one stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import Attention, FeedForward, modulate, patch_grid, patchify, swiglu, unpatchify
from sdrt.nets.config import from_json
from sdrt.nets.control_net import Control
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.positions import Positions, Rope, grid
from sdrt.nets.staged import StagedTransformer

_TOKEN_MULTIPLE = 32  # learned tokens pad the text and the image to this, and take part in attention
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


class ZImageState(NamedTuple):
    x: Tensor  # (image tokens + text tokens, width), each with its padding
    time: Tensor
    text_tokens: int
    latent_shape: Shape
    controls: Sequence[Control] = ()  # each with its own stream as its hint


class Block(nn.Module):
    """Each layer has a norm before it and another after it. The modulation has no shift."""

    def __init__(self, config: ZImageConfig, modulated: bool) -> None:
        width = config.width
        self.attn = Attention(width, config.head_size, bias=False, eps=1e-5)
        self.mlp = FeedForward(width, config.inner, swiglu, bias=False)
        self.attention_norm1 = nn.RMSNorm(width, config.norm_eps)
        self.attention_norm2 = nn.RMSNorm(width, config.norm_eps)
        self.ffn_norm1 = nn.RMSNorm(width, config.norm_eps)
        self.ffn_norm2 = nn.RMSNorm(width, config.norm_eps)
        if modulated:
            self.mod = nn.Linear(config.time_width, 4 * width)

    def unmodulated(self, x: Tensor, rope: Rope) -> Tensor:
        """Run the block without the time, as the text's refiner does."""
        with block("text"):
            h = self.attn(self.attention_norm1(x), rope)
            x = x + self.attention_norm2(h)
            h = self.mlp(self.ffn_norm1(x))
            return x + self.ffn_norm2(h)

    def __call__(self, x: Tensor, rope: Rope, time: Tensor) -> Tensor:
        with block("block"):
            attention_scale, attention_gate, mlp_scale, mlp_gate = ops.split(self.mod(time), 4, axis=-1)

            attention_gate = ops.tanh(attention_gate)
            h = modulate(self.attention_norm1(x), attention_scale)
            x = x + attention_gate * self.attention_norm2(self.attn(h, rope))

            mlp_gate = ops.tanh(mlp_gate)
            h = modulate(self.ffn_norm1(x), mlp_scale)
            return x + mlp_gate * self.ffn_norm2(self.mlp(h))


def _pad_tokens(x: Tensor, pad_token: Tensor) -> Tensor:
    """Append copies of `pad_token` up to a multiple of `_TOKEN_MULTIPLE` tokens."""
    tokens, width = x.shape
    missing = -tokens % _TOKEN_MULTIPLE
    if not missing:
        return x
    return ops.concat([x, ops.broadcast_to(pad_token, (missing, width))])


def _text_positions(tokens: int) -> Positions:
    return grid(range(1, tokens + 1), 0, 0)


class ZImage(StagedTransformer[ZImageState]):
    """Predicts the velocity of a latent of (channels, height, width).

    The network's own time runs the other way, from 0 at pure noise. So `embed` reverses the time,
    and `finish` negates the result.
    """

    block_lists: ClassVar = {"layers": 1}
    patch = 2

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(ZImageConfig, values)
        width = config.width
        self.image_in = nn.Linear(config.channels, width)
        self.text_in = nn.Linear(config.text_width, width)
        self.text_norm = nn.RMSNorm(config.text_width, config.norm_eps)
        self.time_in = TimeEmbedding(_FREQUENCIES, config.time_width, inner=config.time_inner)
        self.x_pad_token = nn.placeholder(1, width)
        self.cap_pad_token = nn.placeholder(1, width)
        self.context_refiner = [Block(config, modulated=False) for _ in range(config.refiner_layers)]
        self.noise_refiner = [Block(config, modulated=True) for _ in range(config.refiner_layers)]
        self.layers = [Block(config, modulated=True) for _ in range(config.layers)]
        self.final_scale = nn.Linear(config.time_width, width)
        self.image_out = nn.Linear(width, config.channels)

    def embed_text(self, states: Tensor) -> Tensor:
        """Project, pad and refine the text encoder's states, which are the same at every step."""
        text = self.text_in(self.text_norm(states))
        text = _pad_tokens(text, self.cap_pad_token)
        rope = self._rope(_text_positions(len(text)))
        for layer in self.context_refiner:
            text = layer.unmodulated(text, rope)
        return text

    def embed(self, latent: Tensor, sigma: Tensor, text: Tensor, *controls: Control) -> ZImageState:
        """Embed the time, and embed and refine the latent. `text` is what `embed_text` returned."""
        time = self.time_in(ops.timestep_embedding(1000 - 1000 * sigma, _FREQUENCIES))
        image = self._tokens(latent, self.image_in)
        rope = self._rope(self._image_positions(latent.shape, len(text)))

        additions: list[list[Tensor]] = [[] for _ in self.noise_refiner]
        refined = []
        for control in controls:
            stream = self._tokens(control.hint, control.network.image_in)
            stream, found = control.network.refine(stream, image, rope, time)
            refined.append(control._replace(hint=ops.concat([stream, text])))
            for after_layer, addition in zip(additions, found, strict=False):
                after_layer.append(addition * control.strength)

        for layer, after_layer in zip(self.noise_refiner, additions, strict=True):
            image = sum(after_layer, layer(image, rope, time))
        return ZImageState(ops.concat([image, text]), time, len(text), latent.shape, refined)

    def _tokens(self, latent: Tensor, project: nn.Linear) -> Tensor:
        return _pad_tokens(project(patchify(latent, self.patch, channels_first=False)), self.x_pad_token)

    def run_first_block(self, state: ZImageState) -> ZImageState:
        return self._run_layers(state, range(1))

    def run_other_blocks(self, state: ZImageState) -> ZImageState:
        return self._run_layers(state, range(1, len(self.layers)))

    def _run_layers(self, state: ZImageState, numbers: range) -> ZImageState:
        image_positions = self._image_positions(state.latent_shape, state.text_tokens)
        rope = self._rope(np.concatenate([image_positions, _text_positions(state.text_tokens)]))
        x = state.x
        controls = list(state.controls)
        for number in numbers:
            additions = []
            for i, (network, stream, strength) in enumerate(controls):
                if number in network.sizes.places:
                    layer = network.layers[network.sizes.places.index(number)]
                    stream, addition = layer.advance(stream, x, rope, state.time)
                    controls[i] = Control(network, stream, strength)
                    additions.append(addition * strength)
            x = sum(additions, self.layers[number](x, rope, state.time))
        return state._replace(x=x, controls=controls)

    def finish(self, state: ZImageState) -> Tensor:
        rows, columns = patch_grid(state.latent_shape, self.patch)
        image = ops.layer_norm(state.x[: rows * columns], eps=1e-6)
        scale = self.final_scale(ops.silu(state.time))
        patches = self.image_out(modulate(image, scale))
        return -unpatchify(patches, state.latent_shape, self.patch, channels_first=False)

    def _image_positions(self, latent_shape: Shape, text_tokens: int) -> Positions:
        """Place the image after the text, and its padding at the origin."""
        rows, columns = patch_grid(latent_shape, self.patch)
        positions = grid(text_tokens + 1, range(rows), range(columns))
        padding = -len(positions) % _TOKEN_MULTIPLE
        return np.pad(positions, [(0, padding), (0, 0)])

    def _rope(self, positions: Positions) -> Rope:
        return Rope(positions, self.config.axes_dims, self.config.rope_theta, interleaved=True)
