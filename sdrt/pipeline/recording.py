"""What a picture records of the files that made it: their names, and never the user's paths."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdrt.weights import catalogue

FOLDERS = ("lora_model_dir", "embd_dir")
PARTS = ("vae", "clip_l", "clip_g", "t5xxl", "llm", "tokenizer")

_OPTIONS = ("prediction", "type", "attention")


def load_arguments(model: str | os.PathLike[str], repository: str, given: Mapping[str, Any]) -> dict[str, str]:
    """Pick the arguments of `sdrt.load` that have a bearing on the picture, with a name for each path.

    `repository` is the hub's name for where the model came from, if it is known.
    """
    recorded = {"model": _model_name(model, repository)}
    recorded |= {name: name_of(given[name]) for name in PARTS if given.get(name)}
    return recorded | {name: str(given[name]) for name in _OPTIONS if given.get(name)}


def name_of(path: str | os.PathLike[str]) -> str:
    """The last part of a path. The home folder's would be the user's own name, so it is `~`."""
    absolute = _absolute(path)
    return "~" if absolute == _absolute("~") else absolute.name


def folder_name(path: str | os.PathLike[str]) -> str:
    """As `name_of`, but the working folder is `.`, so that a command made from the record runs where it ran."""
    return "." if _absolute(path) == Path.cwd() else name_of(path)


def _model_name(model: str | os.PathLike[str], repository: str) -> str:
    path = _absolute(model)
    if not os.path.lexists(path):  # a name from the catalogue or the hub
        return os.fspath(model)
    if repository and path.resolve().parent.name == "snapshots":  # all of it, in the hub's cache
        return repository
    name = name_of(path)
    return f"./{name}" if catalogue.find_card(name) else name  # or the catalogue's model would stand in for it


def _absolute(path: str | os.PathLike[str]) -> Path:
    """Links are not followed: the name that the user knows is the link's."""
    return Path(os.path.abspath(os.path.expanduser(path)))
