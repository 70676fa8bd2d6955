"""Opening a file of tensors, whatever its format, and saying what it is when it is none."""

import contextlib
import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight
from sdrt.weights import embeds_reader, gguf_reader, pickle_reader, safetensors_reader, shards
from sdrt.weights.comfy_quants import with_quantised_layers
from sdrt.weights.mapped import DamagedFileError, MappedFile, TensorFile
from sdrt.weights.opened import note_opened, unrecorded
from sdrt.weights.other_quants import refuse_other_layouts

_MAX_TEXT_BYTES = 100_000_000


class Weights(dict[str, Weight]):
    """A file's tensors by name. `metadata` is its header, which in llama.cpp's files includes the tokenizer."""

    def __init__(self, file: TensorFile) -> None:
        super().__init__(file.tensors)
        self.metadata = file.metadata


def load_weights(path: str | os.PathLike[str]) -> Weights:
    """Map the tensors of a GGUF, safetensors or PyTorch file, or of an index of shards.

    Any part of a split GGUF brings the others.
    """
    path = Path(path)
    file = None if _is_index(path) else read_tensors(MappedFile(path))
    if file is None or "split.count" in file.metadata:
        file = _open_with_shards(path)
    return Weights(_decode_quantised(file, {}))


def open_tensors(path: Path, quantization: Mapping[str, Any] | None = None) -> TensorFile:
    """Open weights that are to be run.

    One shard brings the others, and every quantised layer is decoded or refused.
    `quantization` is the `quantization_config` of the config.json that goes with them.
    """
    file = _decode_quantised(_open_with_shards(path), quantization or {})
    if not file.format.endswith("GGUF"):  # whose quantisations are types of their own
        refuse_other_layouts(file)
    return file


def files_of_weights(path: Path) -> list[Path]:
    """List the files that should hold the tensors, given an index, a numbered shard or a whole file."""
    if _is_index(path):
        names = sorted(set(shards.weight_map(path, read_json(path)).values()))
    else:
        names = shards.numbered_shards(path.name)
    return [path.parent / name for name in names]


def index_naming(shard: Path) -> Path | None:
    """Find an index beside a file that counts it among several shards, whatever they are called."""
    for index in sorted(shard.parent.glob("*.index*.json")):
        with unrecorded(), contextlib.suppress(ModelError):  # a broken index may be another model's
            files = files_of_weights(index)
            if shard in files and len(files) > 1:
                return index
    return None


def read_small_file(path: Path) -> bytes:
    """Read a configuration or a vocabulary whole, and count it among the model's files."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_TEXT_BYTES:
            raise ModelError(f"{path} is not a file of at most {_MAX_TEXT_BYTES:,} bytes. Download the model again.")
        note_opened(path, status, mapped=False)
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. Download the model's folder again.") from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from UTF-8, with or without a byte order mark, or from UTF-16."""
    try:
        content = json.loads(read_small_file(path))
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(path, f"is not valid JSON ({error}). Mend it or download it again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Mend it or download it again.")
    return content


def read_yaml_beside(path: Path) -> dict[str, Any]:
    """Read the <stem>.yaml that some single files come with. Empty if there is none."""
    for beside in (path.with_suffix(".yaml"), path.with_suffix(".yml")):
        if os.path.isfile(beside):
            import yaml

            try:
                content = yaml.safe_load(read_small_file(beside))
            except (RecursionError, ValueError, yaml.YAMLError) as error:
                cause = " ".join(str(error).split())
                raise ModelError(f"{beside} is not valid YAML ({cause:.120}). Mend it, or move it away.") from None
            return content if isinstance(content, dict) else {}
    return {}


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
    if start.startswith(embeds_reader.MAGIC):
        return embeds_reader.read_embeds(file)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`.")
    if text.startswith(b"<"):
        raise DamagedFileError(path, "is a web page, not a model. Download it again, logging in if the site asks.")
    raise DamagedFileError(
        path, "is neither GGUF nor safetensors. Check that it is a model file, or download it again."
    )


def _open_with_shards(path: Path) -> TensorFile:
    """Open all the files that `path` stands for, as one."""
    shards.refuse_piece(path)
    weight_map = shards.weight_map(path, read_json(path)) if _is_index(path) else {}
    paths = files_of_weights(path)
    if paths == [path]:
        file = read_tensors(MappedFile(path))
    else:
        shards.require_shards(path.parent, [shard.name for shard in paths])
        shard_files = [read_tensors(MappedFile(shard)) for shard in paths]
        file = shards.joined_shards(path, shard_files, weight_map)
    shards.require_whole_gguf(file, len(paths))
    return file


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith(".json")


def _decode_quantised(file: TensorFile, quantization: Mapping[str, Any]) -> TensorFile:
    if file.format.endswith("safetensors"):
        return with_quantised_layers(file, quantization)
    return file
