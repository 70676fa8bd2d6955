"""Unconditional models that work on pixels, such as google/ddpm-cifar10-32."""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.errors import ModelError
from sdrt.families.base import Family
from sdrt.graph.module import Module
from sdrt.nets.pixel_unet import PixelUNet
from sdrt.nets.running import Compile
from sdrt.sampling.defaults import Default, preferred_sampler
from sdrt.sampling.levels import trained_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser, clip_limit, prediction_type
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.names import with_current_attention_names

_PIXELS_AT_ONCE = 8192


class Ddpm(Family):
    name = "ddpm"
    config_keys: ClassVar = {"unet": known_keys.PIXEL_UNET, "scheduler": known_keys.DIFFUSION_SCHEDULER}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        unet = checkpoint.parts.get("unet", Part())
        if unet.config.get("_class_name") != "UNet2DModel" or set(checkpoint.parts) - {"unet", "scheduler"}:
            return None
        renamed = replace(unet, tensors=with_current_attention_names(unet.tensors))
        return replace(checkpoint, parts={**checkpoint.parts, "unet": renamed})

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        return {"unet": PixelUNet(checkpoint.parts["unet"].config)}

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        if "scheduler" not in checkpoint.parts:
            raise ModelError("its noise levels are unknown. Put its scheduler_config.json beside the weights.")
        super().__init__(checkpoint, compile)
        unet, schedule = self.networks["unet"], checkpoint.parts["scheduler"].config
        assert isinstance(unet, PixelUNet)
        self._config, self._unet = unet.config, compile("diffusion", unet, unet)
        channels = self._config.in_channels, self._config.out_channels
        if channels not in ((1, 1), (3, 3), (4, 4)):
            raise ModelError(f"sdrt cannot run a model that maps {channels[0]} channels to {channels[1]}")
        self._meaning = trained_levels(schedule), prediction_type(schedule), clip_limit(schedule, by_default=True)
        height, width = np.broadcast_to(self._config.sample_size or 32, 2).tolist()
        self.defaults = {"width": width, "height": height, "steps": 30, "sampling_method": "ddim_trailing"}
        self.stated_defaults = preferred_sampler(schedule)
        if schedule.get("_class_name") == "DDPMScheduler":  # of our solvers, only DDIM clips as it does
            self.stated_defaults = {"sampling_method": Default("ddim_trailing", "the nearest to its DDPMScheduler")}
        self.size_multiple = 2 ** (len(self._config.block_out_channels) - 1)

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"prompt", "negative_prompt", "cfg_scale", "clip_skip", "guidance", "flow_shift"}

    def latent_shape(self, settings: Settings) -> tuple[int, ...]:
        return self._config.in_channels, settings.height, settings.width

    def batch_limit(self, settings: Settings) -> int:
        return max(1, _PIXELS_AT_ONCE // (settings.width * settings.height))

    def denoiser(self, settings: Settings, embeddings: Embeddings) -> Denoiser:
        return Denoiser(self._predict, *self._meaning)

    def decode(self, latents: Array) -> Array:
        return latents

    def _predict(self, x: Array, timestep: float) -> Array:
        return np.asarray(self._unet(x, np.array([timestep], np.float32)))
