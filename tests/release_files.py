"""How the models, picture records and batch in data/release were written.

They are proofs of what the release wrote, so they are never written again with later code. This ran from a clone of
cb94898, in an environment with no other sdrt:

    PYTHONPATH=. python /path/to/tests/release_files.py
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import release_pictures
import torch
import transformers
from PIL import Image
from release_pictures import FOLDER
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

import sdrt
from sdrt.cli import main
from sdrt.nets.moss import Moss

LETTERS = "abcdefghijklmnopqrstuvwxyz"
BATCH = """prompt,seed,init_img,strength,name
a red kite,1,,,
a boat,2,photo.png,0.5,from-photo
a boat <lora:ink:0.8>,3,,,inked
a red kite,3,,,plain
a kite <lora:ink:0.5>,5,photo.png,0.5,
"""
FINISHED_ROWS = 3


def randomised(network):
    """Give a network matrices that keep the size of their input, and norms and biases that matter."""
    for name, parameter in network.named_parameters():
        noise = torch.randn_like(parameter)
        if parameter.ndim == 1:
            parameter.data = parameter.data + 0.1 * noise
        elif "embed_tokens" in name or "token_embedding" in name or name == "shared.weight":
            parameter.data = noise
        else:
            parameter.data = noise * parameter[0].numel() ** -0.5
    return network.eval()


def clip_tokenizer(pad="<|endoftext|>"):
    signs = [*LETTERS, "!"]
    tokens = [*signs, *(f"{sign}</w>" for sign in signs), "re", "red</w>", "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocabulary, [("r", "e"), ("re", "d</w>")], pad_token=pad, model_max_length=77)


def clip(width, activation, projected=False):
    config = transformers.CLIPTextConfig(
        vocab_size=58,
        bos_token_id=56,
        eos_token_id=57,
        hidden_size=width,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=2,
        hidden_act=activation,
        projection_dim=width,
    )
    kind = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    network = randomised(kind(config))
    for name, parameter in network.named_parameters():
        if name.endswith("final_layer_norm.bias"):
            parameter.data -= 0.2  # like the trained ones, its states have a mean that is clear of zero
    return network


def vae(kind=diffusers.AutoencoderKL, **options):
    network = kind(
        block_out_channels=(4, 4, 8, 8),
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        norm_num_groups=2,
        latent_channels=4,
        layers_per_block=1,
        **options,
    )
    randomised(network)
    network.encoder.conv_out.weight.data[:4] *= 4  # so that an input picture counts
    network.decoder.conv_out.weight.data *= 0.7  # so that few pixels are clipped
    return network


def stable_diffusion(family, scheduler=None, **unet_changes):
    text_width = 32 if family == "sd2" else 16  # 32 is one block of Q8_0
    unet = {
        "sample_size": 4,
        "block_out_channels": (8, 16),
        "norm_num_groups": 4,
        "layers_per_block": 1,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": text_width,
        "attention_head_dim": 2,
        "use_linear_projection": family != "sd1",
    }
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    parts = {
        "vae": vae(scaling_factor=0.13025 if family == "sdxl" else 0.18215),
        "text_encoder": clip(text_width, "gelu" if family == "sd2" else "quick_gelu"),
        "tokenizer": clip_tokenizer("!") if family == "sd2" else clip_tokenizer(),
        "scheduler": scheduler(**betas),
    }
    if family == "sdxl":
        unet |= {"cross_attention_dim": 32, "addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        unet |= {"projection_class_embeddings_input_dim": 16 + 6 * 4}
        parts |= {"text_encoder_2": clip(16, "gelu", projected=True), "tokenizer_2": clip_tokenizer("!")}
        kind, extras = diffusers.StableDiffusionXLPipeline, {"add_watermarker": False}
    else:
        kind = diffusers.StableDiffusionPipeline
        extras = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return kind(unet=randomised(diffusers.UNet2DConditionModel(**unet | unet_changes)), **parts, **extras)


def qwen(hybrid=False):
    tokens = [*sorted(ByteLevel.alphabet()), "re", "red", "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(
        {token: number for number, token in enumerate(tokens)},
        [("r", "e"), ("re", "d")],
        additional_special_tokens=["<|im_start|>", "<|im_end|>", "<think>", "</think>"],
    )
    sizes = {"vocab_size": 264, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    if hybrid:
        sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        network = transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(**sizes, rope_parameters=rope))
    else:
        network = transformers.Qwen3Model(transformers.Qwen3Config(**sizes, rope_parameters={"rope_theta": 1e6}))
    return {"text_encoder": randomised(network), "tokenizer": tokenizer}


def packed_vae():
    network = vae(diffusers.AutoencoderKLFlux2)
    network.bn.running_mean.normal_(0, 0.3)
    network.bn.running_var.uniform_(0.5, 2)
    return network


def flux_vae():
    return vae(scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False)


_FLOW = diffusers.FlowMatchEulerDiscreteScheduler
_BLOCKS = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}


def flux(guided):
    sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 16}
    transformer = randomised(diffusers.FluxTransformer2DModel(**_BLOCKS, **sizes, guidance_embeds=guided))
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((word, -5.0) for word in ["▁", *LETTERS, "▁red"])]
    t5_sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "num_heads": 2, "d_ff": 32, "num_layers": 1}
    t5 = randomised(transformers.T5EncoderModel(transformers.T5Config(**t5_sizes, feed_forward_proj="gated-gelu")))
    encoders = clip(16, "quick_gelu"), clip_tokenizer(), t5, transformers.T5Tokenizer(pieces, extra_ids=0)
    return diffusers.FluxPipeline(_FLOW(use_dynamic_shifting=guided), flux_vae(), *encoders, transformer)


def klein():
    sizes = {"joint_attention_dim": 48, "axes_dims_rope": (4, 4, 4, 4), "in_channels": 16, "guidance_embeds": False}
    transformer = randomised(diffusers.Flux2Transformer2DModel(**_BLOCKS, **sizes))
    return diffusers.Flux2KleinPipeline(
        _FLOW(use_dynamic_shifting=True), packed_vae(), **qwen(), transformer=transformer
    )


def z_image():
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, axes_dims=[4, 6, 6], **sizes)
    time_layers = transformer.t_embedder.mlp  # diffusers fixes their inner width at 1,024
    time_layers[0] = torch.nn.Linear(time_layers[0].in_features, 16)
    time_layers[2] = torch.nn.Linear(16, time_layers[2].out_features)
    return diffusers.ZImagePipeline(_FLOW(shift=3), flux_vae(), **qwen(), transformer=randomised(transformer))


class MossPipeline:
    """diffusers lacks this family, so its transformer is written under sdrt's names."""

    def save_pretrained(self, folder):
        parts = {**qwen(hybrid=True), "vae": packed_vae()}
        for name, part in parts.items():
            part.save_pretrained(folder / name)
        sizes = {"width": 48, "inner": 32, "head_size": 24, "layers": 2, "text_layers": 1, "text_width": 16}
        weights = Moss({**sizes, "channels": 16}).named_weights()
        tensors = {}
        for name, weight in weights.items():
            noise = torch.randn(weight.shape)
            is_norm = weight.ndim == 1 and name.endswith("weight")
            tensors[name] = noise * weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.1 * noise + is_norm
        (folder / "transformer").mkdir()
        (folder / "transformer/config.json").write_text('{"dim": 48}')
        save_file(tensors, folder / "transformer/diffusion_pytorch_model.safetensors")
        (folder / "model_index.json").write_text(json.dumps({name: ["x", "y"] for name in [*parts, "transformer"]}))


def v_ddim(**betas):
    return diffusers.DDIMScheduler(**betas, prediction_type="v_prediction", clip_sample=False, set_alpha_to_one=False)


# For each model: what builds it, and the type that it is converted to.
MODELS = {
    "sd1": (lambda: stable_diffusion("sd1", diffusers.PNDMScheduler), "f16"),
    "sd1-inpainting": (lambda: stable_diffusion("sd1", diffusers.DDIMScheduler, in_channels=9), "bf16"),
    "sd1-lcm": (lambda: stable_diffusion("sd1", diffusers.LCMScheduler, time_cond_proj_dim=8), "int8"),
    "sd2": (lambda: stable_diffusion("sd2", v_ddim), "q8_0"),
    "sdxl": (lambda: stable_diffusion("sdxl", diffusers.EulerDiscreteScheduler), "f16"),
    "flux1-dev": (lambda: flux(guided=True), "f16"),
    "flux1-schnell": (lambda: flux(guided=False), "q4_0"),
    "flux2-klein": (klein, "fp8"),
    "z-image": (z_image, "fp8"),
    "moss-image": (MossPipeline, "bf16"),
}


def write_models(scratch):
    for name, (build, stored) in MODELS.items():
        torch.manual_seed(0)
        build().save_pretrained(scratch / name)
        sdrt.convert(scratch / name, FOLDER / f"{name}.gguf", stored)


def write_inputs():
    blobs = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(blobs).resize((48, 32), Image.Resampling.BICUBIC).save(FOLDER / "photo.png")
    torch.manual_seed(0)
    layer = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_v"
    tensors = {f"{layer}.lora_down.weight": torch.randn(2, 16), f"{layer}.lora_up.weight": torch.randn(16, 2)}
    save_file(tensors, FOLDER / "ink.safetensors")


def run_sdrt(*words):
    assert main(words) == 0


def write_records_and_batch(scratch):
    for name in ("sd1.gguf", "photo.png", "ink.safetensors"):
        shutil.copy(FOLDER / name, scratch)
    os.chdir(scratch)
    flags = [word for pair in release_pictures.RECORDED.items() for word in pair]
    for suffix in ("png", "jpg", "webp"):
        run_sdrt("generate", *flags, "-o", str(FOLDER / f"record.{suffix}"))
    # The first rows alone leave what an interrupted run leaves.
    Path("prompts.csv").write_text("".join(BATCH.splitlines(keepends=True)[: 1 + FINISHED_ROWS]))
    run_sdrt("batch", "prompts.csv", "-m", "sd1.gguf", "-o", "batch", *release_pictures.BATCH_FLAGS)
    shutil.copytree("batch", FOLDER / "batch", dirs_exist_ok=True)
    (FOLDER / "prompts.csv").write_text(BATCH)


if __name__ == "__main__":
    assert Path(sdrt.__file__).parents[1] == Path.cwd(), "run this from a clone of the release, with its own sdrt"
    with tempfile.TemporaryDirectory() as scratch:
        write_models(Path(scratch))
        write_inputs()
        write_records_and_batch(Path(scratch))
