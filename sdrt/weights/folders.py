"""Reading the folders that diffusers saves."""

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.files import files_of_weights, open_tensors, read_json
from sdrt.weights.mapped import DamagedFileError
from sdrt.weights.other_quants import checked_quantization_config
from sdrt.weights.vocabularies import read_vocabulary

INDEX = "model_index.json"
_INDEXES = (INDEX, "modular_model_index.json")
# The parts that are read, which leaves out the safety checker.
PARTS = re.compile(
    r"unet|vae|vqvae|scheduler|processor|text_conditioner|t5_tokenizer|(transformer|text_encoder|tokenizer)(_\d)?"
)
_DENOISERS = ("unet", "transformer", "transformer_2")
_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
_NAMINGS = (
    "{stem}.{suffix}.index{variant}.json",
    "{stem}.{suffix}{variant}.index.json",
    "{stem}{variant}.{suffix}",
    "{stem}{variant}-00001-of-N.{suffix}",  # shards without their index
    "{stem}{variant}.{suffix}-00001-of-N.{suffix}",
)
# Every token is a byte, a byte that ends a word, a special token or the result of a merge.
_MOST_UNMERGED_TOKENS = 1024


def index_among(names: Collection[str]) -> str | None:
    """Pick a model's index from the names in its top folder."""
    return next((name for name in _INDEXES if name in names), None)


def read_index(folder: Path) -> dict[str, Any] | None:
    name = index_among(_names_in(folder))
    return read_json(folder / name) if name else None


def is_part_folder(folder: Path) -> bool:
    """Whether it holds one network, as model/text_encoder does, and not a whole model."""
    return os.path.exists(folder / "config.json") and read_index(folder) is None


def weights_among(names: Collection[str], variants: Sequence[str] = ("", "fp16", "bf16")) -> list[str]:
    """Pick from a part's file names those that each open a set of weights.

    Safetensors come first, and within a format, the earlier of `variants`.
    """
    present = {re.sub(r"(?<=-00001-of-)\d{5}", "N", name): name for name in sorted(names)}
    candidates = []
    for suffix, variant, stem, naming in itertools.product(("safetensors", "bin"), variants, _STEMS, _NAMINGS):
        dotted_variant = f".{variant}" if variant else ""
        name = naming.format(stem=stem, variant=dotted_variant, suffix=suffix)
        if name in present and present[name] not in candidates:
            candidates.append(present[name])
    return candidates


def whole_weights(folder: Path) -> Path | None:
    """Find the first set of weights in a part's folder that has all its files."""
    for name in weights_among(_names_in(folder)):
        if all(file.exists() for file in files_of_weights(folder / name)):
            return folder / name
    return None


def part_folders(folder: Path, index: Mapping[str, Any]) -> dict[str, Path]:
    """Say where each part that model_index.json lists should be."""
    listed = [
        key for key, value in index.items() if PARTS.fullmatch(key) and isinstance(value, list) and any(value[:2])
    ]
    # The oldest pipelines keep all their files in one folder.
    side_by_side = (folder / "config.json").exists() and not any((folder / key).is_dir() for key in listed)
    places = {key: folder if side_by_side else folder / key for key in listed}
    if processor := places.pop("processor", None):  # a vision-language model's, which holds its tokenizer
        places.setdefault("tokenizer", processor)
    return places


def read_folder(folder: Path, name: str) -> Checkpoint:
    """Read a diffusers folder. A part other than the denoiser may be absent, to be given apart."""
    index = read_index(folder)
    if index is None:
        raise ModelError(f"{folder} is not a diffusers folder: it has no {INDEX}. Give that folder, or a model file.")
    places = part_folders(folder, index)
    for key in _DENOISERS:
        if key in places and not weights_among(_names_in(places[key])):
            raise ModelError(
                f"{folder} is incomplete: its {key} has no weights in safetensors or PyTorch's format. "
                "Finish its download."
            )
    parts = {key: read_part(key, place) for key, place in places.items() if key == "scheduler" or place.is_dir()}
    return Checkpoint(name, parts, path=folder, index=index)


def read_part(name: str, folder: Path) -> Part:
    """Read one part's configuration and weights. It is empty if the folder has no weights."""
    if name == "scheduler":
        return Part(read_json(folder / "scheduler_config.json"))
    if "tokenizer" in name:
        return _read_tokenizer(folder)
    candidates = weights_among(_names_in(folder))
    if not candidates:
        return Part()
    config = read_json(folder / "config.json")
    quantization = checked_quantization_config(folder, config.pop("quantization_config", None))
    weights = whole_weights(folder) or folder / candidates[0]  # opening that one will name what it lacks
    return Part(config, open_tensors(weights, quantization).tensors)


def _read_tokenizer(path: Path) -> Part:
    """Read a vocabulary, and check its merges.txt against it, since one cut short still parses."""
    vocabulary = read_vocabulary(path)
    if (path / "merges.txt").exists() and not (path / "tokenizer.json").exists():
        unmerged = len(vocabulary["vocab"]) - len(vocabulary["merges"]) - len(vocabulary["added"])
        if unmerged > _MOST_UNMERGED_TOKENS:
            raise DamagedFileError(path / "merges.txt", "is too short for its vocab.json. Download it again.")
    return Part(vocabulary)


def _names_in(folder: Path) -> list[str]:
    """List a folder, without the links to nothing that a cleaned cache leaves."""
    if not folder.is_dir():
        return []
    return [path.name for path in folder.iterdir() if path.exists()]
