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

# Each of these three captures a layer's path, and then the tensor's role.
_PAIR = re.compile(r"(.*?)(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)(down|up|mid|A|B)(?:\.[^.]+)?\.weight")
_OTHER = re.compile(
    r"(.*)\.((?:lora_)?alpha|diff|diff_b|[wb]_norm|dora_scale|magnitude"
    r"|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2))"
)
_PEFT_EXTRA = re.compile(r"(.*)\.(lora_magnitude_vector|lora_B(?=(?:\.[^.]+)?\.bias$))(?:\.[^.]+){0,2}")
_ROLES = {  # other spellings of the roles
    "A": "down",
    "B": "up",
    "lora_B": "up_bias",
    "lora_alpha": "alpha",
    "lora_magnitude_vector": "magnitude",
    "w_norm": "diff",
    "b_norm": "diff_b",
}
# kohya's ss_network_alpha is not among these, since it outlives the folding in of alpha.
_ALPHA_KEYS = ("lora_alpha", "network_alpha", "alpha")
_RANK_FIRST = ("down", "hada_w1_b", "lokr_w1_b", "lokr_w2_b")  # roles whose first axis is the rank
_XLABS_LAYERS = {
    "qkv_lora1": "img_attn.qkv",
    "qkv_lora2": "txt_attn.qkv",
    "proj_lora1": "img_attn.proj",
    "proj_lora2": "txt_attn.proj",
    "qkv_lora": "linear1",
    "proj_lora": "linear2",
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
_FIRST_IN_COMFY = tuple(f"text_encoders_{name}_transformer_" for name in ("clip_l", "clip_h", "qwen3_4b", "qwen3_8b"))
_T5 = ("lora_te3_", "text_encoders_t5xxl_transformer_")  # whose part has another number in each family
_PREFIXES = {
    "unet": (*_DENOISER, "unet_"),
    "transformer": (*_DENOISER, "lora_transformer_", "transformer_"),
    "text_encoder": ("lora_te_", "lora_te1_", "text_encoder_", "te_", "te1_", *_FIRST_IN_COMFY, *_T5),
    "text_encoder_2": ("lora_te2_", "text_encoder_2_", "te2_", "text_encoders_clip_g_transformer_", *_T5),
    "text_encoder_3": ("text_encoder_3_", "te3_", *_T5),
}


@dataclass
class Factors:
    """One layer's tensors, by their role: down, up, alpha, hada_w1_a and so on."""

    tensors: dict[str, Weight] = field(default_factory=dict)
    alpha: float | None = None  # where the file keeps it outside the tensors
    unknown: list[str] = field(default_factory=list)  # the names of its tensors that have no role


def spellings(part: str, path: str) -> list[str]:
    """List the names that trainers give to the layer at `path` of a model's part."""
    return [prefix + path.replace(".", "_") for prefix in _PREFIXES.get(part, ())]


def is_text_layer(name: str) -> bool:
    return name.startswith(("lora_te", "text_encoder", "te_", "te1_", "te2_", "te3_"))


def read_factors(file: TensorFile) -> tuple[dict[str, Factors], list[str]]:
    """Sort a file's tensors by layer.

    Return the factors by the layer's name, with dots as underscores, and the names of the tensors
    that belong to no layer.
    """
    with _reading_settings(file):
        settings = _peft_settings(file)

    layers: dict[str, Factors] = defaultdict(Factors)
    without_role = []
    for name, weight in file.tensors.items():
        parsed = _path_and_role(name)
        if not parsed:
            without_role.append(name)
            continue
        path, role = parsed
        factors = layers[path.replace(".", "_")]
        if role in factors.tensors:  # a second adapter in one file
            factors.unknown.append(name)
        factors.tensors[role] = weight
        if role in _RANK_FIRST and weight.ndim:
            with _reading_settings(file):
                factors.alpha = _peft_alpha(settings, path, rank=len(weight))

    strays = []
    for name in without_role:
        if owner := _owner_of(name, layers):
            owner.unknown.append(name)
        else:
            strays.append(name)
    return dict(layers), strays


def _path_and_role(name: str) -> tuple[str, str] | None:
    """Split a tensor's name into its layer's path and its role, if it has one that is known."""
    usual_name = _XLABS.sub(lambda match: f".{_XLABS_LAYERS[match[1]]}.lora.", name)
    match = _PAIR.fullmatch(usual_name) or _OTHER.fullmatch(name) or _PEFT_EXTRA.fullmatch(name)
    if not match:
        return None
    path, role = match.groups()
    # Early diffusers hung the factors on an attention's processor, and its output projection had
    # no index.
    path = path.replace(".processor.", ".")
    path = re.sub(r"\.to_out$", ".to_out.0", path)
    return path, _ROLES.get(role, role)


def _owner_of(name: str, layers: Mapping[str, Factors]) -> Factors | None:
    """Find the layer whose path a tensor's name starts with."""
    for dot in re.finditer(r"\.", name):
        layer_name = name[: dot.start()].replace(".", "_")
        if layer_name in layers:
            return layers[layer_name]
    return None


def config_beside(path: Path) -> Path | None:
    """Find the file in which PEFT keeps this adapter's alpha, if there is one."""
    beside = path.with_name("adapter_config.json")
    return beside if path.stem == "adapter_model" and beside.exists() else None


@contextlib.contextmanager
def _reading_settings(file: TensorFile) -> Iterator[None]:
    try:
        yield
    except (RecursionError, TypeError, ValueError, re.error):
        raise ModelError(f"{file.path} is damaged: its alpha cannot be read. Download it again.") from None


def _peft_settings(file: TensorFile) -> dict[str, Any]:
    """Read the settings that give alpha, under PEFT's names for them.

    PEFT puts them in a file beside its own; diffusers, in one key of the header; others, in a key
    each.
    """
    if beside := config_beside(file.path):
        return read_json(beside)
    header = {key: str(value) for key, value in file.metadata.items()}
    alphas = [header[key] for key in _ALPHA_KEYS if header.get(key, "") not in ("", "None")]
    settings = {
        "use_rslora": header.get("use_rslora", "").lower() in ("true", "1"),
        "lora_alpha": alphas[0] if alphas else None,
    }
    return settings | dict(json.loads(header.get("lora_adapter_metadata", "{}")))


def _peft_alpha(settings: Mapping[str, Any], path: str, rank: int) -> float | None:
    """Find one layer's alpha, such that its scale is alpha / rank."""
    part = path.partition(".")[0]

    def setting(name: str) -> Any:
        return settings.get(f"{part}.{name}", settings.get(name))

    alpha = setting("lora_alpha") or setting("alpha")  # LoHa and LoKr call it alpha
    for pattern, own_alpha in dict(setting("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", path):
            alpha = own_alpha
            break
    if alpha is None:
        return None
    if setting("use_rslora"):  # whose scale is alpha / sqrt(rank)
        return float(alpha) * math.sqrt(rank)
    return float(alpha)
