"""The autoencoder between pictures and latents (Rombach and others, 2022): diffusers' AutoencoderKL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import Downsample, PixelAttention, Resnet, Stage, Upsample

_EPS = 1e-6
_FIXED = {
    "act_fn": "silu",
    **dict.fromkeys(["use_quant_conv", "use_post_quant_conv", "mid_block_add_attention"], True),
    **dict.fromkeys(["latents_mean", "latents_std", "shift_factor"]),
}


@dataclass(frozen=True)
class VaeConfig:
    block_out_channels: Sequence[int] = (64,)
    layers_per_block: int = 1
    latent_channels: int = 4
    norm_num_groups: int = 32
    scaling_factor: float = 0.18215

    @property
    def reduction(self) -> int:
        return 1 << len(self.block_out_channels) - 1


def _resnets(c: VaeConfig, inputs: int, width: int, count: int) -> list[Resnet]:
    return [Resnet(width if i else inputs, width, None, c.norm_num_groups, _EPS) for i in range(count)]


class Coder(nn.Module):
    """The encoder has its middle block last, and the decoder first."""

    def __init__(self, c: VaeConfig, encoding: bool) -> None:
        widths, deepest = c.block_out_channels[:: 1 if encoding else -1], c.block_out_channels[-1]
        self.conv_in = nn.Conv2d(3 if encoding else c.latent_channels, widths[0], 3, padding=1)
        self.mid_block = Stage(_resnets(c, deepest, deepest, 2), [PixelAttention(deepest, 1, c.norm_num_groups, _EPS)])
        depth = c.layers_per_block + (not encoding)
        stages = [Stage(_resnets(c, widths[max(i - 1, 0)], width, depth)) for i, width in enumerate(widths)]
        for stage, width in zip(stages[:-1], widths, strict=False):
            stage.downsamplers, stage.upsamplers = ([Downsample(width, 0)], []) if encoding else ([], [Upsample(width)])
        self.down_blocks, self.up_blocks = (stages, []) if encoding else ([], stages)
        self.conv_norm_out = nn.GroupNorm(c.norm_num_groups, widths[-1], _EPS)
        self.conv_out = nn.Conv2d(widths[-1], 2 * c.latent_channels if encoding else 3, 3, padding=1)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        for stage in (*self.down_blocks, self.mid_block, *self.up_blocks):
            x = stage(x)
        return self.conv_out(ops.silu(self.conv_norm_out(x)))


class Vae(nn.Module):
    """Latents are scaled to about unit variance."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = c = from_json(VaeConfig, config, _FIXED)
        self.encoder, self.decoder = Coder(c, encoding=True), Coder(c, encoding=False)
        self.quant_conv = nn.Conv2d(2 * c.latent_channels, 2 * c.latent_channels, 1)
        self.post_quant_conv = nn.Conv2d(c.latent_channels, c.latent_channels, 1)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the latent."""
        mean, log_variance = ops.split(self.quant_conv(self.encoder(pixels)), 2, axis=1)
        scale = self.config.scaling_factor
        return mean * scale, ops.exp(ops.clip(log_variance, -30, 20) / 2) * scale

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(latents / self.config.scaling_factor))
