"""The VAE (Rombach and others, 2022): diffusers' AutoencoderKL, and FLUX.2's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.config import from_json
from sdrt.nets.layers import Downsample, Layer, PixelAttention, Resnet, ResnetStack, Upsample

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
    # Only FLUX.2 has this. It packs 2x2 pixels into one, and standardises each channel.
    batch_norm_eps: float | None = None

    @property
    def packing(self) -> int:
        """The side of the square of the encoder's pixels that makes one pixel of the latent."""
        return 1 if self.batch_norm_eps is None else 2

    @property
    def channels(self) -> int:
        """The channels of a latent as the denoiser gets it."""
        return self.latent_channels * self.packing**2

    @property
    def reduction(self) -> int:
        """How many times smaller a latent's sides are than the picture's."""
        halvings = len(self.block_out_channels) - 1
        return self.packing << halvings


def _resnets(config: VaeConfig, in_channels: int, out_channels: int, count: int) -> list[Resnet]:
    resnets = []
    for _ in range(count):
        resnets.append(Resnet(in_channels, out_channels, None, config.norm_num_groups, _EPS))
        in_channels = out_channels
    return resnets


def _mid_block(config: VaeConfig, channels: int) -> ResnetStack:
    attention = PixelAttention(channels, heads=1, groups=config.norm_num_groups, eps=_EPS)
    return ResnetStack(_resnets(config, channels, channels, 2), [attention])


def _stacks(config: VaeConfig, widths: Sequence[int], depth: int) -> list[ResnetStack]:
    """Make a stack of `depth` resnets for each width."""
    stacks = []
    channels = widths[0]
    for width in widths:
        stacks.append(ResnetStack(_resnets(config, channels, width, depth)))
        channels = width
    return stacks


class VaeEncoder(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        widths = config.block_out_channels
        self.conv_in = nn.Conv2d(3, widths[0], 3, padding=1)
        self.mid_block = _mid_block(config, widths[-1])
        self.down_blocks = _stacks(config, widths, config.layers_per_block)
        for down_block, width in zip(self.down_blocks[:-1], widths[:-1], strict=True):
            down_block.downsamplers = [Downsample(width, padding=0)]
        self.conv_norm_out = nn.GroupNorm(config.norm_num_groups, widths[-1], _EPS)
        self.conv_out = nn.Conv2d(widths[-1], 2 * config.latent_channels, 3, padding=1)

    def layers(self) -> list[Layer]:
        layers: list[Layer] = [self.conv_in]
        for stack in (*self.down_blocks, self.mid_block):
            layers += stack.layers()
        return [*layers, self.conv_norm_out, ops.silu, self.conv_out]


class VaeDecoder(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        widths = (config.decoder_block_out_channels or config.block_out_channels)[::-1]
        self.conv_in = nn.Conv2d(config.latent_channels, widths[0], 3, padding=1)
        self.mid_block = _mid_block(config, widths[0])
        self.up_blocks = _stacks(config, widths, config.layers_per_block + 1)
        for up_block, width in zip(self.up_blocks[:-1], widths[:-1], strict=True):
            up_block.upsamplers = [Upsample(width)]
        self.conv_norm_out = nn.GroupNorm(config.norm_num_groups, widths[-1], _EPS)
        self.conv_out = nn.Conv2d(widths[-1], 3, 3, padding=1)

    def layers(self) -> list[Layer]:
        layers: list[Layer] = [self.conv_in]
        for stack in (self.mid_block, *self.up_blocks):
            layers += stack.layers()
        return [*layers, self.conv_norm_out, ops.silu, self.conv_out]


class Vae(nn.Module):
    """Converts between pictures and latents, which are scaled to about unit variance.

    Each direction is a list of layers, so that a caller can run them one resolution at a time.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(VaeConfig, values)
        channels = config.latent_channels
        self.encoder = VaeEncoder(config)
        self.decoder = VaeDecoder(config)
        self.quant_conv = nn.Conv2d(2 * channels, 2 * channels, 1) if config.use_quant_conv else None
        self.post_quant_conv = nn.Conv2d(channels, channels, 1) if config.use_post_quant_conv else None
        self.bn = {}
        if config.batch_norm_eps is not None:
            self.bn["running_mean"] = nn.placeholder(config.channels)
            self.bn["running_var"] = nn.placeholder(config.channels)

    def encoding(self) -> list[Layer]:
        """List the layers from pixels to the mean and the standard deviation of the latent."""
        return [*self.encoder.layers(), self._posterior]

    def decoding(self) -> list[Layer]:
        """List the layers from a latent to pixels."""
        return [self._decoder_input, *self.decoder.layers()]

    def _shift_and_scale(self) -> tuple[Any, Any]:
        """Return what standardises a latent, as in `(latent - shift) / scale`."""
        if not self.bn:
            return self.config.shift_factor or 0, 1 / self.config.scaling_factor
        mean = self.bn["running_mean"][:, None, None]
        variance = self.bn["running_var"][:, None, None]
        return mean, ops.sqrt(variance + self.config.batch_norm_eps)

    def _posterior(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the encoder's output into the standardised latent's mean and standard deviation."""
        shift, scale = self._shift_and_scale()
        if self.quant_conv:
            moments = self.quant_conv(moments)
        moments = pixel_unshuffle(moments, self.config.packing)
        mean, log_variance = ops.split(moments, 2, axis=1)
        mean = (mean - shift) / scale
        std = ops.exp(ops.clip(log_variance, -30, 20) / 2) / scale
        return mean, std

    def _decoder_input(self, latents: Tensor) -> Tensor:
        """Undo a latent's standardising and packing."""
        shift, scale = self._shift_and_scale()
        x = pixel_shuffle(latents * scale + shift, self.config.packing)
        return self.post_quant_conv(x) if self.post_quant_conv else x


def pixel_unshuffle(x: Tensor, n: int) -> Tensor:
    """Pack each square of n by n pixels into the channels of one."""
    batch, _, height, width = x.shape
    x = x.reshape(-1, height // n, n, width // n, n)
    x = x.transpose(0, 2, 4, 1, 3)  # (batch * channels, n, n, height / n, width / n)
    return x.reshape(batch, -1, height // n, width // n)


def pixel_shuffle(x: Tensor, n: int) -> Tensor:
    """Undo `pixel_unshuffle`."""
    batch, _, height, width = x.shape
    x = x.reshape(-1, n, n, height, width)
    x = x.transpose(0, 3, 1, 4, 2)  # (batch * channels, height, n, width, n)
    return x.reshape(batch, -1, height * n, width * n)
