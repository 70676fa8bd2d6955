"""Finding a whole model in huggingface_hub's cache, with no request.

That cache has a folder for each repository. In it, snapshots/<commit> holds the files of one
version, and refs/main names the current one. sdrt adds sdrt/<commit>.json, the list of files, when
it has downloaded them all.

The library's own check wants every file that matches a pattern, while sdrt needs any one set of
weights for each part. Nor does the library look beyond the current version.
"""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from sdrt.atomic import written_atomically
from sdrt.errors import ModelError
from sdrt.weights.files import read_json
from sdrt.weights.folders import part_folders, read_index, whole_weights
from sdrt.weights.opened import unrecorded


def cache_folder(repository: str) -> Path:
    """Return a repository's folder in the cache, whether or not it exists."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"


def cached_snapshot(repository: str) -> Path | None:
    """Return the current snapshot if it has all its files.

    If an update was left unfinished, return the snapshot before it.
    """
    folder = cache_folder(repository)
    refs = _read_refs(folder / "refs")
    commit = refs.get("main")
    if not commit:
        return None
    current = folder / "snapshots" / commit
    if _is_whole(repository, current):
        return current
    if _file_list(current).exists():  # it was whole once, and an older version would give other pictures
        return None
    older = [path for path in folder.glob("snapshots/*") if path.name not in refs.values()]  # not other branches
    for snapshot in sorted(older, key=lambda path: path.stat().st_mtime, reverse=True):
        if _is_whole(repository, snapshot):
            logging.getLogger("sdrt").warning(
                "the cache's newest version of %s is incomplete, so %s is used; --update downloads the newest",
                repository,
                snapshot.name[:7],
            )
            return snapshot
    return None


def make_current(snapshot: Path, names: Sequence[str]) -> None:
    """Note that a snapshot has all these files, and only then point refs/main at it."""
    with written_atomically(_file_list(snapshot)) as partial:
        partial.write_text(json.dumps({"files": list(names)}), "utf-8")
    with written_atomically(snapshot.parents[1] / "refs" / "main") as partial:
        partial.write_text(snapshot.name, "utf-8")


def _read_refs(folder: Path) -> dict[str, str]:
    """Read the commit of each branch and tag."""
    refs = {}
    for path in folder.rglob("*"):
        if path.is_file():
            refs[path.relative_to(folder).as_posix()] = path.read_text("utf-8", "replace").strip()
    return refs


def _file_list(snapshot: Path) -> Path:
    return snapshot.parents[1] / "sdrt" / f"{snapshot.name}.json"


def _is_whole(repository: str, snapshot: Path) -> bool:
    """Say whether every file is there. Reading them will show whether one is damaged."""
    with unrecorded():
        try:
            names = read_json(_file_list(snapshot))["files"]
        except (KeyError, ModelError):  # another program filled it
            return _has_every_part(snapshot) and _has_tokenizer_settings(repository, snapshot)
    return all((snapshot / name).exists() for name in names)


def _has_every_part(snapshot: Path) -> bool:
    index = read_index(snapshot)
    if index is None:
        return False
    places = part_folders(snapshot, index)
    return all(_has_part(name, place) for name, place in places.items())


def _has_part(name: str, folder: Path) -> bool:
    def has(*names: str) -> bool:
        return all((folder / name).exists() for name in names)

    if name == "scheduler":
        return has("scheduler_config.json")
    if "tokenizer" in name:
        return has("tokenizer_config.json") and (has("tokenizer.json") or has("vocab.json", "merges.txt"))
    return has("config.json") and whole_weights(folder) is not None


def _has_tokenizer_settings(repository: str, snapshot: Path) -> bool:
    """Say whether the tokenizers' optional files are there. Without them, the padding would differ.

    Only the library's cached listing of the repository knows whether there should be any.
    """
    import huggingface_hub

    optional = ["tokenizer*/special_tokens_map.json", "tokenizer*/added_tokens.json"]
    try:
        huggingface_hub.snapshot_download(
            repository, revision=snapshot.name, allow_patterns=optional, local_files_only=True
        )
    except FileNotFoundError:
        return False
    return True
