"""From whatever names a model to its checkpoint."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sdrt import catalogue
from sdrt.errors import ModelError, SettingError
from sdrt.weights import bundle, hub
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.files import open_tensors, read_json
from sdrt.weights.folders import read_folder, read_part
from sdrt.weights.named_files import SUFFIXES
from sdrt.weights.opened import recording_opened_files

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_IN_CACHE = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/(snapshots|blobs)/(?P<commit>[^/]+)")
_GENERIC_NAME = re.compile(r"(diffusion_pytorch_model|pytorch_model|model)([.-].*)?")
_PREDICTIONS = {"eps": "epsilon", "v": "v_prediction"}


def open_checkpoint(
    model: str | os.PathLike[str],
    parts: Mapping[str, str | os.PathLike[str] | None] | None = None,
    prediction: str | None = None,
) -> Checkpoint:
    """`parts` are files or folders given apart, by their flag."""
    if prediction not in (None, *_PREDICTIONS):
        raise SettingError(f"prediction must be {' or '.join(_PREDICTIONS)}; got {prediction!r}")
    with recording_opened_files() as files:
        given = {flag: _read_replacement(flag, Path(os.path.expanduser(x))) for flag, x in (parts or {}).items() if x}
        checkpoint = _open_model(model)
    return replace(checkpoint, replacements=given, prediction=_PREDICTIONS.get(prediction or ""), files=tuple(files))


def open_part(folder: Path) -> Checkpoint:
    """Open one network's own folder, such as model/text_encoder. As with a single file, its part is "unet"."""
    with recording_opened_files() as files:
        part = read_part("unet", folder)
    if not part.tensors:
        raise ModelError(f"{folder} holds no weights. Give a model's folder, one of its parts' folders, or a file.")
    return Checkpoint(folder.resolve().name, {"unet": part}, path=folder, files=tuple(files))


def _open_model(model: str | os.PathLike[str]) -> Checkpoint:
    """A file, a diffusers folder, a name from the catalogue or a hub repository, tried in that order."""
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _named_for_repository(read_folder(path, path.resolve().name), path)
    if name and os.path.lexists(path):
        return _named_for_repository(_read_file(path), path)
    if card := catalogue.find_card(name):
        checkpoint = read_folder(hub.fetch(card.repository, card.variant), card.name)
        return replace(checkpoint, defaults=card.defaults, repository=card.repository)
    if isinstance(model, str) and _REPOSITORY.fullmatch(name) and not name.lower().endswith((*SUFFIXES, ".json")):
        return replace(read_folder(hub.fetch(name), name.rpartition("/")[2]), repository=name)
    raise ModelError(
        f"there is no model {name!r}. Give a GGUF or safetensors file, a diffusers folder, a hub repository as "
        f"owner/name, or one of: {', '.join(card.name for card in catalogue.cards())}."
    )


def _named_for_repository(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """In the hub's cache, a folder is named by a commit and a part's file by its format, which tell nothing."""
    for spelling in (os.path.abspath(path), os.path.realpath(path)):
        if found := _IN_CACHE.search(Path(spelling).as_posix()):
            nameless = checkpoint.name == found["commit"] or _GENERIC_NAME.fullmatch(checkpoint.name)
            name = found["name"] if nameless else checkpoint.name
            return replace(checkpoint, name=name, repository=f"{found['owner']}/{found['name']}")
    return checkpoint


def _read_file(path: Path) -> Checkpoint:
    """Unless it is one of ours, all its tensors count as the denoiser's until a family sorts them."""
    file, config = open_tensors(path), path.with_name("config.json")
    if bundle.is_bundle(file):
        return replace(bundle.read_bundle(file), path=path)
    if "conv_in.weight" not in file.tensors or not config.exists():
        return Checkpoint(path.stem, {"unet": Part({}, file.tensors, file.metadata)}, path=path)
    # A network of diffusers', with its configuration where that library puts it.
    parts = {"unet": Part(read_json(config), file.tensors)}
    for folder in (path.parent, path.absolute().parent.parent / "scheduler"):
        if (folder / "scheduler_config.json").exists():
            parts.setdefault("scheduler", read_part("scheduler", folder))
    return Checkpoint(path.stem, parts, path=path)


def _read_replacement(flag: str, path: Path) -> Part:
    if not os.path.exists(path):
        raise ModelError(f"there is no file {path} for --{flag}. Check the path.")
    if flag == "tokenizer" or path.is_dir():
        part = read_part(flag, path)
    else:
        file = open_tensors(path)
        part = Part({}, file.tensors, file.metadata)
    if not part.config and not part.tensors:
        raise ModelError(f"{path} holds no weights for --{flag}. Give a file, or the part's own folder.")
    return part
