"""The layouts of FLUX.1 and FLUX.2, original and diffusers', and their sizes."""

from typing import Any

from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count

_QKV = "attn.q attn.k attn.v"
_NORMS = {"norm.query_norm": "attn.q_norm", "norm.key_norm": "attn.k_norm"}


def _diffusers_attention(text: bool = False) -> dict[str, str]:
    projections = {(f"attn.add_{x}_proj" if text else f"attn.to_{x}"): f"attn.{x}" for x in "qkv"}
    return projections | {f"attn.norm_{'added_' * text}{x}": f"attn.{x}_norm" for x in "qk"}


def layouts(version: int) -> Layouts:
    hidden, embedders = ("mlp.up", "time_text_embed") if version == 1 else ("mlp.gate mlp.up", "time_guidance_embed")
    tables = [
        {"final_layer.linear": "img_out", "final_layer.adaLN_modulation.1": "final_shift final_scale"},
        {"proj_out": "img_out", "norm_out.linear": "final_scale final_shift"},
        {"x_embedder": "img_in", "context_embedder": "txt_in"},
        {f"single_stream_modulation.{end}": "shared_mod.single" for end in ("lin", "linear")},
        within("single_blocks.#.", "single_blocks.#.", {"modulation.lin": "mod", "linear2": "out", **_NORMS}),
        within("single_blocks.#.", "single_blocks.#.", {"linear1": f"{_QKV} {hidden}"}),
    ]
    single = {"norm.linear": "mod", "proj_mlp": "mlp.up", "proj_out": "out", "attn.to_out": "out"}
    single["attn.to_out.0"] = "out"  # as LoRAs are read
    single |= {"attn.to_qkv_mlp_proj": f"{_QKV} {hidden}", **_diffusers_attention()}
    tables.append(within("single_transformer_blocks.#.", "single_blocks.#.", single))
    for ours, theirs in {"time_in": "timestep", "guidance_in": "guidance", "vector_in": "text"}.items():
        tables.append(within(f"{ours}.", f"{ours}.", {"in_layer": "linear_1", "out_layer": "linear_2"}))
        tables.append(within(f"{embedders}.{theirs}_embedder.", f"{ours}.", {x: x for x in ("linear_1", "linear_2")}))
    for stream, end, out in (("img", "", "to_out.0"), ("txt", "_context", "to_add_out")):
        original = {"mod.lin": "mod", "attn.qkv": _QKV, "attn.proj": "attn.out", "mlp.0": hidden, "mlp.2": "mlp.down"}
        diffusers = {f"norm1{end}.linear": "mod", f"attn.{out}": "attn.out", **_diffusers_attention(stream == "txt")}
        diffusers |= within(f"ff{end}.", "", {"net.0.proj": hidden, "linear_in": hidden})
        diffusers |= within(f"ff{end}.", "", {"net.2": "mlp.down", "linear_out": "mlp.down"})
        tables += [
            {f"double_stream_modulation_{stream}.{end}": f"shared_mod.{stream}" for end in ("lin", "linear")},
            within(f"double_blocks.#.{stream}_", f"double_blocks.#.{stream}.", original | within("attn.", "", _NORMS)),
            within("transformer_blocks.#.", f"double_blocks.#.{stream}.", diffusers),
        ]
    return Layouts(*tables)


def sizes(tensors: Tensors) -> dict[str, Any]:
    size = len(tensors["double_blocks.0.img.attn.q_norm.weight"])
    return {
        **dict(zip(("width", "text_width"), tensors["txt_in.weight"].shape, strict=True)),
        "inner": len(tensors["double_blocks.0.img.mlp.up.weight"]),
        "head_size": size,
        "double_layers": count(tensors, "double_blocks"),
        "single_layers": count(tensors, "single_blocks"),
        "channels": len(tensors["img_out.weight"]),
        "frequencies": tensors["time_in.linear_1.weight"].shape[1],
        "guided": "guidance_in.linear_1.weight" in tensors,
    }
