"""Sorting a LoRA file's tensors by the layer that they change, however the trainer spelled it."""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights.files import read_json
from sdrt.weights.mapped import TensorFile

_PAIR = re.compile(r"(.*?)(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)(down|up|mid|A|B)(?:\.[^.]+)?\.weight")
_OTHER = re.compile(
    r"(.*)\.((?:lora_)?alpha|diff|diff_b|[wb]_norm|dora_scale|magnitude"
    r"|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2))"
)
_PEFT_EXTRA = re.compile(r"(.*)\.(lora_magnitude_vector|lora_B(?=(?:\.[^.]+)?\.bias$))(?:\.[^.]+){0,2}")
_ROLES = {
    "A": "down",
    "B": "up",
    "lora_B": "up_bias",
    "lora_alpha": "alpha",
    "lora_magnitude_vector": "magnitude",
    "w_norm": "diff",
    "b_norm": "diff_b",
}
_ALPHA_KEYS = ("lora_alpha", "network_alpha", "alpha")  # kohya's ss_network_alpha outlives the folding in of alpha
_XLABS_LAYERS = {
    **{f"{x}_lora{i}": f"{stream}_attn.{x}" for x in ("qkv", "proj") for i, stream in ((1, "img"), (2, "txt"))},
    **{"qkv_lora": "linear1", "proj_lora": "linear2"},
}
_XLABS = re.compile(rf"\.processor\.({'|'.join(_XLABS_LAYERS)})\.")

# What trainers put before a layer's path, for each part, with dots as underscores.
_DENOISER = (
    "lora_unet_",
    "lora_unet__",
    "lycoris_",
    "base_model_model_",
    "diffusion_model_",
    "model_diffusion_model_",
    "",
)
_FIRST_IN_COMFY = tuple(f"text_encoders_{x}_transformer_" for x in ("clip_l", "clip_h", "qwen3_4b", "qwen3_8b"))
_SECOND_IN_COMFY = tuple(f"text_encoders_{x}_transformer_" for x in ("clip_g", "t5xxl"))
_PREFIXES = {
    "unet": (*_DENOISER, "unet_"),
    "transformer": (*_DENOISER, "lora_transformer_", "transformer_"),
    "text_encoder": ("lora_te_", "lora_te1_", "text_encoder_", "te_", "te1_", *_FIRST_IN_COMFY),
    "text_encoder_2": ("lora_te2_", "lora_te3_", "text_encoder_2_", "te2_", *_SECOND_IN_COMFY),
}


@dataclass
class Factors:
    """One layer's tensors, by their role: down, up, alpha, hada_w1_a and so on."""

    tensors: dict[str, Weight] = field(default_factory=dict)
    alpha: float | None = None  # where the file keeps it outside the tensors
    unknown: list[str] = field(default_factory=list)  # the names of its tensors that have no role


def spellings(part: str, path: str) -> list[str]:
    return [prefix + path.replace(".", "_") for prefix in _PREFIXES.get(part, ())]


def is_text_layer(name: str) -> bool:
    return name.startswith(("lora_te", "text_encoder", "te_", "te1_", "te2_", "te3_"))


def read_factors(file: TensorFile) -> tuple[dict[str, Factors], list[str]]:
    """Factors by the layer's name with dots as underscores, and the names of tensors that belong to no layer."""
    layers: dict[str, Factors] = defaultdict(Factors)
    with _reading_settings(file):
        settings = _peft_settings(file)
    others = []
    for name, weight in file.tensors.items():
        usual = _XLABS.sub(lambda found: f".{_XLABS_LAYERS[found[1]]}.lora.", name)
        if not (found := _PAIR.fullmatch(usual) or _OTHER.fullmatch(name) or _PEFT_EXTRA.fullmatch(name)):
            others.append(name)
            continue
        # Early diffusers hung the factors on an attention's processor, and its output projection had no index.
        path = re.sub(r"\.to_out$", ".to_out.0", found[1].replace(".processor.", "."))
        factors = layers[path.replace(".", "_")]
        role = _ROLES.get(found[2], found[2])
        if role in factors.tensors:  # a second adapter in one file
            factors.unknown.append(name)
        factors.tensors[role] = weight
        if role in ("down", "hada_w1_b", "lokr_w1_b", "lokr_w2_b") and weight.ndim:
            with _reading_settings(file):
                factors.alpha = _peft_alpha(settings, path, len(weight))

    strays: list[str] = []
    for name in others:
        paths = (name[: dot.start()].replace(".", "_") for dot in re.finditer(r"\.", name))
        owner = next((layers[path] for path in paths if path in layers), None)
        (owner.unknown if owner else strays).append(name)
    return dict(layers), strays


def config_beside(path: Path) -> Path | None:
    """The file in which PEFT keeps this adapter's alpha, if there is one."""
    beside = path.with_name("adapter_config.json")
    return beside if path.stem == "adapter_model" and beside.exists() else None


@contextlib.contextmanager
def _reading_settings(file: TensorFile) -> Iterator[None]:
    try:
        yield
    except (RecursionError, TypeError, ValueError, re.error):
        raise ModelError(f"{file.path} is damaged: its alpha cannot be read. Download it again.") from None


def _peft_settings(file: TensorFile) -> dict[str, Any]:
    """PEFT puts them in a file beside its own; diffusers, in one key of the header; others, in a key each."""
    if beside := config_beside(file.path):
        return read_json(beside)
    header = {key: str(value) for key, value in file.metadata.items()}
    settings: dict[str, Any] = {"use_rslora": header.get("use_rslora", "").lower() in ("true", "1")}
    settings["lora_alpha"] = next((header[key] for key in _ALPHA_KEYS if header.get(key, "") not in ("", "None")), None)
    return settings | dict(json.loads(header.get("lora_adapter_metadata", "{}")))


def _peft_alpha(settings: Mapping[str, Any], path: str, rank: int) -> float | None:
    def setting(name: str) -> Any:
        return settings.get(f"{path.partition('.')[0]}.{name}", settings.get(name))

    patterns = dict(setting("alpha_pattern") or {})
    special = (value for end, value in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", path))
    alpha = next(special, setting("lora_alpha") or setting("alpha"))  # LoHa and LoKr call it alpha
    if alpha is None:
        return None
    return float(alpha) * (math.sqrt(rank) if setting("use_rslora") else 1)
