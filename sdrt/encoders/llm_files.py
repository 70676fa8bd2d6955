"""Finding a causal language model in transformers' files and llama.cpp's, in the names and sizes of our network."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sdrt.encoders.subword import MAX_TOKENS, SubwordVocabulary
from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.nets.decoder import Decoder, DecoderConfig
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.known_keys import OFF, fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, changed, count
from sdrt.weights.parts import Component
from sdrt.weights.vetting import Keys

QWEN3_VOCABULARY = SubwordVocabulary(repository="Qwen/Qwen3-4B")
MISTRAL_VOCABULARY = SubwordVocabulary(repository="unsloth/Mistral-Small-3.2-24B-Instruct-2506")

_LINEAR_ATTENTION = {  # from llama.cpp's names to ours, which are also transformers'
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_out": "out_proj",
    "ssm_norm": "norm",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
}
_HEAD_NORMS = {"q_norm": "q_norm", "k_norm": "k_norm"}
LAYOUTS = Layouts(
    # transformers'
    within("layers.#.", "layers.#.", {"input_layernorm": "norm1", "post_attention_layernorm": "norm2"}),
    within("layers.#.mlp.", "layers.#.mlp.", {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}),
    within("layers.#.self_attn.", "layers.#.attn.", {"q_proj": "q", "k_proj": "k", "v_proj": "v", "o_proj": "out"}),
    within("layers.#.self_attn.", "layers.#.attn.", _HEAD_NORMS),
    within("layers.#.linear_attn.", "layers.#.attn.", {name: name for name in _LINEAR_ATTENTION.values()}),
    within("layers.#.linear_attn.", "layers.#.attn.", {"conv1d.weight": "taps"}),
    # llama.cpp's
    {"token_embd": "embed_tokens", "output_norm": "norm"},
    within("blk.#.", "layers.#.", {"attn_norm": "norm1", "ffn_norm": "norm2", "post_attention_norm": "norm2"}),
    within("blk.#.ffn_", "layers.#.mlp.", {"gate": "gate", "up": "up", "down": "down"}),
    within("blk.#.attn_", "layers.#.attn.", {"q": "q", "k": "k", "v": "v", "output": "out", **_HEAD_NORMS}),
    within("blk.#.", "layers.#.attn.", {**_LINEAR_ATTENTION, "ssm_conv1d.weight": "taps"}),
)
_QWEN2_5_VL = ("qwen2vl", "qwen2_5_vl", "qwen2_5_vl_text")
_QWEN3_VL = ("qwen3vl", "qwen3_vl", "qwen3_vl_text")
_MISTRAL = ("mistral", "mistral3")
_ARCHITECTURES = ("llama", *_MISTRAL, "qwen3", "qwen35", "qwen3_5", "qwen3_5_text", *_QWEN2_5_VL, *_QWEN3_VL)
# For files that state none. Of Llama's design, only Mistral Small 3 is any family's encoder.
_ROPE_THETAS = {"llama": 1e9, "qwen2_5_vl": 1e6, "qwen3": 1e6, "qwen3_vl": 5e6, "qwen3_5": 1e7}
_TOWERS = "visual|vision_tower|multi_modal_projector"
KEYS = Keys(
    obeyed=f"{fields_of(DecoderConfig)} hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim "
    "attention_bias mlp_bias rms_norm_eps rope_parameters rope_scaling partial_rotary_factor layer_types "
    "full_attention_interval linear_*",
    harmless=f"{known_keys.TRANSFORMERS_HARMLESS} is_decoder max_position_embeddings sliding_window "
    "max_window_layers mtp_* mamba_ssm_dtype mlp_only_layers pretraining_tp "
    "image_token_index multimodal_projector_bias projector_hidden_act spatial_merge_size vision_feature_layer",
    only={
        **known_keys.TRANSFORMERS_ONLY,
        "hidden_act": ("silu", "swish"),
        "use_sliding_window": OFF,
        "attn_output_gate": (True,),
        "is_causal": (True,),
    },
    counted={"num_hidden_layers": "layers"},
    library=known_keys.TRANSFORMERS,
)


@dataclass(frozen=True, kw_only=True)
class LlmComponent(Component):
    flag: str = "llm"
    prefixes: Sequence[str] = (
        "text_encoders.llm.",
        "text_encoders.mistral3_24b.transformer.",
        "text_encoders.qwen3_06b.transformer.",
        "text_encoders.qwen3_4b.transformer.",
        "text_encoders.qwen3_8b.transformer.",
        "text_encoders.qwen25_7b.transformer.",
        "text_encoders.qwen3vl_4b.transformer.",
        "text_encoders.qwen3vl_8b.transformer.",
    )
    keys: Keys | None = field(default_factory=lambda: KEYS)
    unused: str = rf"({_TOWERS}|lm_head|output|mtp)\..*|(norm|rope_freqs)\.weight|tekken_model"
    normed: bool = False  # its states pass through the final norm
    sees: bool = False  # a Qwen3 that does not say which it is, is taken for Qwen3-VL

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        return llm_part(checkpoint.part(name), self.sees)

    def build(self, config: Mapping[str, Any]) -> Decoder:
        return Decoder(config, normed=self.normed)

    def aliases(self, network: Decoder, paths: Collection[str]) -> dict[str, list[str]]:
        aliases = {}
        for theirs, ours in LAYOUTS.aliases(paths).items():
            if network.config.llama_cpp_order and "linear" in theirs:
                continue  # a LoRA's rows would not line up with those of linear attention
            for prefix in ("", "model.", "model.language_model."):
                aliases[prefix + theirs] = ours
        return aliases


def llm_part(part: Part, sees: bool = False) -> Part:
    """Bring a part into our names, and size it. Its configuration is empty if it is not a language model."""
    if "kind" in part.config:  # one of ours
        return part
    bare = {re.sub(r"^((language_)?model\.)+", "", name): x for name, x in part.tensors.items()}
    from_llama_cpp = "token_embd.weight" in bare
    tensors = LAYOUTS.renamed(bare)
    if not {"embed_tokens.weight", "layers.0.mlp.up.weight", "layers.0.norm1.weight"} <= tensors.keys():
        return Part({}, tensors)

    stated = _stated_facts(part.config, part.metadata)
    layers = count(tensors, "layers") - stated.pop("spare_layers", 0)
    tensors = {name: x for name, x in tensors.items() if not name.startswith(f"layers.{layers}.")}
    has_tower = any(name.startswith("visual.deepstack") for name in tensors)
    architecture = stated.pop("architecture", None)
    is_vl = architecture in _QWEN3_VL if architecture else sees or has_tower
    config = {**_sizes(tensors, layers, stated, is_vl), "llama_cpp_order": from_llama_cpp}
    if config["kind"] == "qwen3_5":
        tensors = {name: _as_our_qwen3_5(name, x, from_llama_cpp) for name, x in tensors.items()}
    return Part(config, tensors)


def _as_our_qwen3_5(name: str, weight: Weight, from_llama_cpp: bool) -> Weight:
    """llama.cpp stores -exp(A_log), and transformers stores most norms' weights less 1."""
    if from_llama_cpp and name.endswith(".A_log"):
        return changed(weight, lambda values: np.log(-values))
    if not from_llama_cpp and "norm" in name and not name.endswith(".attn.norm.weight"):
        return changed(weight, lambda values: values + 1)
    return weight


def _stated_facts(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Read what a config.json or a GGUF's header says that shapes do not. The header, being the file's own, leads."""
    config = config.get("text_config", config)
    name = config.get("model_type") or metadata.get("general.architecture")
    rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    scalings = {rope.get("rope_type"), rope.get("type"), metadata.get(f"{name}.rope.scaling.type")}
    is_named = "model_type" in config or f"{name}.block_count" in metadata
    if (is_named and name not in _ARCHITECTURES) or scalings - {None, "default", "none", "mrope"}:
        raise ModelError(
            f"its language model is a {name!r:.40}, or scales its positions; "
            "sdrt runs Mistral Small 3, and Qwen2.5-VL, 3, 3-VL and 3.5"
        )
    if name in _MISTRAL and (config.get("sliding_window") or MAX_TOKENS) < MAX_TOKENS:
        raise ModelError("its language model attends within a sliding_window, which sdrt does not run; check --llm")
    header_eps = metadata.get(f"{name}.attention.layer_norm_rms_epsilon")
    sections = metadata.get(f"{name}.rope.dimension_sections") or rope.get("mrope_section", ())
    facts = {
        "architecture": is_named and name,
        "rope_sections": list(sections[:3]) if name in _QWEN2_5_VL + _QWEN3_VL else None,
        "heads": metadata.get(f"{name}.attention.head_count") or config.get("num_attention_heads"),
        "rope_theta": metadata.get(f"{name}.rope.freq_base") or rope.get("rope_theta"),
        "eps": header_eps or config.get("rms_norm_eps", config.get("eps")),
        "rotated_share": rope.get("partial_rotary_factor", config.get("rotated_share")),
        "spare_layers": metadata.get(f"{name}.nextn_predict_layers"),
    }
    return {key: value for key, value in facts.items() if value}


def _sizes(tensors: Tensors, layers: int, stated: Mapping[str, Any], is_vl: bool) -> dict[str, Any]:
    linear_layers = [i for i in range(layers) if f"layers.{i}.attn.A_log" in tensors]
    attention = f"layers.{min(set(range(layers)) - set(linear_layers))}.attn"  # the first that is not linear
    if linear_layers:
        kind = "qwen3_5"
    elif f"{attention}.q_norm.weight" in tensors:
        kind = "qwen3_vl" if is_vl else "qwen3"
    else:
        kind = "qwen2_5_vl" if f"{attention}.k.bias" in tensors else "llama"

    attention_width = tensors[f"{attention}.out.weight"].shape[1]
    if kind in ("llama", "qwen2_5_vl"):
        head_size = attention_width // stated.get("heads", max(attention_width // 128, 1))
    else:
        head_size = len(tensors[f"{attention}.q_norm.weight"])

    vocabulary_size, width = tensors["embed_tokens.weight"].shape
    config = {
        "kind": kind,
        "vocab_size": vocabulary_size,
        "width": width,
        "inner": len(tensors["layers.0.mlp.up.weight"]),
        "layers": layers,
        "rope_theta": _ROPE_THETAS[kind],
        **({"eps": 1e-5} if kind == "llama" else {}),
        "rotated_share": 0.25 if linear_layers else 1,
        **({"rope_sections": [head_size * share // 16 for share in (2, 3, 3)]} if kind == "qwen2_5_vl" else {}),
        **stated,
        "heads": attention_width // head_size,
        "shared_heads": len(tensors[f"{attention}.k.weight"]) // head_size,
        "head_size": head_size,
    }
    return config | (_linear_attention_sizes(tensors, linear_layers) if linear_layers else {})


def _linear_attention_sizes(tensors: Tensors, linear_layers: list[int]) -> dict[str, Any]:
    attention = f"layers.{linear_layers[0]}.attn"
    taps = tensors[f"{attention}.taps"]
    heads = tensors[f"{attention}.A_log"].size
    head_size = tensors[f"{attention}.norm.weight"].size
    return {
        "linear_layers": linear_layers,
        "linear_heads": heads,
        "linear_size": head_size,
        "taps": taps.shape[-1],
        "linear_key_heads": (len(taps) // head_size - heads) // 2,  # the taps span q, k and v
    }
