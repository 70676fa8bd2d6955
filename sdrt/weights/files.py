"""Opening a file of tensors, whatever its format, and saying what it is when it is none."""

import json
import os
import re
import stat
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights import gguf_reader, pickle_reader, safetensors_reader
from sdrt.weights.comfy_quants import with_quantised_layers
from sdrt.weights.mapped import MappedFile, TensorFile
from sdrt.weights.opened import note_opened

_MAX_TEXT = 100_000_000


def load_weights(path: str | os.PathLike[str]) -> dict[str, Weight]:
    """The tensors of a GGUF, safetensors or PyTorch file, or of an index of shards, by name and mapped."""
    return open_tensors(Path(path)).tensors


def open_tensors(path: Path) -> TensorFile:
    file = _open_shards(path) if path.name.lower().endswith(".json") else read_tensors(MappedFile(path))
    return with_quantised_layers(file) if file.format.endswith("safetensors") else file


def read_small_file(path: Path) -> bytes:
    """Read a configuration or a vocabulary whole, and count it among the model's files."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_TEXT:
            raise ModelError(f"{path} is not a file of at most {_MAX_TEXT:,} bytes. Download the model again.")
        note_opened(path, status, mapped=False)
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. Download the model's folder again.") from None


def read_json(path: Path) -> dict[str, Any]:
    """Takes UTF-8, with or without a byte order mark, and UTF-16."""
    try:
        content = json.loads(read_small_file(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Mend it or download it again.")
    return content


def read_tensors(file: MappedFile) -> TensorFile:
    """Read one file's tensors as they are stored, telling its format from its first bytes."""
    path = file.path
    start = file.data[:256]
    if start.startswith(gguf_reader.MAGIC) or gguf_reader.MAGIC.startswith(start):
        return gguf_reader.read_gguf(file)
    if safetensors_reader.looks_like_safetensors(start):
        return safetensors_reader.read_safetensors(file)
    if start.startswith(pickle_reader.MAGIC):
        return pickle_reader.read_pickled(file)
    words = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if words.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`.")
    if words.startswith(b"<"):
        raise ModelError(f"{path} is a web page, not a model. Download it again, logging in if the site asks.")
    if start.startswith(b"\x80"):
        raise ModelError(
            f"{path} is pickled in PyTorch's format from before 1.6, which sdrt does not read. Get the "
            ".safetensors version, or convert it with safetensors.torch.save_file(torch.load(path, weights_only=True))."
        )
    raise ModelError(f"{path} is neither GGUF nor safetensors. Check that it is a model file, or download it again.")


def _open_shards(index: Path) -> TensorFile:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict):
        raise ModelError(f"{index} is not an index of shards. Give the model's folder, or a GGUF or safetensors file.")
    if strays := [name for name in homes.values() if not isinstance(name, str) or not re.fullmatch(r"[^/\0]+", name)]:
        raise ModelError(f"{index} names a shard outside its folder, {strays[0]!r}. Download the model again.")
    shards = {name: read_tensors(MappedFile(index.parent / name)).tensors for name in dict.fromkeys(homes.values())}
    if lost := [name for name, shard in homes.items() if name not in shards[shard]]:
        raise ModelError(
            f"{index.parent / homes[lost[0]]} lacks {lost[0]!r}, which its index promises. Download it again."
        )
    return TensorFile(index, "sharded safetensors", {}, {name: shards[shard][name] for name, shard in homes.items()})
