"""What a picture records of how it was made. It has the names of files, and never the user's paths."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sdrt.declarations.checking import is_off
from sdrt.declarations.parts import MODEL_FILES, MODEL_OPTIONS, PARTS
from sdrt.declarations.settings import Settings
from sdrt.weights import catalogue, hub_cache
from sdrt.weights.checkpoint import Checkpoint

UNRECORDED = ("latents", "prompt_embeds", "negative_prompt_embeds", "callback")  # a record only says that it had these


def load_arguments(model: str | os.PathLike[str], checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, str]:
    """Pick the arguments of `sdrt.load` that have a bearing on the picture, with a name for each path."""
    recorded = {"model": model_name(model, checkpoint.repository)}
    if checkpoint.repository and (commit := hub_cache.commit_of(checkpoint.path)):
        recorded["revision"] = commit
    for name in PARTS | MODEL_OPTIONS:
        if given.get(name):
            recorded[name] = name_of(given[name]) if name in MODEL_FILES else str(given[name])
    return recorded


def settings_arguments(
    settings: Settings, given: Mapping[str, Any], defaults: Mapping[str, Any], idle: Collection[str]
) -> dict[str, Any]:
    """Pick the settings that have a bearing on the picture. A record always has both prompts, if only empty ones."""
    left_out = {"batch_count", "control_model", *idle} - {"prompt", "negative_prompt"}
    if settings.prompt_syntax == defaults.get("prompt_syntax", Settings.prompt_syntax):
        left_out.add("prompt_syntax")
    if "guidance" not in defaults and "guidance" not in given:
        left_out.add("guidance")
    kept = {name: value for name, value in vars(settings).items() if name not in left_out and not is_off(name, value)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in kept.items()}


def name_of(path: str | os.PathLike[str]) -> str:
    """Return the last part of a path. The home folder's would be the user's own name, so it is `~`."""
    absolute = _absolute(path)
    return "~" if absolute == _absolute("~") else absolute.name


def folder_name(path: str | os.PathLike[str]) -> str:
    """As `name_of`, but the working folder is `.`, so that a command made from the record runs where it ran."""
    return "." if _absolute(path) == Path.cwd() else name_of(path)


def model_name(model: str | os.PathLike[str], repository: str) -> str:
    """Name a model so that `sdrt.load` finds it again wherever that is possible."""
    path = _absolute(model)
    if not os.path.lexists(path):  # a name from the catalogue or the hub
        return os.fspath(model)
    if repository and path.resolve().parent.name == "snapshots":  # all of it, in the hub's cache
        return repository
    name = name_of(path)
    return f"./{name}" if catalogue.find_card(name) else name  # or the catalogue's model would stand in for it


def _absolute(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute. Links are not followed: the name that the user knows is the link's."""
    return Path(os.path.abspath(os.path.expanduser(path)))
