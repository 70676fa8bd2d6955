"""Sorting a file's tensors into parts, and sizing the parts that several families have."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sdrt.text.clip_tokenizer import END, standard_vocabulary
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.names import Tensors, count, under

DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
VAE_PREFIXES = ("first_stage_model.", "vae.")
HEAD_SIZE = 64  # of CLIP and of UNets; no tensor shows it
CLIP_EXTRAS = r".*position_ids|logit_scale|vis(ion_model|ual\w*)\..*"
VAE_EXTRAS = r"(loss|model_ema)\..*|bn\.num_batches_tracked"

# What shapes cannot tell, and so a part given apart takes from the one that it replaces.
_UNSEEN = {"scaling_factor", "shift_factor", "norm_num_groups", "num_attention_heads", "hidden_act"}


def sorted_parts(
    checkpoint: Checkpoint, denoiser: str, prefixes: Mapping[str, Sequence[str]], flags: Mapping[str, str]
) -> dict[str, Part]:
    """The checkpoint's own parts, or those of a single file, and in their place those that were given apart."""
    parts = dict(checkpoint.parts)
    if (whole := parts.get("unet")) and not whole.config:
        del parts["unet"]
        found = {name: tensors for name, each in prefixes.items() if (tensors := under(whole.tensors, *each))}
        taken = {id(weight) for tensors in found.values() for weight in tensors.values()}
        rest = {name: weight for name, weight in whole.tensors.items() if id(weight) not in taken}
        found["other" if denoiser in found else denoiser] = rest
        parts = {name: Part({}, tensors) for name, tensors in found.items()} | parts
    for name, flag in flags.items():
        if given := checkpoint.replacements.get(flag):
            kept = {key: x for key, x in parts.get(name, Part()).config.items() if key in _UNSEEN}
            parts[name] = Part(given.config or kept, under(given.tensors, *prefixes.get(name, ()), ""), given.metadata)
    return parts


def with_scheduler_keys(checkpoint: Checkpoint, keys: Mapping[str, Any]) -> Checkpoint:
    """Facts about the whole model go in the scheduler's part: converting keeps it, and no flag replaces it."""
    scheduler = checkpoint.parts.get("scheduler", Part())
    return replace(checkpoint, parts={**checkpoint.parts, "scheduler": Part({**scheduler.config, **keys})})


def completed(
    part: Part | None, rename: Callable[[Tensors], Tensors], infer: Callable[[Tensors], dict[str, Any]]
) -> Part:
    """In our names, and with a configuration."""
    config, tensors = (part.config, rename(part.tensors)) if part else ({}, {})
    return Part(config if config.keys() - _UNSEEN else infer(tensors) | config, tensors)


def widths(tensors: Tensors, stages: str) -> list[int]:
    return [len(tensors[f"{stages}.{i}.resnets.0.conv1.weight"]) for i in range(count(tensors, stages))]


def vae_config(tensors: Tensors) -> dict[str, Any]:
    if "decoder.conv_in.weight" not in tensors:
        return {}
    decoder = widths(tensors, "decoder.up_blocks")[::-1]
    config = {
        "block_out_channels": widths(tensors, "encoder.down_blocks") or decoder,
        "layers_per_block": count(tensors, "decoder.up_blocks.0.resnets") - 1,
        "latent_channels": tensors["decoder.conv_in.weight"].shape[1],
    }
    config |= {"decoder_block_out_channels": decoder} if decoder != config["block_out_channels"] else {}
    return config | ({"batch_norm_eps": 1e-4} if "bn.running_mean" in tensors else {})


def clip_config(tensors: Tensors, gelu: bool = False) -> dict[str, Any]:
    if "embeddings.token_embedding.weight" not in tensors:
        return {}
    rows, width = tensors["embeddings.token_embedding.weight"].shape
    return {
        "vocab_size": rows,
        "max_position_embeddings": len(tensors["embeddings.position_embedding.weight"]),
        "hidden_size": width,
        "intermediate_size": len(tensors["encoder.layers.0.mlp.fc1.weight"]),
        "num_hidden_layers": count(tensors, "encoder.layers"),
        "num_attention_heads": max(width // HEAD_SIZE, 1),
        "hidden_act": "gelu" if gelu else "quick_gelu",
        "projection_dim": len(tensors.get("text_projection.weight", range(width))),
    }


def clip_tokenizer(own: Part | None, given: Part | None, pad: str = END) -> Part:
    vocabulary = own.config if own and own.config else standard_vocabulary()
    return Part((given.config if given else vocabulary) | {"pad_token": vocabulary.get("pad_token", pad)})


def ignoring(**patterns: str) -> re.Pattern[str]:
    """For `Family.ignored`, from a pattern for each part."""
    return re.compile("|".join(rf"{part}\.({pattern})" for part, pattern in patterns.items()))
