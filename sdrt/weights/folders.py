"""Reading the folders that diffusers saves."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from sdrt.errors import ModelError
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.files import open_tensors, read_json

INDEX = "model_index.json"
_STEMS = ("diffusion_pytorch_model", "model")
# In order of preference: the full weights before a 16-bit variant, and an index before its shards.
_WEIGHT_FILES = [
    name
    for variant in ("", ".fp16", ".bf16")
    for stem in _STEMS
    for name in (f"{stem}.safetensors.index{variant}.json", f"{stem}{variant}.safetensors")
]


def weights_among(names: Iterable[str]) -> str | None:
    """The file to open, of those in one part's folder."""
    present = set(names)
    return next((name for name in _WEIGHT_FILES if name in present), None)


def files_to_fetch(paths: Iterable[str]) -> list[str]:
    """Of a repository's files, the configuration and one set of weights for each part."""
    folders: dict[PurePosixPath, list[str]] = {}
    for path in map(PurePosixPath, paths):
        folders.setdefault(path.parent, []).append(path.name)
    wanted = []
    for folder, names in folders.items():
        chosen = weights_among(names) or ""
        stem, index, variant = chosen.removesuffix(".json").partition(".safetensors.index")
        shards = [
            name for name in names if index and name.startswith(f"{stem}{variant}-") and name.endswith(".safetensors")
        ]
        settings = [name for name in names if name.endswith(".json") and ".index." not in name]
        wanted += [str(folder / name) for name in (*settings, *shards, chosen) if name]
    return wanted


def read_folder(folder: Path, name: str) -> Checkpoint:
    if not (folder / INDEX).exists():
        raise ModelError(f"{folder} is not a diffusers folder: it has no {INDEX}. Give that folder, or a model file.")
    listed = [key for key, value in read_json(folder / INDEX).items() if isinstance(value, list) and any(value)]
    # The oldest pipelines keep their few parts side by side in the top folder.
    homes = {key: folder / key if (folder / key).is_dir() else folder for key in listed if Path(key).name == key}
    return Checkpoint(name, {key: _read_part(key, home) for key, home in homes.items()})


def _read_part(name: str, folder: Path) -> Part:
    if name == "scheduler":
        return Part(read_json(folder / "scheduler_config.json"))
    present = [path.name for path in folder.iterdir()]
    if "config.json" not in present:
        return Part()
    if chosen := weights_among(present):
        return Part(read_json(folder / "config.json"), open_tensors(folder / chosen).tensors)
    raise ModelError(
        f"{folder} has no safetensors weights for the {name}. Download them; sdrt does not open .bin files."
    )
