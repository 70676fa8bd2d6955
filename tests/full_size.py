"""Compares a full-size model on random weights with diffusers: full_size.py sd-1.5|sdxl FOLDER.

It leaves a single-file F16 checkpoint in FOLDER. SDXL needs 22 GB of memory, so this is no part of `make test`.
"""

import gc
import sys
from pathlib import Path

import diffusers
import sd_miniatures as mini
import torch
import transformers
from helpers import psnr
from miniatures import perturbed
from safetensors.torch import save_file

import sdrt
from sdrt.weights import catalogue

card, size = catalogue.find_card(sys.argv[1]), {"width": 264, "height": 200}
path = Path(sys.argv[2]) / f"{card.name}.safetensors"
path.parent.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
torch.set_grad_enabled(False)
blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
clip = lambda name: transformers.CLIPTextConfig(**card.parts[name])
networks = {
    "unet": diffusers.UNet2DConditionModel(**card.parts["unet"], use_linear_projection=card.family == "sdxl"),
    "vae": diffusers.AutoencoderKL(**blocks, **card.parts["vae"]),
    "text_encoder": transformers.CLIPTextModel(clip("text_encoder")),
}
others = {
    "tokenizer": mini.tokenizer(),
    "scheduler": diffusers.EulerDiscreteScheduler(**mini.BETAS, timestep_spacing="trailing"),
}
if card.family == "sdxl":
    networks["text_encoder_2"] = transformers.CLIPTextModelWithProjection(clip("text_encoder_2"))
    pipeline = diffusers.StableDiffusionXLPipeline(
        **networks, **others, tokenizer_2=mini.tokenizer("!"), add_watermarker=False
    )
else:
    pipeline = diffusers.StableDiffusionPipeline(**networks, **others, safety_checker=None, feature_extractor=None)
for network in networks.values():
    for parameter in perturbed(network).parameters():
        parameter.copy_(parameter.half())
want = mini.picture(pipeline, **size)
pipeline.to(torch.float16)
parts = mini.single_file_parts(card.family, pipeline)
save_file({prefix + name: x.half().contiguous() for prefix, part in parts.items() for name, x in part.items()}, path)
del pipeline, networks, network, parts
gc.collect()

ours = sdrt.load(path, "cpu")
for prompt in (mini.PROMPT, "a blue boat in the snow"):
    [got] = ours.generate(prompt, negative_prompt=mini.NEGATIVE, **mini.SETTINGS | size)
    print(f"{card.name}, {'the same' if prompt == mini.PROMPT else 'another'} prompt: {psnr(got, want):.1f} dB")
