"""Unconditional models that work on pixels, such as google/ddpm-cifar10-32."""

import logging
from dataclasses import replace

import numpy as np

from sdrt.errors import ModelError
from sdrt.families.base import Compile, Family
from sdrt.graph.module import Module
from sdrt.nets.unet import UNet, UNetConfig
from sdrt.sampling.levels import trained_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser, prediction_type
from sdrt.settings import Settings
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.names import with_current_attention_names

_PIXELS_AT_ONCE = 8192


class Ddpm(Family):
    name = "ddpm"

    @staticmethod
    def recognise(checkpoint: Checkpoint) -> Checkpoint | None:
        unet = checkpoint.parts.get("unet", Part())
        if unet.config.get("_class_name") != "UNet2DModel" or set(checkpoint.parts) - {"unet", "scheduler"}:
            return None
        renamed = replace(unet, tensors=with_current_attention_names(unet.tensors))
        return replace(checkpoint, parts={**checkpoint.parts, "unet": renamed})

    @staticmethod
    def networks(checkpoint: Checkpoint) -> dict[str, Module]:
        return {"unet": UNet(UNetConfig.from_json(checkpoint.parts["unet"].config))}

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        if "scheduler" not in checkpoint.parts:
            raise ModelError("its noise levels are unknown. Put its scheduler_config.json beside the weights.")
        self._config, schedule = (
            UNetConfig.from_json(checkpoint.parts["unet"].config),
            checkpoint.parts["scheduler"].config,
        )
        channels = self._config.in_channels, self._config.out_channels
        if channels not in ((1, 1), (3, 3), (4, 4)) or schedule.get("thresholding"):
            raise ModelError(
                f"it maps {channels[0]} channels to {channels[1]} or needs thresholding, which sdrt cannot run"
            )
        unet = UNet(self._config).load(checkpoint.parts["unet"].tensors)
        self._unet = compile(unet, unet)
        limit = float(schedule.get("clip_sample_range", 1)) if schedule.get("clip_sample", True) else None
        self._denoiser = Denoiser(self._predict, trained_levels(schedule), prediction_type(schedule), limit)
        height, width = np.broadcast_to(self._config.sample_size or 32, 2).tolist()
        self.defaults = {"width": width, "height": height, "steps": 30, "sampling_method": "ddim_trailing"}
        self.size_multiple = 2 ** (len(self._config.block_out_channels) - 1)

    def latent_shape(self, settings: Settings) -> tuple[int, ...]:
        return self._config.in_channels, settings.height, settings.width

    def batch_limit(self, settings: Settings) -> int:
        return max(1, _PIXELS_AT_ONCE // (settings.width * settings.height))

    def denoiser(self, settings: Settings) -> Denoiser:
        if settings.prompt or settings.negative_prompt:
            logging.getLogger("sdrt").warning("this model takes no prompt, so the prompt is ignored")
        return self._denoiser

    def decode(self, latents: Array) -> Array:
        return latents

    def _predict(self, x: Array, timestep: float) -> Array:
        return np.asarray(self._unet(x, np.array([timestep], np.float32)))
