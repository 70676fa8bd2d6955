"""The layouts of FLUX.1 and FLUX.2, original and diffusers', and their sizes."""

from collections.abc import Mapping
from typing import Any

from sdrt.nets.flux import FluxConfig
from sdrt.weights import known_keys
from sdrt.weights.known_keys import fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.vetting import Keys

_QKV = "attn.q attn.k attn.v"
_NORMS = {"norm.query_norm": "attn.q_norm", "norm.key_norm": "attn.k_norm"}
DIFFUSERS_IMAGE_ATTENTION = {
    "attn.to_q": "attn.q",
    "attn.to_k": "attn.k",
    "attn.to_v": "attn.v",
    "attn.norm_q": "attn.q_norm",
    "attn.norm_k": "attn.k_norm",
}
DIFFUSERS_TEXT_ATTENTION = {
    "attn.add_q_proj": "attn.q",
    "attn.add_k_proj": "attn.k",
    "attn.add_v_proj": "attn.v",
    "attn.norm_added_q": "attn.q_norm",
    "attn.norm_added_k": "attn.k_norm",
}
_EMBEDDERS = {"time_in": "timestep_embedder", "guidance_in": "guidance_embedder", "vector_in": "text_embedder"}


def keys(further: str = "") -> Keys:
    """Say what a configuration may have, with some `further` keys that are obeyed."""
    return Keys(
        obeyed=f"{fields_of(FluxConfig)} in_channels out_channels num_attention_heads joint_attention_dim "
        f"pooled_projection_dim timestep_guidance_channels mlp_ratio {further}",
        only={"patch_size": (1,), "eps": (1e-6,)},
        counted={
            "num_layers": "double_layers",
            "num_single_layers": "single_layers",
            "attention_head_dim": "head_size",
            "guidance_embeds": "guided",
        },
        library=known_keys.DIFFUSERS,
    )


def layouts(version: int, *further: Mapping[str, str]) -> Layouts:
    """Map the layers of both kinds of checkpoint to ours."""
    mlp_in = "mlp.up" if version == 1 else "mlp.gate mlp.up"
    embedders = "time_text_embed" if version == 1 else "time_guidance_embed"
    return Layouts(_original_layers(mlp_in), _diffusers_layers(mlp_in, embedders), *further)


def _original_layers(mlp_in: str) -> dict[str, str]:
    table = {
        "final_layer.linear": "img_out",
        "final_layer.adaLN_modulation.1": "final_shift final_scale",
        "single_stream_modulation.lin": "shared_mod.single",
    }
    for name in _EMBEDDERS:
        table |= within(f"{name}.", f"{name}.", {"in_layer": "linear_1", "out_layer": "linear_2"})

    double = {"mod.lin": "mod", "attn.qkv": _QKV, "attn.proj": "attn.out", "mlp.0": mlp_in, "mlp.2": "mlp.down"}
    double |= within("attn.", "", _NORMS)
    for stream in ("img", "txt"):
        table[f"double_stream_modulation_{stream}.lin"] = f"shared_mod.{stream}"
        table |= within(f"double_blocks.#.{stream}_", f"double_blocks.#.{stream}.", double)

    single = {"modulation.lin": "mod", "linear1": f"{_QKV} {mlp_in}", "linear2": "out", **_NORMS}
    return table | within("single_blocks.#.", "single_blocks.#.", single)


def diffusers_ends(embedders: str) -> dict[str, str]:
    """Map diffusers' layers before and after the blocks. `embedders` is the path of the time's and the vectors'."""
    table = {"context_embedder": "txt_in", "proj_out": "img_out", "norm_out.linear": "final_scale final_shift"}
    for ours, theirs in _EMBEDDERS.items():
        table |= within(f"{embedders}.{theirs}.", f"{ours}.", {"linear_1": "linear_1", "linear_2": "linear_2"})
    return table


def diffusers_double_blocks(ours: str, mlp_in: str) -> dict[str, str]:
    """Map diffusers' blocks with two streams to those in our list of this name."""
    mlp = {"net.0.proj": mlp_in, "linear_in": mlp_in, "net.2": "mlp.down", "linear_out": "mlp.down"}
    image = {"norm1.linear": "mod", "attn.to_out.0": "attn.out", **DIFFUSERS_IMAGE_ATTENTION}
    text = {"norm1_context.linear": "mod", "attn.to_add_out": "attn.out", **DIFFUSERS_TEXT_ATTENTION}
    table = within("transformer_blocks.#.", f"{ours}.#.img.", image | within("ff.", "", mlp))
    return table | within("transformer_blocks.#.", f"{ours}.#.txt.", text | within("ff_context.", "", mlp))


def _diffusers_layers(mlp_in: str, embedders: str) -> dict[str, str]:
    table = {
        "x_embedder": "img_in",
        "single_stream_modulation.linear": "shared_mod.single",
        "double_stream_modulation_img.linear": "shared_mod.img",
        "double_stream_modulation_txt.linear": "shared_mod.txt",
        **diffusers_ends(embedders),
        **diffusers_double_blocks("double_blocks", mlp_in),
    }
    single = {
        "norm.linear": "mod",
        "proj_mlp": "mlp.up",
        "proj_out": "out",
        "attn.to_out": "out",
        "attn.to_out.0": "out",  # as LoRAs are read
        "attn.to_qkv_mlp_proj": f"{_QKV} {mlp_in}",
        **DIFFUSERS_IMAGE_ATTENTION,
    }
    return table | within("single_transformer_blocks.#.", "single_blocks.#.", single)


def block_sizes(tensors: Tensors) -> dict[str, Any]:
    """Infer the sizes of the blocks and of the layers at their ends, from tensors in our names."""
    width, text_width = tensors["txt_in.weight"].shape
    head_size = len(tensors["double_blocks.0.img.attn.q_norm.weight"])
    return {
        "width": width,
        "text_width": text_width,
        "inner": len(tensors["double_blocks.0.img.mlp.up.weight"]),
        "head_size": head_size,
        "double_layers": count(tensors, "double_blocks"),
        "single_layers": count(tensors, "single_blocks"),
        "channels": len(tensors["img_out.weight"]),
        "axes_dims_rope": [head_size * share // 16 for share in (2, 7, 7)],  # FLUX.1's
    }


def sizes(tensors: Tensors) -> dict[str, Any]:
    """Infer what both versions' configurations have."""
    frequencies = tensors["time_in.linear_1.weight"].shape[1]
    return block_sizes(tensors) | {"frequencies": frequencies, "guided": "guidance_in.linear_1.weight" in tensors}
