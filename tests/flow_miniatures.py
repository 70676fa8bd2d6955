"""Small transformer pipelines with random weights, and the pictures that their oracles make."""

import functools
import json
import re
import sys
import types
from pathlib import Path

import diffusers
import oracles
import other_miniatures
import qwen_miniatures
import sd_miniatures
import torch
import transformers
from miniatures import perturbed
from safetensors.torch import save_file

FAMILIES = ["moss-image", "flux1", "flux2-klein", "z-image"]
SIZE = {"width": 80, "height": 48}
PROMPT, NEGATIVE = sd_miniatures.PROMPT, ""
SETTINGS = {**SIZE, "steps": 4, "seed": 3, "rng": "cpu"}
CFG = {
    "moss-image": 3,
    "flux1": 1,
    "flux2-klein": 4,
    "z-image": 3,
    "qwen-image-2.1": 2,
    "qwen-image": 4,
    "krea2": 3,
    "flux2-dev": 1,
    "anima": 4,
    "chroma": 5,
    "sd3": 4.5,
    "flux3-klein": 3.5,
}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
START = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"


@functools.cache
def qwen_tokenizer():
    vocabulary, merges = oracles.qwen_vocabulary("qwen", 2000)
    tokenizer = transformers.Qwen2Tokenizer(dict(vocabulary), merges, additional_special_tokens=SPECIAL[1:])
    tokenizer.chat_template = START + "{{ '' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}"
    return tokenizer


@functools.cache
def t5_tokenizer():
    words = ["▁", *"abcdefghijklmnopqrstuvwxyz!", "▁red", "▁the", "▁a", "it"]
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((word, -5.0) for word in words)]
    return transformers.T5Tokenizer(pieces, extra_ids=0)


def lively(network):
    """Matrices that keep the size of what passes through them, so that every layer has a say."""
    for name, parameter in network.named_parameters():
        if parameter.ndim == 2:
            parameter.data = torch.randn_like(parameter) * (1 if "embed_tokens" in name else parameter.shape[1] ** -0.5)
    return perturbed(network)


def attentive(pipeline):
    """Sharpen a transformer's attention and give it more say, so that a wrong position or reference shows."""
    gains = {
        r"norm_(added_)?[qk]\.weight": 2,
        r"(to_v|add_v_proj)\.weight": 5,
        r"^(proj_out|final_layer.linear)\.weight": 3,
    }
    for name, parameter in pipeline.transformer.named_parameters():
        parameter.data *= next((gain for pattern, gain in gains.items() if re.search(pattern, name)), 1)
    if isinstance(getattr(pipeline.transformer, "txt_in", None), torch.nn.Module):  # and let the text stand out
        list(pipeline.transformer.txt_in.modules())[-1].weight.data *= 3
    return pipeline


def language_model(hybrid):
    sizes = {"vocab_size": 2016, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if not hybrid:
        return lively(transformers.Qwen3Model(transformers.Qwen3Config(**sizes, rope_parameters={"rope_theta": 1e6})))
    sizes |= {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    }
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    network = lively(transformers.Qwen3_5TextModel(transformers.Qwen3_5TextConfig(**sizes, rope_parameters=rope)))
    for name, parameter in network.named_parameters():
        parameter.data = (
            torch.randn_like(parameter) - 2 * ("A_log" in name)
            if name.endswith(("conv1d.weight", "A_log"))
            else parameter.data
        )
    return network


def t5():
    sizes = {"vocab_size": 64, "d_model": 48, "d_kv": 16, "num_heads": 4, "d_ff": 64, "num_layers": 2}
    return perturbed(transformers.T5EncoderModel(transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")))


def vae(packed, **changes):
    sizes = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1, **changes}
    if packed:
        network = diffusers.AutoencoderKLFlux2(**sizes, latent_channels=4)
        network.bn.running_mean.normal_(0, 0.3)
        network.bn.running_var.uniform_(0.5, 2)
        network.quant_conv.weight.data[:4] *= 8
    else:
        sizes |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        sizes |= {
            "scaling_factor": 0.3611,
            "shift_factor": 0.1159,
            "use_quant_conv": False,
            "use_post_quant_conv": False,
        }
        network = diffusers.AutoencoderKL(**sizes)
        network.encoder.conv_out.weight.data[:4] *= 8
    return perturbed(network)


def networks_of(pipeline):
    parts = getattr(pipeline, "components", None) or vars(pipeline)
    return [part for part in parts.values() if isinstance(part, torch.nn.Module)]


def cast_weights(pipeline, dtype):
    """As loading in that type does, which leaves tables of positions in F32."""
    for network in networks_of(pipeline):
        for tensor in network.state_dict(keep_vars=True).values():
            tensor.data = tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data


class MossPipeline(types.SimpleNamespace):
    """DiffSynth's transformer and schedule, in a loop that takes diffusers' arguments."""

    def set_progress_bar_config(self, disable):
        pass

    def save_pretrained(self, folder):
        folder = Path(folder)
        names = ["text_encoder", "tokenizer", "vae"]
        for name in names:
            getattr(self, name).save_pretrained(folder / name)
        (folder / "transformer").mkdir()
        (folder / "transformer/config.json").write_text(json.dumps({"dim": self.transformer.dim}))
        save_file(self.transformer.state_dict(), folder / "transformer/diffusion_pytorch_model.safetensors")
        (folder / "model_index.json").write_text(json.dumps({name: ["x", "y"] for name in [*names, "transformer"]}))

    def __call__(
        self,
        prompt,
        width,
        height,
        num_inference_steps,
        guidance_scale,
        generator,
        latents=None,
        first=0,
        skip=(22,),
        callback_on_step_end=None,
    ):
        template = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n"
        device, dtype = self.vae.device, self.vae.dtype
        tokens = [self.tokenizer(template.format(x), return_tensors="pt").to(device) for x in (prompt, "")]
        states = [self.text_encoder(**each)[0] for each in tokens]
        shape = (1, len(self.vae.bn.running_mean), height // 16, width // 16)
        x = torch.randn(shape, generator=generator).to(device, dtype) if latents is None else latents
        skipped = [number for number in skip if number < len(self.transformer.layers)]
        sigmas = [*oracles.moss_sigmas(num_inference_steps)[first:], 0]
        for sigma, after in zip(sigmas, sigmas[1:], strict=False):  # noqa: RUF007
            positive = self.transformer(x, 1000 * sigma, states[0])
            negative = self.transformer(x, 1000 * sigma, states[1], skip_layers=skipped)
            x = x + (after - sigma) * (negative + guidance_scale * (positive - negative))
            x = callback_on_step_end(x, after) if callback_on_step_end else x
        x = x * (self.vae.bn.running_var[:, None, None] + 1e-4).sqrt() + self.vae.bn.running_mean[:, None, None]
        decoded = self.vae.decode(torch.nn.functional.pixel_shuffle(x, 2)).sample
        return diffusers.ImagePipelineOutput(diffusers.image_processor.VaeImageProcessor().postprocess(decoded))


def build(family, guided=True, **options):
    """Position axes are in the proportions that sdrt assumes for a file without a configuration."""
    if family in qwen_miniatures.FAMILIES:
        return qwen_miniatures.build(family, lively, lambda: vae(True), **options)
    if family in other_miniatures.FAMILIES:
        return other_miniatures.build(family, sys.modules[__name__], **options)
    version = options.get("version", "Flux")
    torch.manual_seed(0)
    flow = diffusers.FlowMatchEulerDiscreteScheduler
    blocks = {
        "num_layers": 2,
        "num_single_layers": 2,
        "attention_head_dim": 32,
        "num_attention_heads": 2,
        "in_channels": 16,
    }
    if family == "flux1":
        sizes = {"joint_attention_dim": 48, "pooled_projection_dim": 32, "axes_dims_rope": (4, 14, 14)}
        blocks |= {"in_channels": 16 + 16 + 256, "out_channels": 16} if version == "FluxFill" else {}
        transformer = lively(diffusers.FluxTransformer2DModel(**blocks, **sizes, guidance_embeds=guided))
        encoders = sd_miniatures.clip(32, "quick_gelu"), sd_miniatures.tokenizer(), t5(), t5_tokenizer()
        pipeline_class = getattr(diffusers, f"{version}Pipeline")
        return pipeline_class(flow(use_dynamic_shifting=guided), vae(False), *encoders, transformer)
    text = {"text_encoder": language_model(family == "moss-image"), "tokenizer": qwen_tokenizer()}
    if family == "flux2-klein":
        sizes = {"joint_attention_dim": 192, "axes_dims_rope": (8, 8, 8, 8), "guidance_embeds": False}
        transformer = lively(diffusers.Flux2Transformer2DModel(**blocks, **sizes))
        return diffusers.Flux2KleinPipeline(flow(use_dynamic_shifting=True), vae(True), **text, transformer=transformer)
    if family == "z-image":
        sizes = {"dim": 96, "n_layers": 2, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 64, "axes_dims": [8, 12, 12]}
        transformer = lively(diffusers.ZImageTransformer2DModel(in_channels=4, **sizes))
        return diffusers.ZImagePipeline(flow(shift=3), vae(False), **text, transformer=transformer)
    transformer = lively(oracles.moss_dit()(64, 96, 2, 24, 64, latent_channels=16))
    transformer.shared_block_modulation.weight.data *= 0.5
    return MossPipeline(transformer=transformer, **text, vae=vae(True, decoder_block_out_channels=(32, 32, 32, 64)))


def seeded():
    return torch.Generator().manual_seed(SETTINGS["seed"])


@torch.no_grad()
def picture(family, pipeline, prompt=PROMPT, **options):
    usual = {**SIZE, "num_inference_steps": SETTINGS["steps"], "generator": seeded(), "guidance_scale": CFG[family]}
    usual |= {
        "flux1": {"guidance_scale": 3.5},
        "flux2-klein": {"text_encoder_out_layers": (1, 2, 3)},
        "z-image": {"guidance_scale": CFG[family] - 1},
    }.get(family, {})
    pipeline.set_progress_bar_config(disable=True)
    for group in (qwen_miniatures, other_miniatures):
        if family in group.FAMILIES:
            return group.picture(family, pipeline, prompt=prompt, **usual | options)
    return pipeline(prompt=prompt, **usual | options).images[0]
