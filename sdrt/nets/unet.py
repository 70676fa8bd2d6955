"""The unconditional UNet of Ho, Jain and Abbeel, 2020: diffusers' UNet2DModel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.errors import ModelError
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import Downsample, PixelAttention, Resnet, TimeEmbedding, Upsample

_FIXED = {
    "act_fn": "silu",
    "time_embedding_type": "positional",
    "resnet_time_scale_shift": "default",
    "downsample_type": "conv",
    "upsample_type": "conv",
    "mid_block_type": "UNetMidBlock2D",
    "mid_block_scale_factor": 1,
    "class_embed_type": None,
    "num_class_embeds": None,
}


@dataclass(frozen=True)
class UNetConfig:
    sample_size: int | Sequence[int] | None = None
    in_channels: int = 3
    out_channels: int = 3
    block_out_channels: Sequence[int] = (224, 448, 672, 896)
    down_block_types: Sequence[str] = ("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D")
    up_block_types: Sequence[str] = ("AttnUpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D")
    layers_per_block: int = 2
    attention_head_dim: int | None = 8
    add_attention: bool = True
    norm_num_groups: int = 32
    attn_norm_num_groups: int | None = None
    norm_eps: float = 1e-5
    downsample_padding: int = 1
    center_input_sample: bool = False
    time_embedding_dim: int | None = None
    flip_sin_to_cos: bool = True
    freq_shift: float = 0

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "UNetConfig":
        config = from_json(cls, values, _FIXED)
        for kind in (*config.down_block_types, *config.up_block_types):
            if kind.removeprefix("Attn") not in ("DownBlock2D", "UpBlock2D"):
                raise ModelError(f"the UNet has a block of type {kind}; sdrt runs plain and Attn blocks")
        return config

    @property
    def time_width(self) -> int:
        return self.time_embedding_dim or 4 * self.block_out_channels[0]


class Stage(nn.Module):
    """The resnets at one resolution, some followed by attention."""

    def __init__(
        self, c: UNetConfig, inputs: Sequence[int], width: int, attentions: int, groups: int | None = None
    ) -> None:
        heads = width // (c.attention_head_dim or width)
        self.resnets = [Resnet(each, width, c.time_width, c.norm_num_groups, c.norm_eps) for each in inputs]
        self.attentions = [
            PixelAttention(width, heads, groups or c.norm_num_groups, c.norm_eps) for _ in range(attentions)
        ]
        self.downsamplers: list[Downsample] = []
        self.upsamplers: list[Upsample] = []

    def layer(self, i: int, x: Tensor, time: Tensor) -> Tensor:
        x = self.resnets[i](x, time)
        return self.attentions[i](x) if i < len(self.attentions) else x


class UNet(nn.Module):
    def __init__(self, c: UNetConfig) -> None:
        self.config, widths, depth = c, c.block_out_channels, c.layers_per_block
        self.time_embedding = TimeEmbedding(widths[0], c.time_width)
        self.conv_in = nn.Conv2d(c.in_channels, widths[0], 3, padding=1)

        skips = [widths[0]]  # the widths of what the way down keeps for the way up
        self.down_blocks: list[Stage] = []
        for width, kind in zip(widths, c.down_block_types, strict=True):
            self.down_blocks.append(Stage(c, [skips[-1], *[width] * (depth - 1)], width, depth * ("Attn" in kind)))
            skips += [width] * depth
            if len(self.down_blocks) < len(widths):
                self.down_blocks[-1].downsamplers = [Downsample(width, c.downsample_padding)]
                skips.append(width)

        below = widths[-1]
        self.mid_block = Stage(c, [below] * 2, below, int(c.add_attention), c.attn_norm_num_groups)

        self.up_blocks: list[Stage] = []
        for width, kind in zip(widths[::-1], c.up_block_types, strict=True):
            inputs = [each + skips.pop() for each in (below, *[width] * depth)]
            self.up_blocks.append(Stage(c, inputs, width, (depth + 1) * ("Attn" in kind)))
            self.up_blocks[-1].upsamplers = [Upsample(width)] if skips else []
            below = width

        self.conv_norm_out = nn.GroupNorm(c.norm_num_groups, widths[0], c.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], c.out_channels, 3, padding=1)

    def __call__(self, x: Tensor, timestep: Tensor) -> Tensor:
        """`timestep` has one value, or one for each sample."""
        c = self.config
        waves = ops.timestep_embedding(
            timestep, c.block_out_channels[0], shift=c.freq_shift, cos_first=c.flip_sin_to_cos
        )
        time = ops.silu(self.time_embedding(waves))

        skips = [x := self.conv_in(2 * x - 1 if c.center_input_sample else x)]
        for stage in self.down_blocks:
            for i in range(len(stage.resnets)):
                skips.append(x := stage.layer(i, x, time))
            for downsample in stage.downsamplers:
                skips.append(x := downsample(x))

        for i in range(2):
            x = self.mid_block.layer(i, x, time)

        for stage in self.up_blocks:
            for i in range(len(stage.resnets)):
                x = stage.layer(i, ops.concat([x, skips.pop()], 1), time)
            for upsample in stage.upsamplers:
                x = upsample(x)

        return self.conv_out(ops.silu(self.conv_norm_out(x)))
