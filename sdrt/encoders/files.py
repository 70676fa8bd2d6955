"""T5 and causal language models, from transformers' files and llama.cpp's, in the names and sizes of our networks."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import F32
from sdrt.graph.weight import Weight, derived_weight
from sdrt.nets.decoder import Decoder
from sdrt.nets.t5 import T5
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Part
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import count
from sdrt.weights.vetting import check_config, check_tensors

_QKV = {f"attn_{x}": x for x in "qkv"}
_FFN = {f"ffn_{x}": f"mlp.{x}" for x in ("gate", "up", "down")}

T5_LAYOUTS = Layouts(
    dict.fromkeys(["shared", "encoder.embed_tokens", "token_embd"], "embed_tokens"),
    dict.fromkeys(["encoder.final_layer_norm", "enc.output_norm"], "norm"),
    {"encoder.block.0.layer.0.SelfAttention.relative_attention_bias": "position_bias"},
    within("encoder.block.#.layer.0.", "layers.#.", {"layer_norm": "norm1"}),
    within("encoder.block.#.layer.0.SelfAttention.", "layers.#.", {"q": "q", "k": "k", "v": "v", "o": "out"}),
    within("encoder.block.#.layer.1.", "layers.#.", {"layer_norm": "norm2"}),
    within("encoder.block.#.layer.1.DenseReluDense.", "layers.#.mlp.", {"wi_0": "gate", "wi_1": "up", "wo": "down"}),
    {"enc.blk.0.attn_rel_b": "position_bias"},
    within("enc.blk.#.", "layers.#.", {**_QKV, **_FFN, "attn_o": "out", "attn_norm": "norm1", "ffn_norm": "norm2"}),
)
T5_EXTRAS = r"(decoder|dec|lm_head|output)\..*|spiece_model"

_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
_LINEAR = (*_PROJECTIONS, "norm", "dt_bias")
_LLAMA_CPP_LINEAR = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out", "ssm_norm", "ssm_dt.bias")
DECODER_LAYOUTS = Layouts(
    within("layers.#.", "layers.#.", {"input_layernorm": "norm1", "post_attention_layernorm": "norm2"}),
    within("layers.#.mlp.", "layers.#.mlp.", {f"{x}_proj": x for x in ("gate", "up", "down")}),
    within("layers.#.self_attn.", "layers.#.attn.", {**{f"{x}_proj": x for x in "qkv"}, "o_proj": "out"}),
    within("layers.#.self_attn.", "layers.#.attn.", {"q_norm": "q_norm", "k_norm": "k_norm"}),
    within("layers.#.linear_attn.", "layers.#.attn.", {"conv1d.weight": "taps", **{x: x for x in (*_LINEAR, "A_log")}}),
    {"token_embd": "embed_tokens", "output_norm": "norm"},
    within("blk.#.", "layers.#.", {**_FFN, "attn_norm": "norm1", "ffn_norm": "norm2", "post_attention_norm": "norm2"}),
    within(
        "blk.#.", "layers.#.attn.", {**_QKV, "attn_output": "out", "attn_q_norm": "q_norm", "attn_k_norm": "k_norm"}
    ),
    within("blk.#.", "layers.#.attn.", dict(zip(_LLAMA_CPP_LINEAR, _LINEAR, strict=True))),
    within("blk.#.", "layers.#.attn.", {"ssm_conv1d.weight": "taps", "ssm_a": "A_log"}),
)
DECODER_EXTRAS = r"(visual|lm_head|output|mtp)\..*|(norm|rope_freqs)\.weight"
_ARCHITECTURES = ("llama", "qwen3", "qwen35", "qwen3_5", "qwen3_5_text")
_ROPE_THETAS = {"llama": 1e4, "qwen3": 1e6, "qwen3_5": 1e7}


def t5_part(part: Part) -> Part:
    tensors = T5_LAYOUTS.renamed(part.tensors)
    if not {"embed_tokens.weight", "position_bias.weight", "layers.0.mlp.up.weight"} <= tensors.keys():
        return Part({}, tensors)
    buckets, heads = tensors["position_bias.weight"].shape
    sizes = {
        **dict(zip(("vocab_size", "d_model"), tensors["embed_tokens.weight"].shape, strict=True)),
        "d_ff": len(tensors["layers.0.mlp.up.weight"]),
        "d_kv": len(tensors["layers.0.q.weight"]) // heads,
        "num_heads": heads,
        "num_layers": count(tensors, "layers"),
        "relative_attention_num_buckets": buckets,
    }
    return Part(part.config | sizes, tensors)


def decoder_part(part: Part) -> Part:
    if "kind" in part.config:  # one of ours
        return part
    bare = {name.removeprefix("model.").removeprefix("language_model."): x for name, x in part.tensors.items()}
    tensors, from_llama_cpp = DECODER_LAYOUTS.renamed(bare), "token_embd.weight" in bare
    if not {"embed_tokens.weight", "layers.0.mlp.up.weight", "layers.0.norm1.weight"} <= tensors.keys():
        return Part({}, tensors)
    stated = _stated(part.config, part.metadata)
    layers = count(tensors, "layers") - stated.pop("spare_layers", 0)
    tensors = {name: x for name, x in tensors.items() if not name.startswith(f"layers.{layers}.")}
    config = {**_decoder_sizes(tensors, layers, stated), "llama_cpp_order": from_llama_cpp}
    for name, weight in tensors.items() if config["kind"] == "qwen3_5" else ():
        if from_llama_cpp and name.endswith(".A_log"):
            tensors[name] = _changed(weight, lambda x: np.log(-x))
        elif not from_llama_cpp and "norm" in name and not name.endswith(".attn.norm.weight"):
            tensors[name] = _changed(weight, lambda x: x + 1)
    return Part(config, tensors)


def check_encoder(opened: Part, encoder: Part) -> None:
    """Vet an encoder that has no model around it. `encoder` is what `t5_part` or `decoder_part` made of `opened`."""
    is_t5 = "kind" not in encoder.config
    keys = known_keys.T5 if is_t5 else known_keys.LANGUAGE_MODEL
    check_config("configuration", opened.config, keys, encoder.config)
    network = T5(encoder.config) if is_t5 else Decoder(encoder.config, normed=False)
    used = network.load(encoder.tensors).named_weights()
    check_tensors("encoder", encoder.tensors, used, re.compile(rf"encoder\.({T5_EXTRAS if is_t5 else DECODER_EXTRAS})"))


def _changed(weight: Weight, change: Callable[[Any], Any]) -> Weight:
    return derived_weight(weight, weight.shape, F32, lambda: change(weight.numpy().astype(np.float32)))


def _stated(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What a config.json or a GGUF's header says that shapes do not. The header, being the file's own, leads."""
    config = config.get("text_config", config)
    name = config.get("model_type") or metadata.get("general.architecture")
    rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    scalings = {rope.get("rope_type"), rope.get("type"), metadata.get(f"{name}.rope.scaling.type")}
    named = "model_type" in config or f"{name}.block_count" in metadata
    if (named and name not in _ARCHITECTURES) or scalings - {None, "default", "none"}:
        raise ModelError(f"its language model is a {name!r:.40}, or scales its positions; sdrt runs Qwen3 and 3.5")
    found = {
        "heads": metadata.get(f"{name}.attention.head_count") or config.get("num_attention_heads"),
        "rope_theta": metadata.get(f"{name}.rope.freq_base") or rope.get("rope_theta"),
        "eps": metadata.get(f"{name}.attention.layer_norm_rms_epsilon")
        or config.get("rms_norm_eps", config.get("eps")),
        "rotated_share": rope.get("partial_rotary_factor", config.get("rotated_share")),
        "spare_layers": metadata.get(f"{name}.nextn_predict_layers"),
    }
    return {key: value for key, value in found.items() if value}


def _decoder_sizes(tensors: Mapping[str, Weight], layers: int, stated: Mapping[str, Any]) -> dict[str, Any]:
    linear = [i for i in range(layers) if f"layers.{i}.attn.A_log" in tensors]
    full = f"layers.{min(set(range(layers)) - set(linear))}.attn"
    kind = "qwen3_5" if linear else "qwen3" if f"{full}.q_norm.weight" in tensors else "llama"
    inner = tensors[f"{full}.out.weight"].shape[1]
    size = (
        inner // stated.get("heads", max(inner // 128, 1)) if kind == "llama" else len(tensors[f"{full}.q_norm.weight"])
    )
    config = {
        "kind": kind,
        **dict(zip(("vocab_size", "width"), tensors["embed_tokens.weight"].shape, strict=True)),
        "inner": len(tensors["layers.0.mlp.up.weight"]),
        "layers": layers,
        "rope_theta": _ROPE_THETAS[kind],
        "rotated_share": 0.25 if linear else 1,
        **stated,
        "heads": inner // size,
        "shared_heads": len(tensors[f"{full}.k.weight"]) // size,
        "head_size": size,
    }
    if linear:
        taps, norm, decay = (tensors[f"layers.{linear[0]}.attn.{name}"] for name in ("taps", "norm.weight", "A_log"))
        config |= {
            "linear_layers": linear,
            "linear_heads": decay.size,
            "linear_size": norm.size,
            "taps": taps.shape[-1],
        }
        config["linear_key_heads"] = (len(taps) // norm.size - decay.size) // 2
    return config
