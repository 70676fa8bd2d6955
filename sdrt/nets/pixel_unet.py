"""The unconditional UNet of Ho, Jain and Abbeel, 2020: diffusers' UNet2DModel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import PixelAttention
from sdrt.nets.unet import UNet, UNetConfig, UNetState


@dataclass(frozen=True)
class PixelUNetConfig(UNetConfig):
    block_out_channels: Sequence[int] = (224, 448, 672, 896)
    down_block_types: Sequence[str] = ("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D")
    up_block_types: Sequence[str] = ("AttnUpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D")
    attention_head_dim: int | None = 8
    add_attention: bool = True
    attn_norm_num_groups: int | None = None


class PixelUNet(UNet):
    """Denoises pixels, with self-attention and no prompt."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(PixelUNetConfig, values)
        config.check_blocks("Attn")

        def make_attention(level: int, groups: int | None = None) -> PixelAttention:
            channels = config.block_out_channels[level]
            head_size = config.attention_head_dim or channels
            groups = groups or config.norm_num_groups
            return PixelAttention(channels, channels // head_size, groups, config.norm_eps)

        mid_attentions = []
        if config.add_attention:
            mid_attentions.append(make_attention(-1, config.attn_norm_num_groups))
        super().__init__(config, make_attention, mid_attentions)

    def embed(self, sample: Tensor, timestep: Tensor) -> UNetState:
        """Embed the sample and the timestep, which has one value, or one for each sample."""
        sinusoids = self.config.sinusoids(timestep, self.config.block_out_channels[0])
        return self.embed_sample(sample, self.time_embedding(sinusoids))
