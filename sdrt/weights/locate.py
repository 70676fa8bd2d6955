"""From whatever names a model to its checkpoint."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sdrt.errors import ModelError, SettingError
from sdrt.weights import bundle, catalogue, hub
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.files import index_naming, open_tensors, read_json, read_yaml_beside
from sdrt.weights.folders import read_folder, read_part
from sdrt.weights.hub_cache import MAIN, cache_folder, checked_revision
from sdrt.weights.named_files import SUFFIXES
from sdrt.weights.opened import recording_opened_files

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PREFIX = "hf://"
_FILE_SUFFIXES = (*SUFFIXES, ".json")
_IN_CACHE = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/(snapshots|blobs)/(?P<commit>[^/]+)")
_GENERIC_NAME = re.compile(r"(diffusion_pytorch_model|pytorch_model|model)([.-].*)?")
_PREDICTIONS = {"eps": "epsilon", "v": "v_prediction", **dict.fromkeys(["sd3_flow", "flux_flow", "flux2_flow"], "flow")}


def open_checkpoint(
    model: str | os.PathLike[str],
    parts: Mapping[str, str | os.PathLike[str] | None] | None = None,
    prediction: str | None = None,
    update: bool = False,
    revision: str | None = None,
) -> Checkpoint:
    """`parts` are files or folders given apart, by their flag. `update` asks the hub for the model's newest version."""
    if prediction not in (None, *_PREDICTIONS):
        raise SettingError(
            f"prediction must be eps or v, or for a flow model sd3_flow, flux_flow or flux2_flow; got {prediction!r}"
        )
    with recording_opened_files() as files:
        given = {flag: read_apart(flag, Path(os.path.expanduser(x))) for flag, x in (parts or {}).items() if x}
        checkpoint = _open_model(model, update, revision)
    return replace(checkpoint, replacements=given, prediction=_PREDICTIONS.get(prediction or ""), files=tuple(files))


def open_part(folder: Path) -> Checkpoint:
    """Open one network's own folder, such as model/text_encoder. As with a single file, its part is "unet"."""
    with recording_opened_files() as files:
        part = read_part("unet", folder)
    if not part.tensors:
        raise ModelError(f"{folder} holds no weights. Give a model's folder, one of its parts' folders, or a file.")
    return Checkpoint(folder.resolve().name, {"unet": part}, path=folder, files=tuple(files))


def _open_model(model: str | os.PathLike[str], update: bool, revision: str | None) -> Checkpoint:
    """A file, a diffusers folder, a name from the catalogue or a hub repository, tried in that order."""
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if name and os.path.lexists(path):
        if update or revision:
            flag = "--update" if update else "--revision"
            raise SettingError(f"{name} is a path here, and {flag} is for the hub's models. Give its owner/name.")
        checkpoint = read_folder(path, path.resolve().name) if os.path.isdir(path) else _read_file(path)
        return _named_for_repository(checkpoint, path)
    repository = name.removeprefix(_HUB_PREFIX)
    revision = MAIN if revision is None else checked_revision(revision)
    if card := catalogue.find_card(repository):
        checkpoint = hub.read_repository(card.repository, card.name, card.variant, update, revision)
        return replace(checkpoint, defaults=card.defaults)
    nearest = _nearest_path(path)
    if not isinstance(model, str) or not _REPOSITORY.fullmatch(repository) or name.lower().endswith(_FILE_SUFFIXES):
        names = [card.name for card in catalogue.cards()]
        similar = nearest or next(iter(difflib.get_close_matches(name.lower(), names)), None)
        raise ModelError(
            f"there is no model {name!r}.{_suggestion(similar)} Give a GGUF or safetensors file, a diffusers folder, "
            f"a hub repository as owner/name, or one of: {', '.join(names)}."
        )
    # A mistyped path must not reach the hub, with the user's token.
    looks_local = nearest or os.path.isdir(path.parent) or os.path.islink(path.parent)
    if looks_local and repository == name and not cache_folder(repository).is_dir():
        raise ModelError(
            f"there is no file or folder {name!r}.{_suggestion(nearest)} "
            f"For the hub's repository of that name, give {_HUB_PREFIX}{name}."
        )
    return hub.read_repository(repository, repository.rpartition("/")[2], update=update, revision=revision)


def _nearest_path(path: Path) -> Path | None:
    """Find a path that exists and is spelt nearly like this one, folder by folder."""
    found = Path()
    for wanted in path.parts:
        if os.path.exists(found / wanted):
            found /= wanted
            continue
        try:
            entries = os.listdir(found)
        except OSError:
            return None
        spellings = {Path(entry).stem.lower(): entry for entry in entries} | {entry.lower(): entry for entry in entries}
        if not (similar := difflib.get_close_matches(wanted.lower(), spellings, n=1)):
            return None
        found /= spellings[similar[0]]
    return found if path.parts else None


def _suggestion(similar: Path | str | None) -> str:
    return f" Did you mean {similar}?" if similar else ""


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
    file = open_tensors(index_naming(path) or path)
    config = path.with_name("config.json")
    if bundle.is_bundle(file):
        return replace(bundle.read_bundle(file), path=path, converted=True)
    if "conv_in.weight" not in file.tensors or not config.exists():
        parts = {"unet": Part({}, file.tensors, file.metadata)}
        return Checkpoint(path.stem, parts, path=path, yaml=read_yaml_beside(path))
    # A network of diffusers', with its configuration where that library puts it.
    parts = {"unet": Part(read_json(config), file.tensors)}
    for folder in (path.parent, path.absolute().parent.parent / "scheduler"):
        if (folder / "scheduler_config.json").exists():
            parts.setdefault("scheduler", read_part("scheduler", folder))
    return Checkpoint(path.stem, parts, path=path)


def read_apart(flag: str, path: Path) -> Part:
    """Read one network, or a vocabulary, from the file or the folder that a flag names."""
    if not os.path.exists(path):
        raise ModelError(f"there is no file {path} for --{flag}.{_suggestion(_nearest_path(path))} Check the path.")
    if flag == "tokenizer" or path.is_dir():
        part = read_part(flag, path)
    else:
        file = open_tensors(index_naming(path) or path)
        part = bundle.read_part(file, flag) if bundle.is_bundle(file) else Part({}, file.tensors, file.metadata)
    if not part.config and not part.tensors:
        raise ModelError(f"{path} holds no weights for --{flag}. Give a file, or the part's own folder.")
    return part
