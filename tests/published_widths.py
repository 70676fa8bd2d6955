"""The oracles' pipelines at their published widths, with random weights under which the prompt matters."""

import re
from unittest import mock

import diffusers
import flow_miniatures
import numpy as np
import oracles
import sd_miniatures
import torch
import transformers
import wan_miniatures
from helpers import psnr
from PIL import Image

from sdrt.weights import catalogue

_CARDS = {"sd1": "sd-1.5", "sd2": "sd-2.1", "sdxl": "sdxl", "flux1": "flux1-dev", "flux2-klein": "flux2-klein-4b"}
_CARDS |= {"z-image": "z-image-turbo", "moss-image": "moss-image", "wan": "wan2.1-t2v-1.3b"}
_TEXT_LAYERS = {"flux1": 24, "flux2-klein": 36, "z-image": 36, "moss-image": 32, "wan": 24}
_VAE_BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}

# With default initialisation, every token gets about the same attention, and the prompt hardly matters.
_GAINS = {
    r"(token_embedding|embed_tokens)\.weight": 8,
    r"attn2\.to_|attn1\.to_[qk]": 2.5,
    r"^(?!layers\.\d+\.self_attn).*(norm_(added_)?[qk]|[qk]_norm)\.weight": 1.6,
    r"time_text_embed\.text_embedder": 4,
    r"add_v_proj": 3,
}
_LAST_LAYER = r"^(conv_out|proj_out|all_final_layer\.2-1\.linear|final_linear_video)\.weight"
# What else is scaled until the prompt matters: klein's text is faint beside its image, and SDXL's picture has little
# contrast. More contrast magnifies sdrt's errors just as much.
_FURTHER_GAINS = {"flux2-klein": {r"add_v_proj": 3}, "sdxl": {r"^decoder\.conv_out": 1.4}}

PROMPTS = ("a red kite over the sea!", "three blue boats in deep snow")
STEPS, SEED = 4, 3
ANOTHER_PROMPT = 26  # dB, at most
CFG = {"sd1": 5, "sd2": 5, "sdxl": 5, "flux1": 1, "flux2-klein": 1, "z-image": 1, "moss-image": 3, "wan": 3}
FRAMES = {"wan": 5}
# A short prompt would be lost among the padding, or among 4,096 tokens of image.
REPEATS = {"sdxl": 10, "flux2-klein": 30, "z-image": 40, "moss-image": 30, "wan": 20}


def prompt_of(family, number):
    return " ".join([PROMPTS[number]] * REPEATS.get(family, 1))


def noise_drawn_in_f32():
    """So that an oracle in 16 bits starts from the same noise."""
    draw = torch.randn
    return mock.patch("torch.randn", lambda *shape, dtype=None, **rest: draw(*shape, **rest).to(dtype or torch.float32))


def stacked(frames):
    """A clip as one picture, with its frames one below another."""
    return Image.fromarray(np.concatenate(frames))


@torch.no_grad()
def their_picture(family, pipeline, side, prompt=0, steps=STEPS):
    options = {"width": side, "height": side, "num_inference_steps": steps, "guidance_scale": CFG[family]}
    options |= {
        "flux1": {"guidance_scale": 3.5},
        "flux2-klein": {"text_encoder_out_layers": (1, 2, 3)},
        "z-image": {"guidance_scale": 0},
        "wan": {"num_frames": FRAMES["wan"], "max_sequence_length": 512, "output_type": "pil"},
    }.get(family, {})
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(SEED)
    with noise_drawn_in_f32(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        made = pipeline(prompt=prompt_of(family, prompt), generator=generator, **options)
    return stacked(made.frames[0]) if family in FRAMES else made.images[0]


def make_the_prompt_matter(family, pipeline, side):
    """Give the text, or the whole denoiser, more say, until the oracle tells two prompts apart."""
    for _ in range(8):
        if psnr(*(their_picture(family, pipeline, side, prompt) for prompt in (0, 1))) <= ANOTHER_PROMPT:
            return
        scale(pipeline, {_LAST_LAYER: 1.5, **_FURTHER_GAINS.get(family, {})})


@torch.no_grad()
def scale(pipeline, gains):
    for network in flow_miniatures.networks_of(pipeline):
        for name, parameter in network.named_parameters():
            for pattern, gain in gains.items():
                parameter *= gain if re.search(pattern, name) else 1


def _clip(sizes, projected=False):
    kind = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    return kind(transformers.CLIPTextConfig(**sizes))


def _stable_diffusion(family, parts):
    prediction = parts["scheduler"].get("prediction_type", "epsilon")
    given = {
        "unet": diffusers.UNet2DConditionModel(**parts["unet"], use_linear_projection=family != "sd1"),
        "vae": diffusers.AutoencoderKL(**_VAE_BLOCKS, **parts["vae"]),
        "text_encoder": _clip(parts["text_encoder"]),
        "tokenizer": sd_miniatures.tokenizer("!") if family == "sd2" else sd_miniatures.tokenizer(),
    }
    with torch.device("cpu"):
        given["scheduler"] = diffusers.EulerDiscreteScheduler(
            **sd_miniatures.BETAS, timestep_spacing="trailing", steps_offset=1, prediction_type=prediction
        )
    if family == "sdxl":
        second = {"text_encoder_2": _clip(parts["text_encoder_2"], True), "tokenizer_2": sd_miniatures.tokenizer("!")}
        return diffusers.StableDiffusionXLPipeline(**given, **second, add_watermarker=False)
    return diffusers.StableDiffusionPipeline(
        **given, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def _qwen3(layers):
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes |= {"vocab_size": 2016, "num_hidden_layers": layers, "head_dim": 128, "rope_parameters": {"rope_theta": 1e6}}
    return transformers.Qwen3Model(transformers.Qwen3Config(**sizes))


def _qwen3_5(layers):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    sizes |= {"vocab_size": 2016, "num_hidden_layers": layers, "head_dim": 256, "rope_parameters": rope}
    return transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(**sizes))


def _wan(blocks, t5_sizes):
    with torch.device("cpu"):
        scheduler = wan_miniatures.scheduler()
    return diffusers.WanPipeline(
        tokenizer=flow_miniatures.t5_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**t5_sizes)),
        transformer=diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=blocks),
        vae=diffusers.AutoencoderKLWan(),
        scheduler=scheduler,
    )


def _flow(family, parts, depth, whole_text):
    text_layers = _TEXT_LAYERS[family] if whole_text else 4

    def blocks(count):
        return max(1, round(count * depth))

    t5_sizes = {"vocab_size": 64, "d_model": 4096, "d_kv": 64, "num_heads": 64, "d_ff": 10240}
    t5_sizes |= {"num_layers": text_layers, "feed_forward_proj": "gated-gelu"}
    if family == "wan":
        return _wan(blocks(30), t5_sizes)
    with torch.device("cpu"):
        options = {"shift": 3} if family == "z-image" else {"use_dynamic_shifting": True}
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**options)
    packed = "batch_norm_eps" in parts["vae"]
    vae = (diffusers.AutoencoderKLFlux2 if packed else diffusers.AutoencoderKL)(**_VAE_BLOCKS, **parts["vae"])
    if family == "flux1":
        sizes = {"num_layers": blocks(19), "num_single_layers": blocks(38), "guidance_embeds": True}
        t5 = transformers.T5EncoderModel(transformers.T5Config(**t5_sizes))
        encoders = _clip(parts["text_encoder"]), sd_miniatures.tokenizer(), t5, flow_miniatures.t5_tokenizer()
        return diffusers.FluxPipeline(scheduler, vae, *encoders, diffusers.FluxTransformer2DModel(**sizes))
    given = {"vae": vae, "tokenizer": flow_miniatures.qwen_tokenizer()}
    if family == "moss-image":
        transformer = oracles.moss_dit()(num_layers=blocks(42))
        return flow_miniatures.MossPipeline(**given, text_encoder=_qwen3_5(text_layers), transformer=transformer)
    given |= {"scheduler": scheduler, "text_encoder": _qwen3(text_layers)}
    if family == "z-image":
        transformer = diffusers.ZImageTransformer2DModel(n_layers=blocks(30))
        for token in (transformer.x_pad_token, transformer.cap_pad_token):
            token.data.normal_()
        return diffusers.ZImagePipeline(**given, transformer=transformer)
    sizes = {"num_layers": blocks(5), "num_single_layers": blocks(20), "num_attention_heads": 24}
    transformer = diffusers.Flux2Transformer2DModel(**sizes, joint_attention_dim=7680, guidance_embeds=False)
    return diffusers.Flux2KleinPipeline(**given, transformer=transformer, is_distilled=True)


@torch.no_grad()
def build(family, depth, device, whole_text=False):
    """`depth` is the share of a transformer's blocks. T5 and Qwen have four layers, or with `whole_text` all."""
    torch.manual_seed(0)
    parts = catalogue.find_card(_CARDS[family]).parts
    with torch.device(device):
        pipeline = (
            _stable_diffusion(family, parts) if family.startswith("sd") else _flow(family, parts, depth, whole_text)
        )
    for network in flow_miniatures.networks_of(pipeline):
        for parameter in network.eval().parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    scale(pipeline, _GAINS)
    return pipeline
