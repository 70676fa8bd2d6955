"""The unconditional UNet of Ho, Jain and Abbeel, 2020: diffusers' UNet2DModel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import PixelAttention
from sdrt.nets.unet import UNet, UNetConfig


@dataclass(frozen=True)
class PixelUNetConfig(UNetConfig):
    block_out_channels: Sequence[int] = (224, 448, 672, 896)
    down_block_types: Sequence[str] = ("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D")
    up_block_types: Sequence[str] = ("AttnUpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D")
    attention_head_dim: int | None = 8
    add_attention: bool = True
    attn_norm_num_groups: int | None = None


class PixelUNet(UNet):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = c = from_json(PixelUNetConfig, config)
        c.check_blocks("Attn")

        def attention(level: int, groups: int | None = None) -> PixelAttention:
            width = c.block_out_channels[level]
            return PixelAttention(
                width, width // (c.attention_head_dim or width), groups or c.norm_num_groups, c.norm_eps
            )

        super().__init__(c, attention, [attention(-1, c.attn_norm_num_groups)] if c.add_attention else [])

    def __call__(self, x: Tensor, timestep: Tensor) -> Tensor:
        """`timestep` has one value, or one for each sample."""
        return self.body(x, self.time_embedding(self.config.waves(timestep, self.config.block_out_channels[0])))
