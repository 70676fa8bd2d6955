"""The peers' networks at their published sizes, in PyTorch's default type and on its default device."""

import re
import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from torch import randn

from sdrt.weights import catalogue

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracles

WITH_REFERENCE = ("flux1-kontext-dev", "flux2-klein-4b-edit")  # of the picture's size


def network_and_arguments(name: str, pixels: int, **changes: Any) -> tuple[Any, tuple[Any, ...]]:
    """For a square picture. `vae` is FLUX's decoder, and `sd-vae` Stable Diffusion's."""
    half, side, tokens = torch.tensor([0.5]), pixels // 8, (pixels // 16) ** 2
    seen = 2 * tokens if name in WITH_REFERENCE else tokens
    if name.startswith("flux1"):
        places = _places(seen, 3), _places(512, 3)
        arguments = randn(1, seen, 64), randn(1, 512, 4096), randn(1, 768), half, *places, half
        return diffusers.FluxTransformer2DModel(guidance_embeds=True, **changes), arguments
    if name.startswith("flux2-klein-4b"):
        sizes = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
        arguments = randn(1, seen, 128), randn(1, 512, 7680), half, _places(seen, 4), _places(512, 4)
        return diffusers.Flux2Transformer2DModel(**sizes | changes, guidance_embeds=False), arguments
    if name == "flux3-klein":  # which pads 128 tokens of text to 160
        arguments = randn(1, tokens, 128), randn(1, 160, 20480), half, _places(tokens, 4), _places(160, 4)
        return diffusers.Flux3Transformer2DModel(flow_map=True, **changes), (*arguments, None, None, half / 2)
    if name == "krea2-turbo":
        arguments = randn(1, tokens, 64), randn(1, 128, 12, 2560), half, _places(128 + tokens, 3)
        return diffusers.Krea2Transformer2DModel(**changes), arguments
    if name == "qwen-image-2.1":  # a step after the first, which has kept the text's keys and values
        network = diffusers.QwenImage21Transformer2DModel(**changes)
        cache = QwenImage21KVCache(len(network.transformer_blocks))
        is_picture = torch.arange(128 + tokens // 4)[None] >= 128
        arguments = randn(1, tokens, 64), randn(1, 128, 4096), half, [[(1, side // 2, side // 2)]], is_picture
        network(*arguments, None, None, cache, "extract")
        return network, (*arguments, None, None, cache, "cached")
    if name == "z-image-turbo":
        return diffusers.ZImageTransformer2DModel(**changes), ([randn(16, 1, side, side)], half, [randn(128, 2560)])
    if name == "moss-image":
        return oracles.moss_dit()(**changes), (randn(1, 128, side // 2, side // 2), 1000 * half, randn(1, 128, 4096))
    if name.endswith("vae"):
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        vae = diffusers.AutoencoderKL(**blocks, **catalogue.find_card(card_of(name)).parts["vae"])
        return vae.decoder.to(memory_format=torch.channels_last), (randn(1, vae.config.latent_channels, side, side),)
    sizes, large = catalogue.find_card(name).parts["unet"], name == "sdxl"
    unet = diffusers.UNet2DConditionModel(**sizes, use_linear_projection=large).to(memory_format=torch.channels_last)
    added = {"text_embeds": randn(2, 1280), "time_ids": randn(2, 6)} if large else None
    return unet, (randn(2, 4, side, side), 1000 * half, randn(2, 77, sizes["cross_attention_dim"]), *[None] * 4, added)


def quantise_to_fp8(network: torch.nn.Module) -> None:
    """Give the blocks torchao's FP8 products, with a scale for each row. Modulation has one row, and gains nothing.

    torchao would also turn on Inductor's coordinate descent, with which two blocks take minutes to compile.
    """
    from torchao import quantization

    def is_large_product(layer: torch.nn.Module, path: str) -> bool:
        is_in_block = re.search(r"\.\d+\.", path) and not re.search("norm|modulation", path)
        return isinstance(layer, torch.nn.Linear) and bool(is_in_block)

    config = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow(), set_inductor_config=False
    )
    quantization.quantize_(network, config, is_large_product)


def card_of(name: str) -> str:
    return {"vae": "flux1-dev", "sd-vae": "sd-1.5", "flux2-klein-4b-edit": "flux2-klein-4b"}.get(name, name)


def _places(*shape: int) -> torch.Tensor:
    return torch.randint(64, shape).to(torch.get_default_dtype())
