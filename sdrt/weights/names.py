"""Renaming the tensors of original checkpoints to diffusers' names, which our networks use."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from sdrt.graph.dtypes import F32
from sdrt.graph.weight import Weight, derived_weight, rows_of

Tensors = dict[str, Weight]

_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_UNET_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_UNET_ENDS = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "middle_block.1": "mid_block.attentions.0",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_VAE_ATTENTION = {"norm": "group_norm", "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}
_OPEN_CLIP_LAYER = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn": "self_attn",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


def renamed(name: str, table: Mapping[str, str]) -> str:
    """Replace the longest dotted prefix of `name` that is in `table`."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        prefix = ".".join(parts[:length])
        if prefix in table:
            return ".".join([table[prefix], *parts[length:]])
    return name


def under(tensors: Mapping[str, Weight], *prefixes: str) -> Tensors:
    """Take the tensors below the first of `prefixes` that has any, and strip it from their names."""
    for prefix in prefixes:
        below = {name.removeprefix(prefix): weight for name, weight in tensors.items() if name.startswith(prefix)}
        if below:
            return below
    return {}


def count(names: Iterable[str], prefix: str) -> int:
    """Count the items of the list at `prefix`, such as the blocks in "double_blocks"."""
    pattern = re.compile(re.escape(prefix) + r"\.(\d+)\.")
    return len({match[1] for match in map(pattern.match, names) if match})


def with_current_attention_names(tensors: Mapping[str, Weight]) -> Tensors:
    """Rename the projections of pixel attention, which early diffusers files call query, key and so on."""
    old_name = re.compile(rf"(attentions\.\d+\.)({'|'.join(_OLD_ATTENTION)})(?=\.)")

    def new_name(match: re.Match[str]) -> str:
        return match[1] + _OLD_ATTENTION[match[2]]

    return {old_name.sub(new_name, name): weight for name, weight in tensors.items()}


def _nested(old_prefix: str, new_prefix: str, table: Mapping[str, str]) -> dict[str, str]:
    """Place the table of a block's layers at the block's old and new paths."""
    return {f"{old_prefix}.{old}": f"{new_prefix}.{new}" for old, new in table.items()}


def unet_table(levels: int, depth: int, attending_up: Collection[int]) -> dict[str, str]:
    """Map the original UNet's layers, whose blocks are numbered in one run, to ours.

    `depth` is the resnets in a down block, and `attending_up` lists the up blocks with attention.
    """
    table = dict(_UNET_ENDS)
    resnets = {"middle_block.0": "mid_block.resnets.0", "middle_block.2": "mid_block.resnets.1"}
    for level in range(levels):
        first = level * (depth + 1)

        down = f"down_blocks.{level}"
        for i in range(depth):
            resnets[f"input_blocks.{first + 1 + i}.0"] = f"{down}.resnets.{i}"
            table[f"input_blocks.{first + 1 + i}.1"] = f"{down}.attentions.{i}"
        table[f"input_blocks.{first + 1 + depth}.0.op"] = f"{down}.downsamplers.0.conv"

        up = f"up_blocks.{level}"
        for i in range(depth + 1):
            resnets[f"output_blocks.{first + i}.0"] = f"{up}.resnets.{i}"
            table[f"output_blocks.{first + i}.1"] = f"{up}.attentions.{i}"
        upsampler = 2 if level in attending_up else 1  # it follows the resnet and any attention
        table[f"output_blocks.{first + depth}.{upsampler}.conv"] = f"{up}.upsamplers.0.conv"

    for old, new in resnets.items():
        table |= _nested(old, new, _UNET_RESNET)
    return table


def unet_names(tensors: Mapping[str, Weight]) -> Tensors:
    """Give a UNet's tensors diffusers' names, if they have the original ones."""
    if "input_blocks.0.0.weight" not in tensors:
        return dict(tensors)
    downsamplers = sum(name.startswith("input_blocks.") and name.endswith(".op.weight") for name in tensors)
    levels = downsamplers + 1
    depth = count(tensors, "input_blocks") // levels - 1
    attending = [level for level in range(levels) if f"output_blocks.{level * (depth + 1)}.1.norm.weight" in tensors]
    table = unet_table(levels, depth, attending)
    return {renamed(name, table): weight for name, weight in tensors.items()}


def vae_names(tensors: Mapping[str, Weight]) -> Tensors:
    """Give a VAE's tensors diffusers' present names, from the original ones or from its early ones."""
    table = {"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"}  # FLUX.2's
    for half in ("encoder", "decoder"):
        table[f"{half}.norm_out"] = f"{half}.conv_norm_out"
        table[f"{half}.mid.block_1"] = f"{half}.mid_block.resnets.0"
        table[f"{half}.mid.block_2"] = f"{half}.mid_block.resnets.1"
        table |= _nested(f"{half}.mid.attn_1", f"{half}.mid_block.attentions.0", _VAE_ATTENTION)

    levels = count(tensors, "decoder.up")
    for level in range(levels):
        down = f"encoder.down_blocks.{level}"
        table[f"encoder.down.{level}.block"] = f"{down}.resnets"
        table[f"encoder.down.{level}.downsample"] = f"{down}.downsamplers.0"
        up = f"decoder.up_blocks.{levels - 1 - level}"  # the original numbers them from the last
        table[f"decoder.up.{level}.block"] = f"{up}.resnets"
        table[f"decoder.up.{level}.upsample"] = f"{up}.upsamplers.0"

    result = {}
    for name, weight in tensors.items():
        new_name = renamed(name, table).replace("nin_shortcut", "conv_shortcut")
        result[new_name] = weight
    return with_current_attention_names(result)


def clip_names(tensors: Mapping[str, Weight]) -> Tensors:
    """Give CLIP's tensors our names, from OpenCLIP's or transformers', with or without `text_model.`."""
    table = {
        "token_embedding": "embeddings.token_embedding",
        "positional_embedding": "embeddings.position_embedding.weight",
        "ln_final": "final_layer_norm",
    }
    for i in range(count(tensors, "transformer.resblocks")):
        table |= _nested(f"transformer.resblocks.{i}", f"encoder.layers.{i}", _OPEN_CLIP_LAYER)

    result: Tensors = {}
    for old_name, weight in tensors.items():
        name = renamed(old_name.removeprefix("text_model."), table)
        if fused := re.fullmatch(r"(.*\.)in_proj[._](weight|bias)", name):
            prefix, attribute = fused.groups()
            third = len(weight) // 3
            for i, projection in enumerate(("q_proj", "k_proj", "v_proj")):
                result[f"{prefix}{projection}.{attribute}"] = rows_of(weight, i * third, (i + 1) * third)
        elif name == "text_projection":  # OpenCLIP multiplies by it from the other side
            result["text_projection.weight"] = _transposed(weight)
        else:
            result[name] = weight
    return result


def changed(weight: Weight, change: Callable[[Any], Any]) -> Weight:
    """Make a weight of the same shape by a function of this one's values, in F32."""
    return derived_weight(weight, weight.shape, F32, lambda: change(weight.numpy().astype(np.float32)))


def _transposed(weight: Weight) -> Weight:
    dtype = F32 if weight.dtype.quantised else weight.dtype
    return derived_weight(weight, weight.shape[::-1], dtype, lambda: weight.numpy().T)
