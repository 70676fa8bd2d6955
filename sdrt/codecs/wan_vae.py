"""Wan's video VAEs: finding them in files, and running them."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sdrt.codecs import qwen_vae
from sdrt.codecs.base import Codec
from sdrt.codecs.frames import FrameRunner
from sdrt.graph.weight import Weight, derived_weight
from sdrt.nets.running import Compile
from sdrt.nets.wan_vae import WanVae
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.vetting import Keys

_KEYS = replace(qwen_vae.KEYS, only={**qwen_vae.KEYS.only, "patch_size": (None, 1, 2)})
_PACKED_CHANNELS = 12  # of 2x2 pixels


class WanCodec(Codec):
    def __init__(self, vae: WanVae, compile: Compile) -> None:
        super().__init__(vae.config.channels, vae.config.reduction)
        self.time_reduction = vae.config.time_reduction
        *levels, end = vae.encoding_stages()
        self._encode_levels = FrameRunner("VAE encoder", vae, levels, compile)
        self._encode_end = FrameRunner("VAE encoder's end", vae, [end], compile)
        self._decode = FrameRunner("VAE decoder", vae, vae.decoding_stages(), compile)

    def encode_clip(self, frames: Sequence[Array]) -> Array:
        halved = list(self._encode_levels([frame.transpose(1, 2, 0) for frame in frames]))
        latent = list(self._encode_end(halved))
        if self._encode_end.rehearsing:
            latent = latent[:1] * self.latent_frames(len(frames))
        return np.stack(latent).transpose(3, 0, 1, 2)

    def decode_clip(self, latent: Array) -> Generator[Array, None, None]:
        return (frame.transpose(2, 0, 1) for frame in self._decode(list(latent.transpose(1, 2, 3, 0))))

    def decode(self, latents: Array) -> Array:
        """Decode each of (batch, channels, height, width) as a clip of one frame."""
        return np.stack([frame for latent in latents for frame in self.decode_clip(latent[:, None])])


@dataclass(frozen=True, kw_only=True)
class WanVaeComponent(qwen_vae.QwenVaeComponent):
    keys: Keys | None = field(default_factory=lambda: _KEYS)
    unused: str = "(?!)"
    named: str = "wan"  # Qwen-Image's has the same shapes, and was trained further on single pictures

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        return wan_vae_part(checkpoint.part(name))

    def build(self, config: Mapping[str, Any]) -> WanVae:
        return WanVae(config)


def wan_vae_part(part: Part) -> Part:
    """Bring a part into our names, and size it. Its configuration is empty if it is not such a VAE."""
    if "encoder_widths" in part.config:  # one of ours
        return part
    named = qwen_vae.in_our_names(part)
    if not named.config or named.tensors["decoder.conv_in.weight"].ndim != 5:
        return Part({}, named.tensors)
    patch_size = 2 if named.config["pixel_channels"] == _PACKED_CHANNELS else 1
    tensors = {name: _frames_side_by_side(weight) for name, weight in named.tensors.items()}
    return Part(named.config | {"patch_size": patch_size}, tensors)


def _frames_side_by_side(weight: Weight) -> Weight:
    """Turn a filter of (out, in, frames, height, width) into one of (out, frames * in, height, width)."""
    if weight.ndim != 5:
        return weight
    outputs, inputs, frames, height, width = weight.shape
    shape = (outputs, frames * inputs, height, width)
    return derived_weight(weight, shape, weight.dtype, lambda: weight.numpy().swapaxes(1, 2).reshape(shape))
