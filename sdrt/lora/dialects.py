"""Sorting a LoRA file's tensors by the layer that they change, however the trainer spelled it."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights.files import read_json
from sdrt.weights.mapped import TensorFile

_PAIR = re.compile(r"(.*?)(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)(down|up|mid|A|B)(?:\.[^.]+)?\.weight")
_OTHER = re.compile(r"(.*)\.(alpha|diff|diff_b|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2))")
_XLABS_LAYERS = {
    **{f"{x}_lora{i}": f"{stream}_attn.{x}" for x in ("qkv", "proj") for i, stream in ((1, "img"), (2, "txt"))},
    **{"qkv_lora": "linear1", "proj_lora": "linear2"},
}
_XLABS = re.compile(rf"\.processor\.({'|'.join(_XLABS_LAYERS)})\.")
_DORA = ("dora_scale", "lora_magnitude_vector")

# What trainers put before a layer's path, for each part, with dots as underscores.
_DENOISER = ("lora_unet_", "lycoris_", "base_model_model_", "diffusion_model_", "model_diffusion_model_", "")
_PREFIXES = {
    "unet": (*_DENOISER, "unet_"),
    "transformer": (*_DENOISER, "lora_transformer_", "transformer_"),
    "text_encoder": ("lora_te_", "lora_te1_", "text_encoder_", "te_", "te1_"),
    "text_encoder_2": ("lora_te2_", "lora_te3_", "text_encoder_2_", "te2_"),
}


@dataclass
class Factors:
    """One layer's tensors, by their role: down, up, alpha, hada_w1_a and so on."""

    tensors: dict[str, Weight] = field(default_factory=dict)
    alpha: float | None = None  # where the file keeps it outside the tensors


def spellings(part: str, path: str) -> list[str]:
    return [prefix + path.replace(".", "_") for prefix in _PREFIXES.get(part, ())]


def read_factors(file: TensorFile) -> tuple[dict[str, Factors], list[str]]:
    """Factors by the layer's name with dots as underscores, and the names of tensors that are no kind of factor."""
    if any(word in name for name in file.tensors for word in _DORA):
        raise ModelError(f"{file.path} is a DoRA, which sdrt cannot apply. Use a LoRA, or merge it into the model.")
    layers: dict[str, Factors] = defaultdict(Factors)
    strays, settings = [], _peft_settings(file)
    for name, weight in file.tensors.items():
        usual = _XLABS.sub(lambda found: f".{_XLABS_LAYERS[found[1]]}.lora.", name)
        if not (found := _PAIR.fullmatch(usual) or _OTHER.fullmatch(name)):
            strays.append(name)
            continue
        # Early diffusers hung the factors on an attention's processor, and its output projection had no index.
        path = re.sub(r"\.to_out$", ".to_out.0", found[1].replace(".processor.", "."))
        factors, role = layers[path.replace(".", "_")], {"A": "down", "B": "up"}.get(found[2], found[2])
        factors.tensors[role] = weight
        if role == "down" and weight.ndim:
            factors.alpha = _peft_alpha(settings, path, len(weight))
    return dict(layers), strays


def _peft_settings(file: TensorFile) -> dict[str, Any]:
    """diffusers puts them in the header, each under its part's name; PEFT, in a file beside its own."""
    beside = file.path.with_name("adapter_config.json")
    if file.path.stem == "adapter_model" and beside.exists():
        return read_json(beside)
    try:
        return dict(json.loads(file.metadata.get("lora_adapter_metadata", "{}")))
    except (TypeError, ValueError):
        raise ModelError(f"{file.path} is damaged: its lora_adapter_metadata is not JSON. Download it again.") from None


def _peft_alpha(settings: Mapping[str, Any], path: str, rank: int) -> float | None:
    def setting(name: str) -> Any:
        return settings.get(f"{path.partition('.')[0]}.{name}", settings.get(name))

    special = (value for end, value in (setting("alpha_pattern") or {}).items() if f".{path}".endswith(f".{end}"))
    if not isinstance(alpha := next(special, setting("lora_alpha")), int | float):
        return None
    return alpha * rank**0.5 if setting("use_rslora") else alpha
