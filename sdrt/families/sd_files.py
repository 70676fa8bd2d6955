"""Stable Diffusion checkpoints, however they are stored, as the parts and configurations of a diffusers folder."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.text.clip_tokenizer import END, standard_vocabulary
from sdrt.weights import names
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.names import Tensors, count, under

_PREFIXES = {
    "unet": ("model.diffusion_model.", "diffusion_model.", "unet."),
    "vae": ("first_stage_model.", "vae."),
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
# Tensors that real files have and sampling does not need. `other` is whatever belongs to no part.
IGNORED = re.compile(
    r"other\.(model_ema\..*|v_pred|ztsnr|logvar|betas|\w*alphas_cumprod\w*|posterior_\w+)"
    r"|vae\.(loss|model_ema)\..*"
    r"|text_encoder(_2)?\.(.*position_ids|logit_scale|vis(ion_model|ual\w*)\..*)"
    r"|text_encoder\.(text_projection|final_layer_norm)\..*"  # the norm only in SDXL
)
_TO_K = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"
_V_TELLTALE = "up_blocks.3.attentions.2.transformer_blocks.0.norm1.bias"
_HEAD_SIZE = 64  # no tensor shows it; only SD 1's UNet differs, with eight heads throughout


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
    whole = checkpoint.parts["unet"]
    parts = {**(_separated(whole) if not whole.config else {"unet": whole}), **_without(checkpoint.parts, "unet")}
    for name, flag in flags.items():
        if given := checkpoint.replacements.get(flag):
            kept = {key: x for key, x in parts.get(name, Part()).config.items() if key in _UNSEEN}
            parts[name] = Part(given.config or kept, under(given.tensors, *_PREFIXES.get(name, ()), ""))

    def complete(name: str, rename: Callable[[Tensors], Tensors], infer: Callable[[Tensors], dict[str, Any]]) -> None:
        part = parts.get(name, Part())
        tensors = rename(part.tensors)
        parts[name] = Part(part.config if part.config.keys() - _UNSEEN else infer(tensors) | part.config, tensors)

    complete("vae", names.vae_names, lambda tensors: _vae_config(tensors, variant))
    for suffix in ["", "_2"][: 1 + (variant == "sdxl")]:
        open_clip, name = bool(suffix) or variant == "sd2", f"text_encoder{suffix}"
        with_last = "ln_final.weight" in parts.get(name, Part()).tensors
        complete(name, names.clip_names, lambda tensors, gelu=open_clip: _clip_config(tensors, gelu))  # type: ignore[misc]
        parts[name] = _pruned(parts[name], variant, with_last)
        vocabulary = parts.get(f"tokenizer{suffix}", Part()).config or standard_vocabulary()
        given = checkpoint.replacements.get("tokenizer")
        pad = {"pad_token": vocabulary.get("pad_token", "!" if open_clip else END)}
        parts[f"tokenizer{suffix}"] = Part((given.config if given else vocabulary) | pad)
    pooled = parts.get("text_encoder_2", Part()).config.get("projection_dim", 1280)
    complete("unet", _unet_tensors, lambda tensors: _unet_config(tensors, variant, pooled))
    if "scheduler" not in parts:
        parts["scheduler"] = Part(_scheduler_config(parts, variant))
    if parts["scheduler"].config.get("prediction_type") == "v_prediction" and variant == "sd2" and not whole.config:
        parts["unet"].config["sample_size"] = 96
    return replace(checkpoint, parts=parts, replacements={})


# What shapes cannot tell, and so a part given apart takes from the one that it replaces.
_UNSEEN = {"scaling_factor", "norm_num_groups", "num_attention_heads", "hidden_act"}


def _without(parts: Mapping[str, Part], name: str) -> dict[str, Part]:
    return {key: part for key, part in parts.items() if key != name}


def _unet_tensors(tensors: Mapping[str, Weight]) -> Tensors:
    return names.unet_names(under(tensors, *_PREFIXES["unet"], ""))


def _separated(whole: Part) -> dict[str, Part]:
    parts = {name: Part({}, under(whole.tensors, *prefixes)) for name, prefixes in _PREFIXES.items()}
    taken = {id(weight) for part in parts.values() for weight in part.tensors.values()}
    rest = Part({}, {name: weight for name, weight in whole.tensors.items() if id(weight) not in taken})
    return {name: part for name, part in parts.items() if part.tensors} | {
        "other" if parts["unet"].tensors else "unet": rest
    }


def _widths(tensors: Tensors, stages: str) -> list[int]:
    return [len(tensors[f"{stages}.{i}.resnets.0.conv1.weight"]) for i in range(count(tensors, stages))]


def _unet_config(tensors: Tensors, variant: str, pooled: int) -> dict[str, Any]:
    widths, context = _widths(tensors, "down_blocks"), tensors[_TO_K].shape[1]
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
        "attention_head_dim": [8 if variant == "sd1" else max(width // _HEAD_SIZE, 1) for width in widths],
        "transformer_layers_per_block": [count(tensors, f"{x}.attentions.0.transformer_blocks") or 1 for x in stages],
        "use_linear_projection": variant != "sd1",
    }
    if "time_embedding.cond_proj.weight" in tensors:
        config["time_cond_proj_dim"] = tensors["time_embedding.cond_proj.weight"].shape[1]
    if variant == "sdxl":
        added = tensors["add_embedding.linear_1.weight"].shape[1]
        config["addition_embed_type"], config["projection_class_embeddings_input_dim"] = "text_time", added
        config["addition_time_embed_dim"] = (added - pooled) // 6
    return config


def _vae_config(tensors: Tensors, variant: str) -> dict[str, Any]:
    config: dict[str, Any] = {"scaling_factor": 0.13025 if variant == "sdxl" else 0.18215}
    if "decoder.conv_in.weight" in tensors:
        config["block_out_channels"] = _widths(tensors, "decoder.up_blocks")[::-1]
        config["layers_per_block"] = count(tensors, "decoder.up_blocks.0.resnets") - 1
        config["latent_channels"] = tensors["decoder.conv_in.weight"].shape[1]
    return config


def _clip_config(tensors: Tensors, gelu: bool) -> dict[str, Any]:
    if "embeddings.token_embedding.weight" not in tensors:
        return {}
    rows, width = tensors["embeddings.token_embedding.weight"].shape
    return {
        "vocab_size": rows,
        "max_position_embeddings": len(tensors["embeddings.position_embedding.weight"]),
        "hidden_size": width,
        "intermediate_size": len(tensors["encoder.layers.0.mlp.fc1.weight"]),
        "num_hidden_layers": count(tensors, "encoder.layers"),
        "num_attention_heads": max(width // _HEAD_SIZE, 1),
        "hidden_act": "gelu" if gelu else "quick_gelu",
        "projection_dim": len(tensors.get("text_projection.weight", range(width))),
    }


def _pruned(part: Part, variant: str, with_last: bool) -> Part:
    """SD 2 never runs its encoder's last layer, and diffusers leaves it out. So do some SDXL files, of CLIP-L's 12."""
    layers, width = part.config.get("num_hidden_layers", 0), part.config.get("hidden_size")
    if variant == "sd2" and (with_last or layers == 24):
        tensors = {name: x for name, x in part.tensors.items() if not name.startswith(f"encoder.layers.{layers - 1}.")}
        return Part(part.config | {"num_hidden_layers": layers - 1, "pruned_layers": 1}, tensors)
    if variant == "sd2" or (variant, width, layers) == ("sdxl", 768, 11):
        return Part(part.config | {"pruned_layers": 1}, part.tensors)
    return part


def _scheduler_config(parts: Mapping[str, Part], variant: str) -> dict[str, Any]:
    markers, unet = parts.get("other", Part()).tensors, parts["unet"]
    if any(name.startswith("edm_") for name in markers):
        raise ModelError("it uses EDM noise levels, as Playground 2.5 and CosXL do, which sdrt does not run")
    # SD 2's files do not say what they predict. This bias is much more spread out in those that predict v.
    telltale = unet.tensors.get(_V_TELLTALE) if variant == "sd2" and unet.config["in_channels"] == 4 else None
    predicts_v = "v_pred" in markers or (telltale is not None and np.std(telltale.numpy().astype(float)) > 0.09)
    return {
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "set_alpha_to_one": False,
        "prediction_type": "v_prediction" if predicts_v else "epsilon",
        "rescale_betas_zero_snr": "ztsnr" in markers,
    }
