"""Translating the names that checkpoints give their tensors into those of diffusers, which our networks use."""

import re
from collections.abc import Collection, Iterable, Mapping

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
    """`name` with its longest dotted prefix that is in `table` replaced."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        if (prefix := ".".join(parts[:length])) in table:
            return ".".join([table[prefix], *parts[length:]])
    return name


def under(tensors: Mapping[str, Weight], *prefixes: str) -> Tensors:
    """The tensors below the first of `prefixes` that has any, without it."""
    for prefix in prefixes:
        if found := {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}:
            return found
    return {}


def count(names: Iterable[str], prefix: str) -> int:
    """How many items the list at `prefix` has."""
    pattern = re.compile(re.escape(prefix) + r"\.(\d+)\.")
    return len({found[1] for name in names if (found := pattern.match(name))})


def with_current_attention_names(tensors: Mapping[str, Weight]) -> Tensors:
    """Early diffusers files name the projections of a pixel attention differently."""
    old = re.compile(rf"(attentions\.\d+\.)({'|'.join(_OLD_ATTENTION)})(?=\.)")
    return {old.sub(lambda found: found[1] + _OLD_ATTENTION[found[2]], name): x for name, x in tensors.items()}


def unet_table(levels: int, depth: int, attending_up: Collection[int]) -> dict[str, str]:
    """From the original names, which number blocks in one run, to ours. `attending_up` holds indices of up blocks."""
    table = dict(_UNET_ENDS)
    resnets = {"middle_block.0": "mid_block.resnets.0", "middle_block.2": "mid_block.resnets.1"}
    for stage in range(levels):
        first, down, up = stage * (depth + 1), f"down_blocks.{stage}", f"up_blocks.{stage}"
        for i in range(depth):
            resnets[f"input_blocks.{first + 1 + i}.0"] = f"{down}.resnets.{i}"
            table[f"input_blocks.{first + 1 + i}.1"] = f"{down}.attentions.{i}"
        table[f"input_blocks.{first + 1 + depth}.0.op"] = f"{down}.downsamplers.0.conv"
        for i in range(depth + 1):
            resnets[f"output_blocks.{first + i}.0"] = f"{up}.resnets.{i}"
            table[f"output_blocks.{first + i}.1"] = f"{up}.attentions.{i}"
        table[f"output_blocks.{first + depth}.{1 + (stage in attending_up)}.conv"] = f"{up}.upsamplers.0.conv"
    return table | {f"{old}.{a}": f"{new}.{b}" for old, new in resnets.items() for a, b in _UNET_RESNET.items()}


def unet_names(tensors: Mapping[str, Weight]) -> Tensors:
    if "input_blocks.0.0.weight" not in tensors:
        return dict(tensors)
    levels = 1 + sum(name.startswith("input_blocks.") and name.endswith(".op.weight") for name in tensors)
    depth = count(tensors, "input_blocks") // levels - 1
    attending = [stage for stage in range(levels) if f"output_blocks.{stage * (depth + 1)}.1.norm.weight" in tensors]
    table = unet_table(levels, depth, attending)
    return {renamed(name, table): weight for name, weight in tensors.items()}


def vae_names(tensors: Mapping[str, Weight]) -> Tensors:
    table = {"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"}  # FLUX.2's
    levels = count(tensors, "decoder.up")
    for coder, way in (("encoder", "down"), ("decoder", "up")):
        table[f"{coder}.norm_out"] = f"{coder}.conv_norm_out"
        table |= {f"{coder}.mid.block_{i + 1}": f"{coder}.mid_block.resnets.{i}" for i in range(2)}
        table |= {f"{coder}.mid.attn_1.{a}": f"{coder}.mid_block.attentions.0.{b}" for a, b in _VAE_ATTENTION.items()}
        for level in range(levels):  # the original decoder numbers its stages from the last
            old, new = (
                f"{coder}.{way}.{level}",
                f"{coder}.{way}_blocks.{level if way == 'down' else levels - 1 - level}",
            )
            table |= {f"{old}.block": f"{new}.resnets", f"{old}.{way}sample": f"{new}.{way}samplers.0"}
    named = {renamed(name, table).replace("nin_shortcut", "conv_shortcut"): weight for name, weight in tensors.items()}
    return with_current_attention_names(named)


def clip_names(tensors: Mapping[str, Weight]) -> Tensors:
    """Takes OpenCLIP's names and transformers', with or without `text_model.`."""
    table = {
        "token_embedding": "embeddings.token_embedding",
        "positional_embedding": "embeddings.position_embedding.weight",
        "ln_final": "final_layer_norm",
    }
    for i in range(count(tensors, "transformer.resblocks")):
        table |= {f"transformer.resblocks.{i}.{a}": f"encoder.layers.{i}.{b}" for a, b in _OPEN_CLIP_LAYER.items()}
    result: Tensors = {}
    for old, weight in tensors.items():
        name = renamed(old.removeprefix("text_model."), table)
        if fused := re.fullmatch(r"(.*\.)in_proj[._](weight|bias)", name):
            third = len(weight) // 3
            result |= {
                f"{fused[1]}{x}_proj.{fused[2]}": rows_of(weight, i * third, (i + 1) * third)
                for i, x in enumerate("qkv")
            }
        elif name == "text_projection":  # OpenCLIP multiplies by it from the other side
            result["text_projection.weight"] = _transposed(weight)
        else:
            result[name] = weight
    return result


def _transposed(weight: Weight) -> Weight:
    dtype = F32 if weight.dtype.quantised else weight.dtype
    return derived_weight(weight, weight.shape[::-1], dtype, lambda: weight.numpy().T)
