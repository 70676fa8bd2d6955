"""Reading the folders that diffusers saves."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from sdrt.errors import ModelError
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.files import open_tensors, read_json
from sdrt.weights.vocabularies import read_vocabulary

INDEX = "model_index.json"
_STEMS = ("diffusion_pytorch_model", "model")
_PARTS = re.compile(r"unet|transformer|vae|vqvae|scheduler|(text_encoder|tokenizer)(_\d)?")  # not the safety checker


def weights_among(names: Iterable[str], variant: str = "") -> str | None:
    """The file to open, of those in one part's folder: `variant`, the full weights, 16-bit ones, then PyTorch's."""
    variants = [f".{variant}" if variant else "", "", ".fp16", ".bf16"]
    forms = ("{}.safetensors.index{}.json", "{}{}.safetensors")
    wanted = [form.format(stem, each) for each in variants for stem in _STEMS for form in forms]
    present = set(names)
    return next(
        (name for name in (*wanted, "diffusion_pytorch_model.bin", "pytorch_model.bin") if name in present), None
    )


def files_to_fetch(paths: Iterable[str], variant: str = "") -> list[str]:
    """Of a repository's files, the configuration and one set of weights for each part."""
    folders: dict[PurePosixPath, list[str]] = {}
    for path in map(PurePosixPath, paths):
        if len(path.parts) == 1 or _PARTS.fullmatch(str(path.parent)):
            folders.setdefault(path.parent, []).append(path.name)
    wanted = []
    for folder, names in folders.items():
        # The top folder of a newer repository may hold a second copy of everything.
        chosen = (weights_among(names, variant) if folder.name or len(folders) == 1 else None) or ""
        stem, index, kind = chosen.removesuffix(".json").partition(".safetensors.index")
        shards = [x for x in names if index and x.startswith(f"{stem}{kind}-") and x.endswith(".safetensors")]
        settings = [name for name in names if name.endswith((".json", "merges.txt")) and ".index." not in name]
        wanted += [str(folder / name) for name in (*settings, *shards, chosen) if name]
    return wanted


def read_folder(folder: Path, name: str) -> Checkpoint:
    if not (folder / INDEX).exists():
        raise ModelError(f"{folder} is not a diffusers folder: it has no {INDEX}. Give that folder, or a model file.")
    index = read_json(folder / INDEX)
    listed = [key for key, x in index.items() if _PARTS.fullmatch(key) and isinstance(x, list) and any(x)]
    if not any((folder / key).is_dir() for key in listed):  # the oldest pipelines keep their parts side by side
        return Checkpoint(name, {key: read_part(key, folder) for key in listed}, path=folder, index=index)
    present = [key for key in listed if key == "scheduler" or (folder / key).is_dir()]
    return Checkpoint(name, {key: read_part(key, folder / key) for key in present}, path=folder, index=index)


def read_part(name: str, folder: Path) -> Part:
    if name == "scheduler":
        return Part(read_json(folder / "scheduler_config.json"))
    if name.startswith("tokenizer"):
        return Part(read_vocabulary(folder))
    if chosen := weights_among(path.name for path in folder.iterdir()):
        return Part(read_json(folder / "config.json"), open_tensors(folder / chosen).tensors)
    return Part()
