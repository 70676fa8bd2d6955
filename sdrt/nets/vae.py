"""The autoencoder between pictures and latents (Rombach and others, 2022): diffusers' AutoencoderKL, and FLUX.2's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import Downsample, Layer, PixelAttention, Resnet, Stage, Upsample

_EPS = 1e-6


@dataclass(frozen=True)
class VaeConfig:
    block_out_channels: Sequence[int] = (64,)
    layers_per_block: int = 1
    latent_channels: int = 4
    norm_num_groups: int = 32
    scaling_factor: float = 0.18215
    shift_factor: float | None = None
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    decoder_block_out_channels: Sequence[int] | None = None
    batch_norm_eps: float | None = None  # FLUX.2's: 2x2 pixels are packed into one, and each channel is standardised

    @property
    def packing(self) -> int:
        return 1 if self.batch_norm_eps is None else 2

    @property
    def channels(self) -> int:
        """Of a latent as the denoiser gets it."""
        return self.latent_channels * self.packing**2

    @property
    def reduction(self) -> int:
        return self.packing << len(self.block_out_channels) - 1


def _resnets(c: VaeConfig, inputs: int, width: int, count: int) -> list[Resnet]:
    return [Resnet(width if i else inputs, width, None, c.norm_num_groups, _EPS) for i in range(count)]


class Coder(nn.Module):
    """The encoder has its middle block last, and the decoder first."""

    def __init__(self, c: VaeConfig, encoding: bool) -> None:
        widths = c.block_out_channels if encoding else (c.decoder_block_out_channels or c.block_out_channels)[::-1]
        deepest = widths[-1 if encoding else 0]
        self.conv_in = nn.Conv2d(3 if encoding else c.latent_channels, widths[0], 3, padding=1)
        self.mid_block = Stage(_resnets(c, deepest, deepest, 2), [PixelAttention(deepest, 1, c.norm_num_groups, _EPS)])
        depth = c.layers_per_block + (not encoding)
        stages = [Stage(_resnets(c, widths[max(i - 1, 0)], width, depth)) for i, width in enumerate(widths)]
        for stage, width in zip(stages[:-1], widths, strict=False):
            stage.downsamplers, stage.upsamplers = ([Downsample(width, 0)], []) if encoding else ([], [Upsample(width)])
        self.down_blocks, self.up_blocks = (stages, []) if encoding else ([], stages)
        self.conv_norm_out = nn.GroupNorm(c.norm_num_groups, widths[-1], _EPS)
        self.conv_out = nn.Conv2d(widths[-1], 2 * c.latent_channels if encoding else 3, 3, padding=1)

    def layers(self) -> list[Layer]:
        body = (layer for stage in (*self.down_blocks, self.mid_block, *self.up_blocks) for layer in stage.layers())
        return [self.conv_in, *body, self.conv_norm_out, ops.silu, self.conv_out]


class Vae(nn.Module):
    """Latents are scaled to about unit variance."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = c = from_json(VaeConfig, config)
        self.encoder, self.decoder = Coder(c, encoding=True), Coder(c, encoding=False)
        self.quant_conv = nn.Conv2d(2 * c.latent_channels, 2 * c.latent_channels, 1) if c.use_quant_conv else None
        self.post_quant_conv = nn.Conv2d(c.latent_channels, c.latent_channels, 1) if c.use_post_quant_conv else None
        self.bn = {f"running_{name}": nn.placeholder(c.channels) for name in ("mean", "var") if c.packing > 1}

    def _centre_and_spread(self) -> tuple[Any, Any]:
        if not self.bn:
            return self.config.shift_factor or 0, 1 / self.config.scaling_factor
        mean, variance = (x[:, None, None] for x in self.bn.values())
        return mean, ops.sqrt(variance + self.config.batch_norm_eps)

    def encoding(self) -> list[Layer]:
        """From pixels to the mean and the standard deviation of the latent."""
        return [*self.encoder.layers(), self._posterior]

    def decoding(self) -> list[Layer]:
        return [self._unpacked, *self.decoder.layers()]

    def _posterior(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        (centre, spread), n = self._centre_and_spread(), self.config.packing
        moments = self.quant_conv(moments) if self.quant_conv else moments
        batch, _, height, width = moments.shape
        packed = moments.reshape(-1, height // n, n, width // n, n).transpose(0, 2, 4, 1, 3)
        mean, log_variance = ops.split(packed.reshape(batch, -1, height // n, width // n), 2, axis=1)
        return (mean - centre) / spread, ops.exp(ops.clip(log_variance, -30, 20) / 2) / spread

    def _unpacked(self, latents: Tensor) -> Tensor:
        (batch, _, height, width), (centre, spread), n = latents.shape, self._centre_and_spread(), self.config.packing
        x = (latents * spread + centre).reshape(-1, n, n, height, width).transpose(0, 3, 1, 4, 2)
        x = x.reshape(batch, -1, height * n, width * n)
        return self.post_quant_conv(x) if self.post_quant_conv else x
