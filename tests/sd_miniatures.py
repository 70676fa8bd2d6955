"""Small Stable Diffusion pipelines with random weights, and the pictures that diffusers makes with them."""

import functools
import re

import diffusers
import numpy as np
import torch
import transformers
from miniatures import perturbed
from PIL import Image

from sdrt.text.clip_tokenizer import standard_vocabulary
from sdrt.weights import names

SIZE = {"width": 88, "height": 72}
PROMPT, NEGATIVE = "a red kite over the sea!", "fog"
SETTINGS = {
    **SIZE,
    "steps": 4,
    "cfg_scale": 5,
    "seed": 3,
    "rng": "cpu",
    "sampling_method": "euler",
    "scheduler": "trailing",
}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


@functools.cache
def tokenizer(pad="<|endoftext|>"):
    vocabulary = standard_vocabulary()
    merges = [tuple(pair.split()) for pair in vocabulary["merges"]]
    return transformers.CLIPTokenizer(vocabulary["vocab"], merges, pad_token=pad, model_max_length=77)


def clip(width, activation, projection=None):
    sizes = {"hidden_size": width, "intermediate_size": 96, "num_attention_heads": max(width // 64, 1)}
    config = transformers.CLIPTextConfig(
        **sizes, num_hidden_layers=3, hidden_act=activation, projection_dim=projection or width
    )
    network = (transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel)(config)
    for name, parameter in network.named_parameters():
        parameter.data *= 5 if name.endswith(("proj.weight", "fc1.weight", "fc2.weight")) else 1  # lets words be heard
    return perturbed(network)


def build(family, channels=4, scheduler=None, **unet_changes):
    """The numbers of heads and groups are those that sdrt assumes for a file without a configuration."""
    if family == "sdxl-refiner":
        return refiner()
    torch.manual_seed(0)
    unet = {
        "sample_size": 8,
        "in_channels": channels,
        "block_out_channels": (32, 128),
        "layers_per_block": 1,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": 32,
        "attention_head_dim": 8 if family == "sd1" else (1, 2),
        "use_linear_projection": family != "sd1",
    }
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    scale = 0.13025 if family == "sdxl" else 0.18215
    parts = {
        "vae": perturbed(diffusers.AutoencoderKL(**blocks, block_out_channels=(32, 32, 64, 64), scaling_factor=scale)),
        "text_encoder": clip(32, "gelu" if family == "sd2" else "quick_gelu"),
        "tokenizer": tokenizer("!") if family == "sd2" else tokenizer(),
        "scheduler": diffusers.EulerDiscreteScheduler(
            **BETAS, timestep_spacing="trailing", steps_offset=1, **scheduler or {}
        ),
    }
    parts["vae"].quant_conv.weight.data[:4] *= 3 / scale  # latents of about unit size, so that an input picture counts
    if family == "sdxl":
        unet |= {key: tuple(reversed(unet[key])) for key in ("down_block_types", "up_block_types")}
        unet |= {"cross_attention_dim": 160, "transformer_layers_per_block": (1, 2), "addition_embed_type": "text_time"}
        unet |= {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 40 + 6 * 8}
        parts |= {
            "text_encoder_2": clip(128, "gelu", projection=40),
            "tokenizer_2": tokenizer("!"),
            "add_watermarker": False,
        }
    else:
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    network = perturbed(diffusers.UNet2DConditionModel(**unet | unet_changes))
    # Every condition should be heard, but not so loudly that rounding changes the picture. SDXL's text is not normed.
    gains = {"add_embedding": 4, "cond_proj": 10, ".attn2.": 0.5 if family == "sdxl" else 3}
    for name, parameter in network.named_parameters():
        parameter.data *= next((gain for word, gain in gains.items() if word in name), 1)
    kind = diffusers.StableDiffusionXLPipeline if family == "sdxl" else diffusers.StableDiffusionPipeline
    return kind(unet=network, **parts)


def refiner():
    """It shares the base model's VAE and second encoder. As in the real one, only its middle levels attend."""
    parts = build("sdxl").components | {"text_encoder": None, "tokenizer": None}
    unet = diffusers.UNet2DConditionModel.from_config(
        parts["unet"].config,
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=1,
        transformer_layers_per_block=2,
        cross_attention_dim=128,
        projection_class_embeddings_input_dim=40 + 5 * 8,
    )
    for parameter in unet.add_embedding.parameters():
        parameter.data *= 4
    options = {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False, "add_watermarker": False}
    return diffusers.StableDiffusionXLImg2ImgPipeline(**parts | {"unet": perturbed(unet)}, **options)


def seeded():
    return torch.Generator().manual_seed(SETTINGS["seed"])


def picture(pipeline, prompt=PROMPT, negative=NEGATIVE, **options):
    pipeline.set_progress_bar_config(disable=True)
    usual = {
        **SIZE,
        "num_inference_steps": SETTINGS["steps"],
        "guidance_scale": SETTINGS["cfg_scale"],
        "generator": seeded(),
    }
    return pipeline(prompt=prompt, negative_prompt=negative, **usual | options).images[0]


def photograph(seed):
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(blobs).resize(tuple(SIZE.values()), Image.Resampling.BICUBIC)


def original_unet_names(unet):
    """From diffusers' names to the original ones. A test holds this against diffusers' own conversion."""
    attending = [i for i, kind in enumerate(unet.config.up_block_types) if "Attn" in kind]
    table = names.unet_table(len(unet.config.block_out_channels), unet.config.layers_per_block, attending)
    return functools.partial(names.renamed, table={new: old for old, new in table.items()})


def original_vae_name(name):
    for pattern, replacement in [
        (r"up_blocks\.(\d)", lambda found: f"up.{3 - int(found[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"samplers\.0", "sample"),
        (r"to_out\.0", "proj_out"),
        (r"to_|group_|conv_(?=norm_out)|_blocks", ""),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
    ]:
        name = re.sub(pattern, replacement, name)
    return name


def clip_state(network):
    return {name.removeprefix("text_model."): x for name, x in network.state_dict().items()}


def open_clip_state(network, extra_layer=False):
    state, layers = clip_state(network), network.config.num_hidden_layers
    result = {
        "token_embedding.weight": state["embeddings.token_embedding.weight"],
        "positional_embedding": state["embeddings.position_embedding.weight"],
        "text_projection": state.get("text_projection.weight", torch.eye(32)).T,
        "logit_scale": torch.tensor(4.6),
    }
    same = {
        "ln_1": "layer_norm1",
        "ln_2": "layer_norm2",
        "attn.out_proj": "self_attn.out_proj",
        "mlp.c_fc": "mlp.fc1",
        "mlp.c_proj": "mlp.fc2",
    }
    for kind in ("weight", "bias"):
        result[f"ln_final.{kind}"] = state[f"final_layer_norm.{kind}"]
        for i in range(layers + extra_layer):
            new, old = f"transformer.resblocks.{i}.", f"encoder.layers.{i % layers}."
            result |= {f"{new}{a}.{kind}": state[f"{old}{b}.{kind}"] for a, b in same.items()}
            result[f"{new}attn.in_proj_{kind}"] = torch.cat([state[f"{old}self_attn.{x}_proj.{kind}"] for x in "qkv"])
    return result


def single_file_parts(family, pipeline):
    """Each part's tensors under its prefix, as the original checkpoints name them."""
    rename, vae = (
        original_unet_names(pipeline.unet),
        {original_vae_name(k): x for k, x in pipeline.vae.state_dict().items()},
    )
    parts = {
        "model.diffusion_model.": {rename(name): x for name, x in pipeline.unet.state_dict().items()},
        "first_stage_model.": {name: x[..., None, None] if x.ndim == 2 else x for name, x in vae.items()},
    }
    if family == "sd2":
        parts["cond_stage_model.model."] = open_clip_state(pipeline.text_encoder, extra_layer=True)
    elif family == "sdxl-refiner":
        parts["conditioner.embedders.0.model."] = open_clip_state(pipeline.text_encoder_2)
    else:
        owner = "cond_stage_model" if family == "sd1" else "conditioner.embedders.0"
        parts[f"{owner}.transformer.text_model."] = clip_state(pipeline.text_encoder)
    if family == "sdxl":
        parts["conditioner.embedders.1.model."] = open_clip_state(pipeline.text_encoder_2)
    return parts


def joined(parts):
    return {prefix + name: x.contiguous().clone() for prefix, part in parts.items() for name, x in part.items()}
