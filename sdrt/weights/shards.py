"""Weights in several files: transformers' and diffusers' shards, and llama.cpp's split GGUFs."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights.mapped import DamagedFileError, TensorFile

_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\..+)")
_BARE_NAME = re.compile(r"[^/\0]+")
_LAYER_RECORDS = "_quantization_metadata"


def numbered_shards(name: str) -> list[str]:
    """List the whole set of a name like model-00001-of-00003.safetensors. Any other name is alone."""
    match = _NUMBERED.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def weight_map(index: Path, content: Mapping[str, Any]) -> dict[str, str]:
    """Return each tensor's file, from the content of an index of shards."""
    file_of = content.get("weight_map")
    if not isinstance(file_of, dict) or not file_of:
        raise ModelError(f"{index} is not an index of shards. Give the model's folder, or a GGUF or safetensors file.")
    for name in file_of.values():
        if not isinstance(name, str) or not _BARE_NAME.fullmatch(name):
            raise ModelError(f"{index} names a shard outside its folder, {name!r}. Download the model again.")
    return file_of


def require_shards(folder: Path, names: Sequence[str]) -> None:
    """Raise ModelError unless all these files are in the folder."""
    missing = [name for name in names if not (folder / name).exists()]
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(
            f"{folder} lacks {missing[0]}{others}, of the {len(names)} files that hold these weights. "
            "Download them all into that folder."
        )


def refuse_piece(path: Path) -> None:
    """Refuse a piece of a large file that was published cut up, and only makes sense end to end."""
    if match := re.fullmatch(r"(.+)\.part\d+of(\d+)", path.name):
        whole, count = match.groups()
        raise ModelError(f"{path} is one of {count} pieces of a file. Join them: cat {whole}.part* > {whole}")


def require_whole_gguf(file: TensorFile, files_found: int) -> None:
    """Refuse a split GGUF that lacks files. Its header counts them, whatever they are called now."""
    count = file.metadata.get("split.count")
    if isinstance(count, int) and count > files_found:
        raise ModelError(
            f"{file.path} is one of the {count} parts of a split GGUF. Put them all in one folder, with names that "
            f"end in -00001-of-{count:05}.gguf and so on."
        )


def joined_shards(path: Path, shards: Sequence[TensorFile], file_of: Mapping[str, str]) -> TensorFile:
    """Join the shards' tensors and headers. `file_of` is the index's weight map, if there is an index."""
    tensors: dict[str, Weight] = {}
    metadata: dict[str, Any] = {}
    for shard in shards:
        for name, weight in shard.tensors.items():
            if file_of.get(name, shard.path.name) != shard.path.name:  # the index prefers another's
                continue
            if name in tensors:
                raise ModelError(f"{shard.path} repeats {name!r}. Download all the shards from one version.")
            tensors[name] = weight
        metadata = shard.metadata | metadata
    for name, shard_name in file_of.items():
        if name not in tensors:
            raise DamagedFileError(
                path.parent / shard_name, f"lacks {name!r}, which its index promises. Download it again."
            )
    if _LAYER_RECORDS in metadata:
        metadata[_LAYER_RECORDS] = _joined_layer_records(shards)
    return TensorFile(path, f"sharded {shards[0].format}", metadata, tensors)


def _joined_layer_records(shards: Sequence[TensorFile]) -> str:
    """Join the headers' lists of quantised layers, since each may have only its own shard's."""
    layers: dict[str, Any] = {}
    for shard in shards:
        try:
            layers |= json.loads(shard.metadata.get(_LAYER_RECORDS, '{"layers": {}}'))["layers"]
        except (KeyError, RecursionError, TypeError, ValueError):
            raise DamagedFileError(shard.path, "is damaged at its header. Download it again.") from None
    return json.dumps({"layers": layers})
