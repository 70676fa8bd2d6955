"""Telling from its layers which family of models a LoRA was trained on."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sdrt.lora.dialects import Factors


class Origin(NamedTuple):
    label: str
    families: tuple[str, ...] = ()  # those of sdrt that it may be

    def __str__(self) -> str:
        return f"{self.label} ({self.families[0]})" if len(self.families) == 1 else self.label


_SD1 = Origin("SD 1", ("sd1",))
_SD2 = Origin("SD 2", ("sd2",))
_SDXL = Origin("SDXL", ("sdxl",))
_BY_TEXT_WIDTH = {768: _SD1, 1024: _SD2, 2048: _SDXL}
_UNET = r"(down|up|input|output)_blocks_\d|(mid|middle)_block_"
_FLUX = r"(double|single|single_transformer)_blocks_\d"
_FLUX1 = ("flux1", "chroma")
_FLUX2 = ("flux2-klein", "flux2-dev")

# The first that matches a layer's name decides.
_BY_LAYER_NAME = [
    (rf"({_UNET}).*transformer_blocks_[1-9]|add_embedding|label_emb", _SDXL),
    (r"joint_blocks_\d", Origin("SD 3", ("sd3",))),
    (r"(te2|text_encoder_2|clip_g_transformer)_(text_model_)?encoder_layers_\d", _SDXL),
    (r"(down_blocks_0|up_blocks_3)_attentions|input_blocks_[12]_1_", Origin("SD 1 or 2", ("sd1", "sd2"))),
    (_UNET, Origin("Stable Diffusion", ("sd1", "sd2", "sdxl", "ddpm"))),
    (r"to_qkv_mlp_proj|stream_modulation|ff_(context_)?linear_in", Origin("FLUX.2", _FLUX2)),
    (rf"({_FLUX}).*(_mod_lin|modulation_lin|proj_mlp|norm_linear)|double_blocks_1\d", Origin("FLUX.1", _FLUX1)),
    (_FLUX, Origin("FLUX", _FLUX1 + _FLUX2)),
    (r"layers_\d+_(attention|feed_forward)_|(noise|context)_refiner", Origin("Z-Image", ("z-image",))),
    (r"layers_\d+_proj_", Origin("MOSS-Image", ("moss-image",))),
    (r"transformer_blocks_\d+_(img|txt)_(mlp|mod)", Origin("Qwen-Image", ("qwen-image", "qwen-image-2.1"))),
    (r"blocks_\d+_(cross|self)_attn_(q|output)_proj", Origin("Anima", ("anima",))),
    (r"blocks_\d+_cross_attn_", Origin("Wan", ("wan",))),
]


def origin_of(layers: Mapping[str, Factors]) -> Origin | None:
    """Guess which family a LoRA was made for, from its cross-attention's width or its names."""
    for name, factors in layers.items():
        down = factors.tensors.get("down")
        reads_text = re.search(rf"({_UNET}).*attn2_to_[kv]$", name)
        if reads_text and down is not None and down.ndim == 2 and down.shape[1] in _BY_TEXT_WIDTH:
            return _BY_TEXT_WIDTH[down.shape[1]]
    for pattern, origin in _BY_LAYER_NAME:
        if any(re.search(pattern, name) for name in layers):
            return origin
    return None
