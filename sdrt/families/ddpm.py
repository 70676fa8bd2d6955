"""Unconditional models that work on pixels, such as google/ddpm-cifar10-32."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from sdrt.codecs.base import Codec
from sdrt.declarations.settings import Settings
from sdrt.denoisers.unet_files import SCHEDULER, UNET_ONLY
from sdrt.encoders.base import PromptEmbeds
from sdrt.errors import ModelError
from sdrt.families.base import Family, register_family
from sdrt.graph.module import Module
from sdrt.nets.pixel_unet import PixelUNet, PixelUNetConfig
from sdrt.nets.running import Compile
from sdrt.sampling.defaults import Default, preferred_sampler
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.levels import trained_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import clip_limit, prediction_type
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import fields_of
from sdrt.weights.names import with_current_attention_names
from sdrt.weights.parts import Component
from sdrt.weights.vetting import Keys

_PIXELS_AT_ONCE = 8192
KEYS = Keys(
    obeyed=fields_of(PixelUNetConfig),
    harmless=f"{known_keys.TRAINING} num_train_timesteps",
    only={
        **UNET_ONLY,
        "downsample_type": ("conv",),
        "upsample_type": ("conv",),
        "mid_block_type": ("UNetMidBlock2D",),
    },
    library=known_keys.DIFFUSERS,
)


@register_family
class Ddpm(Family):
    name = "ddpm"
    components: ClassVar = {"unet": Component(keys=KEYS), "scheduler": SCHEDULER}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        unet = checkpoint.part("unet")
        if unet.config.get("_class_name") != "UNet2DModel" or checkpoint.parts.keys() - cls.components.keys():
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
        unet = self.networks["unet"]
        config = unet.config
        if config.in_channels != config.out_channels or config.in_channels not in (1, 3, 4):
            raise ModelError(
                f"sdrt cannot run a model that maps {config.in_channels} channels to {config.out_channels}"
            )
        self.codec = Codec(config.in_channels)
        self.size_multiple = 2 ** (len(config.block_out_channels) - 1)
        self._unet = compile("diffusion", unet, unet)

        scheduler = self.configs["scheduler"]
        self._levels = trained_levels(scheduler)
        self._prediction = prediction_type(scheduler)
        self._limit = clip_limit(scheduler, by_default=True)

        height, width = np.broadcast_to(config.sample_size or 32, 2).tolist()
        self.defaults = {"width": width, "height": height, "steps": 30, "sampling_method": "ddim_trailing"}
        self.stated_defaults = preferred_sampler(scheduler)
        if scheduler.get("_class_name") == "DDPMScheduler":  # of our solvers, only DDIM clips as it does
            self.stated_defaults = {"sampling_method": Default("ddim_trailing", "the nearest to its DDPMScheduler")}

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"prompt", "negative_prompt", "cfg_scale", "clip_skip", "guidance", "flow_shift"}

    def batch_limit(self, settings: Settings) -> int:
        return max(1, _PIXELS_AT_ONCE // (settings.width * settings.height))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return Denoiser(self.predict, self._levels, self._prediction, self._limit)

    def predict(self, x: Array, timestep: float) -> Array:
        return np.asarray(self._unet(x, np.array([timestep], np.float32)))
