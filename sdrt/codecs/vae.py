"""The VAE of Stable Diffusion and FLUX: finding it in files, and running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sdrt.codecs.base import Codec
from sdrt.codecs.strips import StripRunner
from sdrt.nets.qwen_vae import QwenVae
from sdrt.nets.running import Compile
from sdrt.nets.vae import Vae, VaeConfig
from sdrt.sampling.noise import Array
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import UNSET, fields_of
from sdrt.weights.names import Tensors, count, vae_names
from sdrt.weights.parts import Component, completed, stage_widths
from sdrt.weights.vetting import Keys

UNUSED = r"(loss|model_ema)\..*|bn\.num_batches_tracked"
KEYS = Keys(
    obeyed=f"{fields_of(VaeConfig)} in_channels out_channels down_block_types up_block_types",
    harmless=f"{known_keys.TRAINING} sample_size force_upcast batch_norm_momentum",
    only={
        "act_fn": ("silu", "swish"),
        "mid_block_add_attention": (True,),
        "patch_size": ([2, 2],),
        **dict.fromkeys(["latents_mean", "latents_std"], UNSET),
    },
    counted={name: name for name in ("use_quant_conv", "use_post_quant_conv")},
    library=known_keys.DIFFUSERS,
)


class VaeCodec(Codec):
    """It works in strips where the whole picture does not fit."""

    can_encode = True

    def __init__(self, vae: Vae | QwenVae, compile: Compile) -> None:
        super().__init__(vae.config.channels, vae.config.reduction, vae.config.packing)
        self.run_encoder = StripRunner("VAE encoder", vae, vae.encoding(), compile)
        self.run_decoder = StripRunner("VAE decoder", vae, vae.decoding(), compile)

    def encode(self, pixels: Array) -> tuple[Array, Array]:
        mean, deviation = self.run_encoder(pixels)
        return np.asarray(mean), np.asarray(deviation)

    def decode(self, latents: Array) -> Array:
        return np.asarray(self.run_decoder(latents))


@dataclass(frozen=True, kw_only=True)
class VaeComponent(Component):
    flag: str = "vae"
    prefixes: Sequence[str] = ("first_stage_model.", "vae.")
    keys: Keys | None = field(default_factory=lambda: KEYS)
    unused: str = UNUSED
    latent_scale: Mapping[str, float]  # the family's scaling_factor and shift_factor, for a file that states none
    may_lack_quant_conv: bool = False
    space: str = ""  # one of `LATENT_SPACES`

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        vae = completed(checkpoint.part(name), vae_names, vae_config)
        config = dict(self.latent_scale)
        if "bn.running_mean" in vae.tensors:
            config["batch_norm_eps"] = 1e-4
        config |= vae.config
        if self.may_lack_quant_conv and vae.tensors:
            config["use_quant_conv"] = "quant_conv.weight" in vae.tensors
            config["use_post_quant_conv"] = "post_quant_conv.weight" in vae.tensors
        return replace(vae, config=config)

    def build(self, config: Mapping[str, Any]) -> Vae:
        return Vae(config)


def vae_config(tensors: Tensors) -> dict[str, Any]:
    """Infer a VAE's configuration from its tensors. Empty if they are not a VAE's."""
    if "decoder.conv_in.weight" not in tensors:
        return {}
    decoder_widths = stage_widths(tensors, "decoder.up_blocks")[::-1]
    encoder_widths = stage_widths(tensors, "encoder.down_blocks") or decoder_widths
    config = {
        "block_out_channels": encoder_widths,
        "layers_per_block": count(tensors, "decoder.up_blocks.0.resnets") - 1,
        "latent_channels": tensors["decoder.conv_in.weight"].shape[1],
    }
    if decoder_widths != encoder_widths:
        config["decoder_block_out_channels"] = decoder_widths
    return config
