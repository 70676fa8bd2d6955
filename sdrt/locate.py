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

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PREDICTIONS = {"eps": "epsilon", "v": "v_prediction"}


def open_checkpoint(
    model: str | os.PathLike[str],
    parts: Mapping[str, str | os.PathLike[str] | None] | None = None,
    prediction: str | None = None,
) -> Checkpoint:
    """`parts` are files or folders given apart, by their flag."""
    if prediction not in (None, *_PREDICTIONS):
        raise SettingError(f"prediction must be {' or '.join(_PREDICTIONS)}; got {prediction!r}")
    given = {flag: _read_replacement(flag, Path(os.path.expanduser(x))) for flag, x in (parts or {}).items() if x}
    return replace(_open_model(model), replacements=given, prediction=_PREDICTIONS.get(prediction or ""))


def _open_model(model: str | os.PathLike[str]) -> Checkpoint:
    """A file, a diffusers folder, a name from the catalogue or a hub repository, tried in that order."""
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return read_folder(path, path.resolve().name)
    if name and os.path.lexists(path):
        return _read_file(path)
    if card := catalogue.find_card(name):
        return replace(read_folder(hub.fetch(card.repository, card.variant), card.name), defaults=card.defaults)
    if isinstance(model, str) and _REPOSITORY.fullmatch(name) and not name.lower().endswith((*SUFFIXES, ".json")):
        return read_folder(hub.fetch(name), name.rpartition("/")[2])
    raise ModelError(
        f"there is no model {name!r}. Give a GGUF or safetensors file, a diffusers folder, a hub repository as "
        f"owner/name, or one of: {', '.join(card.name for card in catalogue.cards())}."
    )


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
