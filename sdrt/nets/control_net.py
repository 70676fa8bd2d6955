"""ControlNet (Zhang, Rao and Agrawala, 2023): diffusers' ControlNetModel, and its Union form for SDXL."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import TimeEmbedding
from sdrt.nets.text_unet import SpatialTransformer, TextUNetConfig, added_embedding, embed_conditions
from sdrt.nets.unet import UNetEncoder, UNetState

# The number that Union has for each kind of control picture.
CONTROL_TYPES = {
    "openpose": 0,
    "depth": 1,
    **dict.fromkeys(["scribble", "softedge", "hed"], 2),
    **dict.fromkeys(["canny", "lineart", "mlsd"], 3),
    "normal": 4,
    "segment": 5,
    "tile": 6,
    "repaint": 7,
}


@dataclass(frozen=True)
class ControlNetConfig(TextUNetConfig):
    conditioning_embedding_out_channels: Sequence[int] = (16, 32, 96, 256)
    num_control_type: int = 0  # this and the next are Union's
    num_trans_layer: int = 1


class Control(NamedTuple):
    """A ControlNet as one step uses it."""

    network: Any
    hint: Any  # what its `embed_hint` gave
    strength: Any


class HintEncoder(nn.Module):
    """Brings the control picture down to the latent's size."""

    def __init__(self, widths: Sequence[int], out_channels: int) -> None:
        self.conv_in = nn.Conv2d(3, widths[0], 3, padding=1)
        self.blocks = []
        for width, next_width in itertools.pairwise(widths):
            self.blocks += [nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, next_width, 3, 2, padding=1)]
        self.conv_out = nn.Conv2d(widths[-1], out_channels, 3, padding=1)

    def __call__(self, x: Tensor) -> Tensor:
        for conv in (self.conv_in, *self.blocks):
            x = ops.silu(conv(x))
        return self.conv_out(x)


class HintMixer(nn.Module):
    """Union's transformer block. It attends along the batch, whose pictures are alike, so each gets its own value."""

    def __init__(self, width: int) -> None:
        self.ln_1 = nn.LayerNorm(width)
        self.attn: dict[str, Any] = {
            "in_proj_weight": nn.placeholder(3 * width, width),
            "in_proj_bias": nn.placeholder(3 * width),
            "out_proj": nn.Linear(width, width),
        }
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}

    def __call__(self, x: Tensor) -> Tensor:
        qkv = ops.linear(self.ln_1(x), self.attn["in_proj_weight"], self.attn["in_proj_bias"])
        x = x + self.attn["out_proj"](ops.split(qkv, 3, axis=-1)[2])
        return x + self.mlp["c_proj"](ops.quick_gelu(self.mlp["c_fc"](self.ln_2(x))))


class ControlNet(UNetEncoder):
    """A copy of a UNet's way down, which also sees the hint. What it finds is added to that UNet's skips."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(ControlNetConfig, values)
        config.check_blocks("CrossAttn")
        attends = values.get("mid_block_type") != "UNetMidBlock2D"  # the small ones for SDXL have no attention
        mid_attentions = [SpatialTransformer(config, -1)] if attends else []
        super().__init__(config, lambda level: SpatialTransformer(config, level), mid_attentions)
        if not attends:
            del self.mid_block.resnets[1:]
        self.add_embedding = added_embedding(values, config)

        width = config.block_out_channels[0]
        self.controlnet_cond_embedding = HintEncoder(config.conditioning_embedding_out_channels, width)
        self.controlnet_down_blocks = [nn.Conv2d(channels, channels, 1) for channels in self.skip_channels]
        self.controlnet_mid_block = nn.Conv2d(self.skip_channels[-1], self.skip_channels[-1], 1)
        self.type_count = config.num_control_type
        if self.type_count:
            sinusoids = self.type_count * (config.addition_time_embed_dim or 0)
            self.control_add_embedding = TimeEmbedding(sinusoids, config.time_width)
            self.task_embedding = nn.placeholder(self.type_count, width)
            self.transformer_layes = [HintMixer(width) for _ in range(config.num_trans_layer)]  # so spelt in the files
            self.spatial_ch_projs = nn.Linear(width, width)

    def embed_hint(self, pixels: Tensor, one_hot_type: Tensor | None) -> list[Tensor]:
        """Embed a control picture, from 0 to 1. Return what joins the sample, and for Union what joins the time."""
        hint = self.controlnet_cond_embedding(pixels)
        if one_hot_type is None:
            return [hint]
        summary = hint.mean((2, 3)) + (self.task_embedding * one_hot_type[:, None]).sum(0)
        for layer in self.transformer_layes:
            summary = layer(summary)
        sinusoids = self.config.sinusoids(one_hot_type, self.config.addition_time_embed_dim or 0)
        time = self.control_add_embedding(sinusoids.reshape(1, -1))
        return [hint + self.spatial_ch_projs(summary)[:, :, None, None], time]

    def steer(
        self, state: UNetState, control: Control, sample: Tensor, timestep: Tensor, conditions: Mapping[str, Tensor]
    ) -> UNetState:
        """Add to the `state` of a UNet that has gone down with the same sample, timestep and conditions."""
        hint, *type_embeddings = control.hint
        embedding = sum(type_embeddings, embed_conditions(self, timestep, conditions))
        own = self.embed_sample(sample[:, : self.config.in_channels], embedding, conditions["context"])
        own = self.run_down(own._replace(x=own.x + hint))

        def added(value: Tensor, found: Tensor, conv: nn.Conv2d) -> Tensor:
            with block("control"):
                return value + conv(found) * control.strength

        skips = tuple(map(added, state.skips, own.skips, self.controlnet_down_blocks))
        return state._replace(x=added(state.x, own.x, self.controlnet_mid_block), skips=skips)
