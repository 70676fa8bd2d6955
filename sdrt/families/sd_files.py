"""Stable Diffusion checkpoints, however they are stored, as the parts and configurations of a diffusers folder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sdrt.errors import ModelError
from sdrt.families import parts
from sdrt.families.sd_schedulers import scheduler_config, yaml_parameters
from sdrt.graph.weight import Weight
from sdrt.text.clip_tokenizer import END
from sdrt.weights import names
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.names import Tensors, count, under

_PREFIXES = {
    "unet": (*parts.DENOISER_PREFIXES, "unet."),
    "vae": parts.VAE_PREFIXES,
    "text_encoder": (
        *("cond_stage_model.transformer.", "cond_stage_model.model."),
        *("conditioner.embedders.0.transformer.", "conditioner.embedders.0.model."),
        *("text_encoders.clip_l.transformer.", "te.text_model.", "te.0."),
    ),
    "text_encoder_2": (
        *("conditioner.embedders.1.model.", "cond_stage_model.1.transformer.", "cond_stage_model.1.model."),
        *("text_encoders.clip_g.transformer.", "te.1."),
    ),
}
# Merged SDXL files may have what is left of an SD 1 encoder too, so there the conditioner's comes first.
_SDXL_PREFIXES = _PREFIXES | {"text_encoder": ("conditioner.embedders.0.transformer.", *_PREFIXES["text_encoder"])}
_TRAINING_STATE = r"v_pred|ztsnr|logvar|betas|\w*alphas_cumprod\w*|posterior_\w+"
# Tensors that real files have and sampling does not need. `other` is whatever belongs to no part.
IGNORED = parts.ignoring(
    other=_TRAINING_STATE,
    unet=_TRAINING_STATE,
    vae=parts.VAE_EXTRAS,
    text_encoder=rf"{parts.CLIP_EXTRAS}|text_projection\..*|final_layer_norm\.(weight|bias)",  # the norm only in SDXL
    text_encoder_2=parts.CLIP_EXTRAS,
)
_TO_K = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"


def variant_of(checkpoint: Checkpoint) -> str | None:
    """sd1, sd2 or sdxl; None for anything else."""
    unet = checkpoint.parts.get("unet", Part())
    tensors = _unet_tensors(unet.tensors)
    if _TO_K not in tensors:
        return None
    if "add_embedding.linear_1.weight" in tensors:
        return "sdxl"
    linear = unet.config.get("use_linear_projection", tensors["mid_block.attentions.0.proj_in.weight"].ndim == 2)
    return {768: "sd1", 1024: "sd2"}.get(tensors[_TO_K].shape[1], "sd2" if linear else "sd1")


def as_parts(checkpoint: Checkpoint, variant: str, flags: Mapping[str, str]) -> Checkpoint:
    found = parts.sorted_parts(checkpoint, "unet", _SDXL_PREFIXES if variant == "sdxl" else _PREFIXES, flags)
    scale = yaml_parameters(checkpoint).get("scale_factor", 0.13025 if variant == "sdxl" else 0.18215)
    found["vae"] = parts.vae_part(found.get("vae"), {"scaling_factor": scale})
    for suffix in ["", "_2"][: 1 + (variant == "sdxl")]:
        open_clip, name, tokenizer = bool(suffix) or variant == "sd2", f"text_encoder{suffix}", f"tokenizer{suffix}"
        clip = parts.clip_part(found.get(name), gelu=open_clip)
        found[name] = _pruned(clip, variant, with_last="ln_final.weight" in found.get(name, Part()).tensors)
        given = checkpoint.replacements.get("tokenizer")
        found[tokenizer] = parts.clip_tokenizer(found.get(tokenizer), given, "!" if open_clip else END)
    pooled = found.get("text_encoder_2", Part()).config.get("projection_dim", 1280)
    found["unet"] = parts.completed(found["unet"], _unet_tensors, lambda x: _unet_config(x, variant, pooled))
    if "scheduler" not in found:
        markers = {*found.get("other", Part()).tensors, *found["unet"].tensors}  # a bare UNet has them among its own
        found["scheduler"] = Part(scheduler_config(checkpoint, found["unet"], markers, variant))
    if variant != "sdxl":  # diffusers' pipelines for these overrule what early exports got wrong
        found["scheduler"] = Part(found["scheduler"].config | {"steps_offset": 1, "clip_sample": False})
    predicts_v = found["scheduler"].config.get("prediction_type") == "v_prediction"
    if predicts_v and variant == "sd2" and not checkpoint.parts["unet"].config:
        found["unet"].config["sample_size"] = 96
    return replace(checkpoint, parts=found, replacements={})


def _unet_tensors(tensors: Mapping[str, Weight]) -> Tensors:
    return names.unet_names(under(tensors, *_PREFIXES["unet"], ""))


def _unet_config(tensors: Tensors, variant: str, pooled: int) -> dict[str, Any]:
    widths, context = parts.widths(tensors, "down_blocks"), tensors[_TO_K].shape[1]
    if variant == "sdxl" and (widths[0], context) == (384, 1280):
        raise ModelError("it is the SDXL refiner, which sdrt does not run. Use the base model.")

    def kinds(way: str) -> list[str]:
        attends = (count(tensors, f"{way}_blocks.{i}.attentions") > 0 for i in range(len(widths)))
        return ["CrossAttn" * flag + f"{way.title()}Block2D" for flag in attends]

    stages = [*(f"down_blocks.{i}" for i in range(len(widths) - 1)), "mid_block"]
    config = {
        "_class_name": "UNet2DConditionModel",
        "sample_size": 128 if variant == "sdxl" else 64,
        "in_channels": tensors["conv_in.weight"].shape[1],
        "out_channels": len(tensors["conv_out.weight"]),
        "block_out_channels": widths,
        "down_block_types": kinds("down"),
        "up_block_types": kinds("up"),
        "layers_per_block": count(tensors, "down_blocks.0.resnets"),
        "cross_attention_dim": context,
        "attention_head_dim": [8 if variant == "sd1" else max(width // parts.HEAD_SIZE, 1) for width in widths],
        "transformer_layers_per_block": [count(tensors, f"{x}.attentions.0.transformer_blocks") or 1 for x in stages],
        "use_linear_projection": variant != "sd1",
    }
    if "time_embedding.cond_proj.weight" in tensors:
        config["time_cond_proj_dim"] = tensors["time_embedding.cond_proj.weight"].shape[1]
    if variant == "sdxl":
        added = tensors["add_embedding.linear_1.weight"].shape[1]
        config["addition_embed_type"], config["projection_class_embeddings_input_dim"] = "text_time", added
        config["addition_time_embed_dim"] = max(added - pooled, 0) // 6  # a mismatch is reported later
    return config


def _pruned(part: Part, variant: str, with_last: bool) -> Part:
    """SD 2 never runs its encoder's last layer, and diffusers leaves it out. So do some SDXL files, of CLIP-L's 12."""
    layers, width = part.config.get("num_hidden_layers", 0), part.config.get("hidden_size")
    if variant == "sd2" and (with_last or layers == 24):
        tensors = {name: x for name, x in part.tensors.items() if not name.startswith(f"encoder.layers.{layers - 1}.")}
        return Part(part.config | {"num_hidden_layers": layers - 1, "pruned_layers": 1}, tensors)
    if variant == "sd2" or (variant, width, layers) == ("sdxl", 768, 11):
        return Part(part.config | {"pruned_layers": 1}, part.tensors)
    return part
