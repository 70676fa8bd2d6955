"""Weights that are split over several files: transformers' and diffusers' shards, and llama.cpp's split GGUFs."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights.mapped import DamagedFileError, TensorFile

_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\..+)")
_LAYER_RECORDS = "_quantization_metadata"


def numbered_shards(name: str) -> list[str]:
    """List all the files of the set that a name such as model-00001-of-00003.safetensors is in. Any other is alone."""
    found = _NUMBERED.fullmatch(name)
    if not found or not 1 <= int(found["number"]) <= int(found["count"]):
        return [name]
    numbers = range(1, int(found["count"]) + 1)
    return [f"{found['stem']}-{number:05}-of-{found['count']}{found['suffix']}" for number in numbers]


def weight_map(index: Path, content: Mapping[str, Any]) -> dict[str, str]:
    """Return each tensor's file, from the content of an index of shards."""
    homes = content.get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise ModelError(f"{index} is not an index of shards. Give the model's folder, or a GGUF or safetensors file.")
    if strays := [name for name in homes.values() if not isinstance(name, str) or not re.fullmatch(r"[^/\0]+", name)]:
        raise ModelError(f"{index} names a shard outside its folder, {strays[0]!r}. Download the model again.")
    return homes


def require_shards(folder: Path, names: Sequence[str]) -> None:
    if missing := [name for name in names if not (folder / name).exists()]:
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise ModelError(
            f"{folder} lacks {missing[0]}{others}, of the {len(names)} files that hold these weights. "
            "Download them all into that folder."
        )


def refuse_piece(path: Path) -> None:
    """Some large files are published cut into pieces, which only make sense end to end."""
    if found := re.fullmatch(r"(.+)\.part\d+of(\d+)", path.name):
        raise ModelError(f"{path} is one of {found[2]} pieces of a file. Join them: cat {found[1]}.part* > {found[1]}")


def require_whole_gguf(file: TensorFile, files_found: int) -> None:
    """A split GGUF says in its header how many files it has, whatever they have been renamed to."""
    count = file.metadata.get("split.count")
    if isinstance(count, int) and count > files_found:
        raise ModelError(
            f"{file.path} is one of the {count} parts of a split GGUF. Put them all in one folder, with names that "
            f"end in -00001-of-{count:05}.gguf and so on."
        )


def joined_shards(path: Path, shards: Sequence[TensorFile], homes: Mapping[str, str]) -> TensorFile:
    """Join the shards' tensors and headers. `homes` is the index's weight map, if there is an index."""
    tensors: dict[str, Weight] = {}
    metadata: dict[str, Any] = {}
    for shard in shards:
        for name, weight in shard.tensors.items():
            if homes.get(name, shard.path.name) != shard.path.name:
                continue
            if name in tensors:
                raise ModelError(f"{shard.path} repeats {name!r}. Download all the shards from one version.")
            tensors[name] = weight
        metadata = shard.metadata | metadata
    if lost := [name for name in homes if name not in tensors]:
        shard_path = path.parent / homes[lost[0]]
        raise DamagedFileError(shard_path, f"lacks {lost[0]!r}, which its index promises. Download it again.")
    if _LAYER_RECORDS in metadata:
        metadata[_LAYER_RECORDS] = _joined_layer_records(shards)
    return TensorFile(path, f"sharded {shards[0].format}", metadata, tensors)


def _joined_layer_records(shards: Sequence[TensorFile]) -> str:
    """Each header may list only its own shard's quantised layers."""
    layers: dict[str, Any] = {}
    for shard in shards:
        try:
            layers |= json.loads(shard.metadata.get(_LAYER_RECORDS, '{"layers": {}}'))["layers"]
        except (KeyError, RecursionError, TypeError, ValueError):
            raise DamagedFileError(shard.path, "is damaged at its header. Download it again.") from None
    return json.dumps({"layers": layers})
