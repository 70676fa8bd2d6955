"""Sorting a file's tensors into parts, and sizing the parts that several families have."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sdrt.text.clip_tokenizer import END, standard_vocabulary
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.names import Tensors, clip_names, count, under, vae_names

DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
VAE_PREFIXES = ("first_stage_model.", "vae.")
HEAD_SIZE = 64  # of CLIP and of UNets; no tensor shows it
CLIP_EXTRAS = r".*position_ids|logit_scale|vis(ion_model|ual\w*)\..*"
VAE_EXTRAS = r"(loss|model_ema)\..*|bn\.num_batches_tracked"

# What shapes cannot tell, and so a part given apart takes from the one that it replaces.
_LATENT_SCALE = {"scaling_factor", "shift_factor", "latents_mean", "latents_std"}
_UNSEEN = {
    *_LATENT_SCALE,
    *("norm_num_groups", "batch_norm_eps", "act_fn"),
    *("num_attention_heads", "hidden_act", "layer_norm_eps"),
    *("relative_attention_max_distance", "layer_norm_epsilon", "feed_forward_proj", "dense_act_fn"),
    *("rope_theta", "rope_parameters", "rope_scaling", "partial_rotary_factor", "rms_norm_eps", "use_sliding_window"),
    *("rotated_share", "eps"),  # our own names for two of those
}


def sorted_parts(
    checkpoint: Checkpoint, denoiser: str, prefixes: Mapping[str, Sequence[str]], flags: Mapping[str, str]
) -> dict[str, Part]:
    """The checkpoint's own parts, or those of a single file, and in their place those that were given apart."""
    parts = dict(checkpoint.parts)
    if (whole := parts.get("unet")) and not whole.config:
        del parts["unet"]
        found = {name: tensors for name, each in prefixes.items() if (tensors := _part_under(whole.tensors, each))}
        taken = {id(weight) for tensors in found.values() for weight in tensors.values()}
        rest = {name: weight for name, weight in whole.tensors.items() if id(weight) not in taken}
        found["other" if denoiser in found else denoiser] = rest
        parts = {name: Part({}, tensors) for name, tensors in found.items()} | parts
    for name, flag in flags.items():
        if given := checkpoint.replacements.get(flag):
            tensors = _part_under(given.tensors, prefixes.get(name, ())) or given.tensors
            parts[name] = replacing(parts.get(name, Part()), replace(given, tensors=tensors))
    return parts


def _part_under(tensors: Tensors, prefixes: Sequence[str]) -> Tensors:
    """The tensors below the first prefix that has a whole part, and not just what a merge left behind."""
    candidates = [under(tensors, prefix) for prefix in prefixes]
    most = max(map(len, candidates), default=0)
    return next((found for found in candidates if 2 * len(found) > most), {})


def replacing(own: Part, given: Part) -> Part:
    """A part given apart, with the facts that it does not state taken from the model's own."""
    inherited = _LATENT_SCALE if given.config else _UNSEEN
    kept = {key: value for key, value in own.config.get("text_config", own.config).items() if key in inherited}
    return replace(given, config=kept | given.config)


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


def clip_part(part: Part | None, gelu: bool = False) -> Part:
    """A CLIP text encoder in our names, with only the layers that its configuration counts."""
    if part and "text_config" in part.config:  # the whole of CLIP, with its vision tower
        projection = {key: part.config[key] for key in ("projection_dim",) if key in part.config}
        part = replace(part, config=part.config["text_config"] | projection)
    clip = completed(part, clip_names, lambda tensors: clip_config(tensors, gelu))
    layers = count(clip.tensors, "encoder.layers")
    spare = tuple(f"encoder.layers.{i}." for i in range(max(clip.config.get("num_hidden_layers", layers), 0), layers))
    return replace(clip, tensors={name: x for name, x in clip.tensors.items() if not name.startswith(spare)})


def vae_part(part: Part | None, latent_scale: Mapping[str, float]) -> Part:
    """A VAE in our names. `latent_scale` is the family's, for a configuration that has none."""
    vae = completed(part, vae_names, vae_config)
    usual = {**latent_scale, **({"batch_norm_eps": 1e-4} if "bn.running_mean" in vae.tensors else {})}
    return replace(vae, config=usual | vae.config)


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
    return config | ({"decoder_block_out_channels": decoder} if decoder != config["block_out_channels"] else {})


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
