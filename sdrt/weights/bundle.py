"""sdrt's own GGUF: the parts of a model and their configurations, in one file.

docs/converting.md gives the format.
"""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.dtypes import I8, as_dtype
from sdrt.graph.scaled import ScaledWeight, scaled_weight
from sdrt.graph.weight import Weight, derived_weight, stored_bytes
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.gguf_writer import write_gguf
from sdrt.weights.mapped import TensorFile

VERSION = 1
_VERSION_KEY = "sdrt.version"
_PARTS_KEY = "sdrt.parts"
_DEFAULTS_KEY = "sdrt.defaults"
_SCALED_KEY = "sdrt.scaled"
_VOCABULARY_KEY = "sdrt.vocabulary"
_SCALES_SUFFIX = ".scales"
_PART_BY_FLAG = {
    "vae": "vae",
    "clip_l": "text_encoder",
    "llm": "text_encoder",
    "llm_vision": "vision",
    "clip_g": "text_encoder_2",
}
_PATH_KEY = re.compile(r".*_(path|dir|file)")
_ABSOLUTE_PATH = re.compile(r"[/~]|[A-Za-z]:[/\\]")


def is_bundle(file: TensorFile) -> bool:
    return _VERSION_KEY in file.metadata


def read_bundle(file: TensorFile) -> Checkpoint:
    """Sort the file's tensors into parts, each with its configuration."""
    version = file.metadata[_VERSION_KEY]
    if version != VERSION:
        raise ModelError(f"{file.path} has format version {version!r}, and this sdrt reads {VERSION}. Upgrade sdrt.")
    configs = _json_object(file, _PARTS_KEY)
    defaults = _json_object(file, _DEFAULTS_KEY)
    vocabulary = _json_object(file, _VOCABULARY_KEY, optional=True)

    parts = {name: Part(config, {}, vocabulary) for name, config in configs.items() if isinstance(config, dict)}
    for full_name, weight in _with_scales_joined(file).items():
        part, _, name = full_name.partition(".")
        if part not in parts:
            raise ModelError(f"{file.path} is damaged: {full_name!r} belongs to no part. Convert the model again.")
        parts[part].tensors[name] = weight
    model_name = str(file.metadata.get("general.name", file.path.stem))
    return Checkpoint(model_name, parts, defaults)


def read_part(file: TensorFile, flag: str) -> Part:
    """Read the part that a flag takes from a file: its only one, or else that part of its model."""
    with_weights = {name: part for name, part in read_bundle(file).parts.items() if part.tensors}
    name = next(iter(with_weights)) if len(with_weights) == 1 else _PART_BY_FLAG.get(flag)
    if flag == "t5xxl":  # whose number depends on the family
        name = next((key for key, part in with_weights.items() if "d_kv" in part.config), name)
    if name not in with_weights:
        raise ModelError(f"{file.path} holds no part for --{flag}. Give that part's own file.")
    return with_weights[name]


def _with_scales_joined(file: TensorFile) -> dict[str, Weight]:
    """Return the tensors, with each matrix of 8-bit codes and its scales as one weight."""
    tensors = dict(file.tensors)
    for name, record in _json_object(file, _SCALED_KEY, optional=True).items():
        try:
            scales = tensors.pop(name + _SCALES_SUFFIX)
            tensors[name] = scaled_weight(tensors[name], scales, dtype=as_dtype(record[0]), group=record[1])
        except (LookupError, TypeError, ValueError):
            raise ModelError(f"{file.path} is damaged: {name!r} does not fit its scales. Convert it again.") from None
    return tensors


def _json_object(file: TensorFile, key: str, optional: bool = False) -> dict[str, Any]:
    if optional and key not in file.metadata:
        return {}
    try:
        return dict(json.loads(file.metadata[key]))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ModelError(f"{file.path} is damaged: {key} is not a JSON object. Convert the model again.") from None


def write_bundle(checkpoint: Checkpoint, path: Path, progress: Callable[[int, int], None] | None = None) -> None:
    """Write the file, one tensor at a time. `progress` is given the bytes written and the bytes in all."""
    tensors, scaled = _stored_tensors(checkpoint)
    metadata = {
        "general.name": checkpoint.name.encode(errors="replace").decode(),
        _VERSION_KEY: VERSION,
        _PARTS_KEY: json.dumps(_stored_configs(checkpoint)),
        _DEFAULTS_KEY: json.dumps(checkpoint.defaults),
        _SCALED_KEY: json.dumps(scaled),
    }
    if vocabulary := _llama_cpp_vocabulary(checkpoint):
        metadata[_VOCABULARY_KEY] = json.dumps(vocabulary)
    write_gguf(path, tensors, metadata, progress)


def _stored_tensors(checkpoint: Checkpoint) -> tuple[dict[str, Weight], dict[str, Any]]:
    """Return the tensors to write, and the [type, group] of each that is split into codes and scales."""
    tensors = {}
    for part_name, part in checkpoint.parts.items():
        for name, weight in part.tensors.items():
            tensors[f"{part_name}.{name}"] = weight

    scaled = {}
    for name, weight in list(tensors.items()):
        if isinstance(weight, ScaledWeight):
            tensors[name] = derived_weight(weight, weight.shape, I8, functools.partial(stored_bytes, weight))
            tensors[name + _SCALES_SUFFIX] = weight.scales()
            scaled[name] = [weight.codes.dtype.name, weight.group]
    return tensors, scaled


def _stored_configs(checkpoint: Checkpoint) -> dict[str, Any]:
    configs = {}
    for name, part in checkpoint.parts.items():
        configs[name] = part.config if "tokenizer" in name else _without_paths(part.config)
    return configs


def _without_paths(config: Any) -> Any:
    """Drop the places on its author's disk that a configuration names, such as `_name_or_path`."""
    if not isinstance(config, dict):
        return config
    kept = {}
    for key, value in config.items():
        is_path = isinstance(value, str) and (_PATH_KEY.fullmatch(key) or _ABSOLUTE_PATH.match(value))
        if not is_path:
            kept[key] = _without_paths(value)
    return kept


def _llama_cpp_vocabulary(checkpoint: Checkpoint) -> dict[str, Any]:
    """Gather the vocabulary that an encoder from llama.cpp has in its header."""
    vocabulary: dict[str, Any] = {}
    for part in checkpoint.parts.values():
        vocabulary |= {key: value for key, value in part.metadata.items() if key.startswith("tokenizer.ggml.")}
    return vocabulary
