"""The video VAEs of Wan 2.1 and 2.2, as stages that each take one frame at a time.

Their convolutions are causal in time: each also sees its input at the two frames before. Between stages, a frame is a
tuple of tensors of (1, height, width, channels).
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor, producer
from sdrt.nets import qwen_vae
from sdrt.nets.layers import Layer, apply_layers

Frame: TypeAlias = tuple[Tensor, ...]
FrameStage: TypeAlias = Callable[[Frame], list[Frame]]  # it gives no frame, one or two
_CHANNELS_FIRST = (0, 3, 1, 2)


class Moment(NamedTuple):
    """Where in its clip a stage is."""

    is_first: bool
    is_odd: bool  # the frame's number, from 0
    # Keeps a layer's input for later frames, and returns it after the two before it, which are zeros at first.
    # It is told whether the input comes from a norm, and so fits 16 bits.
    with_past: Callable[[object, Tensor, bool], tuple[Tensor, Tensor, Tensor]]


moment: ContextVar[Moment] = ContextVar("moment")


def _channels_last(x: Tensor) -> Tensor:
    """Undo the transpose that made x, if one did, so that the ops on either side of it can fuse."""
    node = producer(x)
    if node and node.op.name == "transpose" and node.attrs["axes"] == _CHANNELS_FIRST:
        return node.present_inputs[0]
    return x.transpose(0, 2, 3, 1)


class CausalConv(nn.Conv2d):
    """A convolution over three frames, which lie side by side in its channels, the earliest first."""

    def __init__(self, in_channels: int, out_channels: int, size: int, is_normed: bool) -> None:
        super().__init__(3 * in_channels, out_channels, size, padding=size // 2)
        self.is_normed = is_normed

    def frames(self, x: Tensor) -> list[Tensor]:
        frames = moment.get().with_past(self, _channels_last(x), self.is_normed)
        return [frame.transpose(_CHANNELS_FIRST) for frame in frames]

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(ops.concat(self.frames(x), 1))


@dataclass(frozen=True)
class WanVaeConfig(qwen_vae.QwenVaeConfig):
    patch_size: int = 1  # of the squares of pixels that are packed into its pixel_channels

    @property
    def reduction(self) -> int:
        return self.patch_size * super().reduction

    @property
    def time_reduction(self) -> int:
        return 1 << sum(self.halves_time)

    def convolution(self, in_channels: int, out_channels: int, is_normed: bool = True) -> nn.Conv2d:
        return CausalConv(in_channels, out_channels, 3, is_normed)


class DownLevel(qwen_vae.DownLevel):
    """Where it halves time, the first frame goes through alone, and each later pair becomes one."""

    def __init__(self, config: WanVaeConfig, number: int) -> None:
        super().__init__(config, number)
        self.time_conv = CausalConv(self.width, self.width, 1, is_normed=False) if self.halves_time else None

    def step(self, x: Tensor) -> list[Tensor]:
        if not self.time_conv:
            return [self(x)]
        now = moment.get()
        h = self.halved(x)
        if now.is_first or now.is_odd:
            self.time_conv.frames(h)  # only to keep it
        else:
            h = self.time_conv(h)
        if self.has_shortcut:
            _, before, _ = now.with_past(self, _channels_last(x), False)
            h = h + self.shortcut(x, before.transpose(_CHANNELS_FIRST))
        return [] if now.is_odd else [h]


class UpLevel(qwen_vae.UpLevel):
    """Where it doubles time, the first frame goes through alone, and each later one becomes two."""

    def __init__(self, config: WanVaeConfig, number: int) -> None:
        super().__init__(config, number)
        self.time_conv = CausalConv(self.width, 2 * self.width, 1, is_normed=False) if self.doubles_time else None

    def step(self, x: Tensor) -> list[Frame]:
        """Run as far as the doubling of the size, which is left to the next stage, so that less is passed on."""
        h = apply_layers(self.resnets, x)
        if self.time_conv and not moment.get().is_first:
            frames = ops.split(_channels_last(self.time_conv(h)), 2, axis=-1)
        else:
            frames = [_channels_last(h)]
        return [(frame, _channels_last(x)) if self.has_shortcut else (frame,) for frame in frames]

    def finish(self, frame: Frame) -> Tensor:
        """Double the size of one of the frames that `step` gave. Of a pair, the earlier has an odd number."""
        h, *x = (each.transpose(_CHANNELS_FIRST) for each in frame)
        assert self.resample
        h = self.resample(ops.upsample(h, 2))
        return h + self.shortcut(x[0], is_last_frame=not moment.get().is_odd) if x else h


class WanVae(qwen_vae.QwenVae):
    """A clip of 4k + 1 frames has k + 1 latent frames."""

    config: WanVaeConfig
    config_type = WanVaeConfig
    level_types = DownLevel, UpLevel

    def encoding_stages(self) -> list[FrameStage]:
        """List those from pixels to the latents' mean. Only the last must see the whole of a frame."""
        levels = [functools.partial(self._encode_level, number) for number in range(len(self.encoder.levels))]
        return [*levels, self._encode_end]

    def decoding_stages(self) -> list[FrameStage]:
        return [functools.partial(self._decode_level, number) for number in range(len(self.decoder.levels))]

    def _encode_level(self, number: int, frame: Frame) -> list[Frame]:
        x = frame[0].transpose(_CHANNELS_FIRST) if number else self.encoder.conv_in(self._packed(frame[0]))
        return [(_channels_last(h),) for h in self.encoder.levels[number].step(x)]

    def _encode_end(self, frame: Frame) -> list[Frame]:
        half = self.encoder
        layers: list[Layer] = [half.mid_block, half.norm_out, half.conv_out, self.quant_conv, self.posterior]
        mean, _ = apply_layers(layers, frame[0].transpose(_CHANNELS_FIRST))
        return [(_channels_last(mean),)]

    def _decode_level(self, number: int, frame: Frame) -> list[Frame]:
        half = self.decoder
        if number:
            x = half.levels[number - 1].finish(frame)
        else:
            layers: list[Layer] = [self.unstandardised, self.post_quant_conv, half.conv_in, half.mid_block]
            x = apply_layers(layers, frame[0].transpose(_CHANNELS_FIRST))
        level = half.levels[number]
        if level.resample:
            return level.step(x)
        return [(self._unpacked(apply_layers([level, half.norm_out, half.conv_out], x)),)]

    def _packed(self, pixels: Tensor) -> Tensor:
        """Pack each square into channels: by colour, then by column, then by row."""
        n = self.config.patch_size
        _, height, width, _ = pixels.shape
        squares = pixels.reshape(height // n, n, width // n, n, -1).transpose(0, 2, 4, 3, 1)
        return squares.reshape(1, height // n, width // n, -1).transpose(_CHANNELS_FIRST)

    def _unpacked(self, x: Tensor) -> Tensor:
        n = self.config.patch_size
        _, _, height, width = x.shape
        squares = _channels_last(x).reshape(height, width, -1, n, n).transpose(0, 4, 1, 3, 2)
        return squares.reshape(1, height * n, width * n, -1)
