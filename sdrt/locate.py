"""From whatever names a model to its checkpoint."""

import os
import re
from dataclasses import replace
from pathlib import Path

from sdrt import catalogue
from sdrt.errors import ModelError
from sdrt.weights import bundle, hub
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.files import open_tensors, read_json
from sdrt.weights.folders import read_folder

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".sft", ".ckpt", ".pt", ".bin", ".json")


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """`model` is a file, a diffusers folder, a name from the catalogue or a hub repository, tried in that order."""
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return read_folder(path, path.resolve().name)
    if name and os.path.lexists(path):
        return _read_file(path)
    if card := catalogue.find_card(name):
        return replace(read_folder(hub.fetch(card.repository), card.name), defaults=card.defaults)
    if isinstance(model, str) and _REPOSITORY.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
        return read_folder(hub.fetch(name), name.rpartition("/")[2])
    raise ModelError(
        f"there is no model {name!r}. Give a GGUF or safetensors file, a diffusers folder, a hub repository as "
        f"owner/name, or one of: {', '.join(card.name for card in catalogue.cards())}."
    )


def _read_file(path: Path) -> Checkpoint:
    file = open_tensors(path)
    if bundle.is_bundle(file):
        return bundle.read_bundle(file)
    # A lone network, with its configuration where diffusers would have put it.
    config, schedulers = path.with_name("config.json"), (path.parent, path.absolute().parent.parent / "scheduler")
    parts = {"unet": Part(read_json(config) if config.exists() else {}, file.tensors)}
    for settings in (folder / "scheduler_config.json" for folder in schedulers):
        if settings.exists():
            parts.setdefault("scheduler", Part(read_json(settings)))
    return Checkpoint(path.stem, parts)
