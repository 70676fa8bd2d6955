"""sdrt's own GGUF: the parts of a model and their configurations, in one file. docs/converting.md gives the format."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import I8, as_dtype
from sdrt.graph.scaled import ScaledWeight, scaled_weight
from sdrt.graph.weight import Weight, derived_weight, release_pages, stored_bytes
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.mapped import TensorFile

VERSION = 1
_VERSION_KEY, _PARTS_KEY, _DEFAULTS_KEY = "sdrt.version", "sdrt.parts", "sdrt.defaults"
_SCALED_KEY, _SCALES = "sdrt.scaled", ".scales"
_VOCABULARY_KEY = "sdrt.vocabulary"
_PART_BY_FLAG = {
    "vae": "vae",
    **dict.fromkeys(["clip_l", "llm"], "text_encoder"),
    **dict.fromkeys(["clip_g", "t5xxl"], "text_encoder_2"),
}
_PATH_KEY = re.compile(r".*_(path|dir|file)")
_ABSOLUTE_PATH = re.compile(r"[/~]|[A-Za-z]:[/\\]")


def is_bundle(file: TensorFile) -> bool:
    return _VERSION_KEY in file.metadata


def read_bundle(file: TensorFile) -> Checkpoint:
    if (version := file.metadata[_VERSION_KEY]) != VERSION:
        raise ModelError(f"{file.path} has format version {version!r}, and this sdrt reads {VERSION}. Upgrade sdrt.")
    configs, defaults = (_json_object(file, key) for key in (_PARTS_KEY, _DEFAULTS_KEY))
    header = _json_object(file, _VOCABULARY_KEY) if _VOCABULARY_KEY in file.metadata else {}
    parts = {name: Part(config, {}, header) for name, config in configs.items() if isinstance(config, dict)}
    for full_name, weight in _joined(file).items():
        part, _, name = full_name.partition(".")
        if part not in parts:
            raise ModelError(f"{file.path} is damaged: {full_name!r} belongs to no part. Convert the model again.")
        parts[part].tensors[name] = weight
    return Checkpoint(str(file.metadata.get("general.name", file.path.stem)), parts, defaults)


def read_part(file: TensorFile, flag: str) -> Part:
    """The part that a flag takes from a file: its only one, or else that part of its model."""
    weighted = {name: part for name, part in read_bundle(file).parts.items() if part.tensors}
    name = next(iter(weighted)) if len(weighted) == 1 else _PART_BY_FLAG.get(flag)
    if name not in weighted:
        raise ModelError(f"{file.path} holds no part for --{flag}. Give that part's own file.")
    return weighted[name]


def _joined(file: TensorFile) -> dict[str, Weight]:
    """With each matrix of 8-bit codes and its scales as one weight."""
    tensors = dict(file.tensors)
    for name, record in (_json_object(file, _SCALED_KEY) if _SCALED_KEY in file.metadata else {}).items():
        try:
            tensors[name] = scaled_weight(tensors[name], tensors.pop(name + _SCALES), as_dtype(record[0]), record[1])
        except (LookupError, TypeError, ValueError):
            raise ModelError(f"{file.path} is damaged: {name!r} does not fit its scales. Convert it again.") from None
    return tensors


def _json_object(file: TensorFile, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.metadata[key]))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ModelError(f"{file.path} is damaged: {key} is not a JSON object. Convert the model again.") from None


def _without_paths(config: Any) -> Any:
    """A configuration without the places on its author's disk that it names, such as `_name_or_path`."""
    if not isinstance(config, dict):
        return config
    return {
        key: _without_paths(value)
        for key, value in config.items()
        if not (isinstance(value, str) and (_PATH_KEY.fullmatch(key) or _ABSOLUTE_PATH.match(value)))
    }


def write_bundle(checkpoint: Checkpoint, path: Path, progress: Callable[[int, int], None] | None = None) -> None:
    """Write the file, one tensor at a time. `progress` is given the bytes written and the bytes in all."""
    import gguf

    tensors = {
        f"{name}.{key}": weight for name, part in checkpoint.parts.items() for key, weight in part.tensors.items()
    }
    scaled = {name: weight for name, weight in tensors.items() if isinstance(weight, ScaledWeight)}
    for name, matrix in scaled.items():
        tensors[name] = derived_weight(matrix, matrix.shape, I8, functools.partial(stored_bytes, matrix))
        tensors[name + _SCALES] = matrix.scales()
    configs = {
        name: part.config if name.startswith("tokenizer") else _without_paths(part.config)
        for name, part in checkpoint.parts.items()
    }
    vocabulary = {  # that an encoder from llama.cpp has in its header
        key: value
        for part in checkpoint.parts.values()
        for key, value in part.metadata.items()
        if key.startswith("tokenizer.ggml.")
    }
    writer = gguf.GGUFWriter(None, "sdrt")
    writer.add_name(checkpoint.name.encode(errors="replace").decode())
    writer.add_uint32(_VERSION_KEY, VERSION)
    writer.add_string(_PARTS_KEY, json.dumps(configs))
    writer.add_string(_DEFAULTS_KEY, json.dumps(checkpoint.defaults))
    writer.add_string(_SCALED_KEY, json.dumps({name: [x.codes.dtype.name, x.group] for name, x in scaled.items()}))
    if vocabulary:
        writer.add_string(_VOCABULARY_KEY, json.dumps(vocabulary))
    for name, weight in tensors.items():
        if weight.dtype.ggml is None:
            raise ModelError(f"GGUF cannot hold {name}, which is {weight.dtype}. Choose a type with --type.")
        kind: Any = weight.dtype.ggml  # the package's own list of types is shorter than ggml's
        writer.add_tensor_info(name, weight.shape, np.dtype(np.int8), weight.dtype.nbytes(weight.shape), kind)

    done, total = 0, sum(weight.dtype.nbytes(weight.shape) for weight in tensors.values())
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in tensors.values():
            writer.write_tensor_data(raw := stored_bytes(weight))
            release_pages(weight)
            done += raw.nbytes
            if progress:
                progress(done, total)
    finally:
        writer.close()
