"""The VAEs of Qwen-Image and Qwen-Image 2.1. They have the designs of Wan's for video, and run on a single frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight
from sdrt.nets.config import from_json
from sdrt.nets.layers import Layer, Stage, apply_layers, from_tokens, multi_head_attention, to_tokens
from sdrt.nets.vae import pixel_shuffle, pixel_unshuffle

_EPS = 1e-20  # the norms only keep from dividing by zero


@dataclass(frozen=True)
class QwenVaeConfig:
    encoder_widths: Sequence[int] = (96, 192, 384, 384)
    decoder_widths: Sequence[int] = (384, 384, 192, 96)  # from the latent on
    depth: int = 2  # resnets at each of the encoder's levels; the decoder has one more
    channels: int = 16
    pixel_channels: int = 3  # 4 with alpha
    has_shortcuts: bool = False  # around each level
    halves_time: Sequence[bool] = (False, True, True)  # at each downsampling; only the shortcuts depend on it
    latents_mean: Sequence[float] = (0,)
    latents_std: Sequence[float] = (1,)

    @property
    def packing(self) -> int:
        return 1

    @property
    def reduction(self) -> int:
        return 1 << (len(self.encoder_widths) - 1)

    def convolution(self, in_channels: int, out_channels: int, is_normed: bool = True) -> nn.Conv2d:
        """Make one of those that in Wan's VAEs also reach back in time. `is_normed` says that a norm feeds it."""
        return nn.Conv2d(in_channels, out_channels, 3, padding=1)


class NormAndSilu(nn.RMSNorm):
    """RMS norm across each pixel's channels, and then SiLU."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, _EPS)

    def __call__(self, x: Tensor) -> Tensor:
        channels_last = x.transpose(0, 2, 3, 1)
        return ops.silu(super().__call__(channels_last)).transpose(0, 3, 1, 2)


class Resnet(nn.Module):
    def __init__(self, config: QwenVaeConfig, in_channels: int, out_channels: int) -> None:
        self.norm1 = NormAndSilu(in_channels)
        self.conv1 = config.convolution(in_channels, out_channels)
        self.norm2 = NormAndSilu(out_channels)
        self.conv2 = config.convolution(out_channels, out_channels)
        self.conv_shortcut = nn.Conv2d(in_channels, out_channels, 1) if in_channels != out_channels else None

    def __call__(self, x: Tensor) -> Tensor:
        with block("resnet"):
            h = self.conv2(self.norm2(self.conv1(self.norm1(x))))
            return h + (self.conv_shortcut(x) if self.conv_shortcut else x)


class MidBlock(nn.Module):
    """Self-attention among all pixels, between two resnets."""

    def __init__(self, config: QwenVaeConfig, channels: int) -> None:
        self.resnets = _resnets(config, channels, channels, 2)
        self.norm = nn.RMSNorm(channels, _EPS)
        self.to_qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.resnets[0](x)
        with block("attention"):
            tokens = to_tokens(x)
            q, k, v = ops.split(self.to_qkv(self.norm(tokens)), 3, axis=-1)
            x = from_tokens(self.proj(multi_head_attention(q, k, v, heads=1)) + tokens, *x.shape[2:])
        return self.resnets[1](x)


def _resnets(config: QwenVaeConfig, in_channels: int, out_channels: int, count: int) -> list[Resnet]:
    return [Resnet(config, out_channels if i else in_channels, out_channels) for i in range(count)]


class DownLevel(Stage):
    """Resnets, and then a halving of the size at every level but the last."""

    def __init__(self, config: QwenVaeConfig, number: int) -> None:
        widths = config.encoder_widths
        self.width = widths[number]
        is_last = number == len(widths) - 1
        self.resnets = _resnets(config, widths[max(number - 1, 0)], self.width, config.depth)
        self.resample = None if is_last else nn.Conv2d(self.width, self.width, 3, stride=2, padding=((0, 1), (0, 1)))
        self.has_shortcut = config.has_shortcuts
        self.halves_time = not is_last and config.halves_time[number]

    def __call__(self, x: Tensor) -> Tensor:
        h = self.halved(x)
        return h + self.shortcut(x) if self.has_shortcut else h

    def halved(self, x: Tensor) -> Tensor:
        h = apply_layers(self.resnets, x)
        return self.resample(h) if self.resample else h

    def shortcut(self, x: Tensor, before: Tensor | None = None) -> Tensor:
        """Fold pixels into channels, and average runs of those. To halve time, a frame or zeros come `before`."""
        batch, channels, height, width = x.shape
        if self.resample:
            height, width = height // 2, width // 2

        def folded(frame: Tensor) -> Tensor:
            return (pixel_unshuffle(frame, 2) if self.resample else frame).reshape(batch, channels, -1, height * width)

        x = folded(x)
        if before is not None:
            x = ops.concat([folded(before), x], 2)
        elif self.halves_time:
            x = ops.pad(x, [(0, 0), (0, 0), (x.shape[2], 0), (0, 0)])
        return x.reshape(batch, self.width, -1, height * width).mean(2).reshape(batch, self.width, height, width)


class UpLevel(Stage):
    """Resnets, and then a doubling of the size at every level but the last."""

    def __init__(self, config: QwenVaeConfig, number: int) -> None:
        widths = config.decoder_widths
        self.width = widths[number]
        narrowing = 1 if config.has_shortcuts else 2  # of the channels, at each doubling
        is_last = number == len(widths) - 1
        in_channels = widths[number - 1] // narrowing if number else self.width
        self.resnets = _resnets(config, in_channels, self.width, config.depth + 1)
        self.resample = None if is_last else nn.Conv2d(self.width, self.width // narrowing, 3, padding=1)
        self.has_shortcut = config.has_shortcuts and not is_last
        self.doubles_time = not is_last and config.halves_time[-1 - number]

    def __call__(self, x: Tensor) -> Tensor:
        h = apply_layers(self.resnets, x)
        if self.resample:
            h = self.resample(ops.upsample(h, 2))
        return h + self.shortcut(x) if self.has_shortcut else h

    def shortcut(self, x: Tensor, is_last_frame: bool = True) -> Tensor:
        """Spread each run of channels over the frames and the 2x2 pixels of one channel, and keep one frame."""
        batch, channels, height, width = x.shape
        run = channels // self.width
        places = 8 if self.doubles_time else 4
        first = places - 4 if is_last_frame else 0
        picks = [place * run // places for place in range(first, first + 4)]
        if len(set(picks)) == 1:
            return ops.upsample(x[:, picks[0] :: run], 2)
        pixels = ops.stack([x[:, pick::run] for pick in picks], 2)
        return pixel_shuffle(pixels.reshape(batch, -1, height, width), 2)


class Encoder(nn.Module):
    def __init__(self, config: QwenVaeConfig, level: type[Any]) -> None:
        widths = config.encoder_widths
        self.conv_in = config.convolution(config.pixel_channels, widths[0], is_normed=False)
        self.levels = [level(config, number) for number in range(len(widths))]
        self.mid_block = MidBlock(config, widths[-1])
        self.norm_out = NormAndSilu(widths[-1])
        self.conv_out = config.convolution(widths[-1], 2 * config.channels)


class Decoder(nn.Module):
    def __init__(self, config: QwenVaeConfig, level: type[Any]) -> None:
        widths = config.decoder_widths
        self.conv_in = config.convolution(config.channels, widths[0], is_normed=False)
        self.mid_block = MidBlock(config, widths[0])
        self.levels = [level(config, number) for number in range(len(widths))]
        self.norm_out = NormAndSilu(widths[-1])
        self.conv_out = config.convolution(widths[-1], config.pixel_channels)


class QwenVae(nn.Module):
    """It is used as `Vae` is. Each channel of its latents is standardised."""

    config_type: ClassVar[type[QwenVaeConfig]] = QwenVaeConfig
    level_types: ClassVar[tuple[type[DownLevel], type[UpLevel]]] = DownLevel, UpLevel

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.config = config = from_json(self.config_type, values)
        self.encoder = Encoder(config, self.level_types[0])
        self.decoder = Decoder(config, self.level_types[1])
        self.quant_conv = nn.Conv2d(2 * config.channels, 2 * config.channels, 1)
        self.post_quant_conv = nn.Conv2d(config.channels, config.channels, 1)

    def encoding(self) -> list[Layer]:
        half = self.encoder
        ends: list[Layer] = [half.mid_block, half.norm_out, half.conv_out, self.quant_conv, self.posterior]
        return [self._with_alpha, half.conv_in, *half.levels, *ends]

    def decoding(self) -> list[Layer]:
        half = self.decoder
        starts: list[Layer] = [self.unstandardised, self.post_quant_conv, half.conv_in, half.mid_block]
        return [*starts, *half.levels, half.norm_out, half.conv_out]

    def _with_alpha(self, pixels: Tensor) -> Tensor:
        """Make an RGB picture opaque, if this VAE takes alpha."""
        if pixels.shape[1] == self.config.pixel_channels:
            return pixels
        return ops.concat([pixels, 0 * pixels[:, :1] + 1], 1)

    def _mean_and_std(self) -> list[Weight]:
        return [
            Weight(np.reshape(x, (-1, 1, 1)).astype(float)) for x in (self.config.latents_mean, self.config.latents_std)
        ]

    def posterior(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        shift, scale = self._mean_and_std()
        mean, log_variance = ops.split(moments, 2, axis=1)
        return (mean - shift) / scale, ops.exp(ops.clip(log_variance, -30, 20) / 2) / scale

    def unstandardised(self, latents: Tensor) -> Tensor:
        shift, scale = self._mean_and_std()
        return latents * scale + shift
