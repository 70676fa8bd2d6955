"""Finding a whole model in huggingface_hub's cache, with no request.

That cache has a folder for each repository. In it, snapshots/<commit> holds the files of one
version, and refs/<branch or tag> names a commit. sdrt adds sdrt/<commit>.json, the list of files, when
it has downloaded them all.

The library's own check wants every file that matches a pattern, while sdrt needs any one set of
weights for each part. Nor does the library look beyond the current version.
"""

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from sdrt.atomic import written_atomically
from sdrt.errors import ModelError, SettingError
from sdrt.weights.files import read_json
from sdrt.weights.folders import part_folders, read_index, whole_weights
from sdrt.weights.opened import unrecorded

MAIN = "main"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")


class _Access(NamedTuple):
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool


_access: ContextVar[_Access | None] = ContextVar("access", default=None)


@contextlib.contextmanager
def using(cache_dir: str | os.PathLike[str] | None, local_files_only: bool | None) -> Iterator[None]:
    """Set huggingface_hub's two options for a model and for all that it turns out to need."""
    token = _access.set(_Access(cache_dir, bool(local_files_only)))
    try:
        yield
    finally:
        _access.reset(token)


def is_local_only() -> bool:
    access = _access.get()
    return bool(access and access.local_files_only)


def cache_root() -> Path:
    from huggingface_hub import constants

    access = _access.get()
    return Path((access and access.cache_dir) or constants.HF_HUB_CACHE).expanduser().absolute()


def cache_folder(repository: str) -> Path:
    """Return a repository's folder in the cache, whether or not it exists."""
    return cache_root() / f"models--{repository.replace('/', '--')}"


def checked_revision(revision: object) -> str:
    """It becomes the name of a file in the cache."""
    if not isinstance(revision, str) or len(revision) > 200 or not _REVISION.fullmatch(revision):
        raise SettingError(f"revision must be a branch, a tag or a commit; got {revision!r:.80}")
    return revision


def commit_of(path: Path | None) -> str:
    """Return the commit whose snapshot this is, or nothing if it is none."""
    path = path and path.resolve()
    return path.name if path and path.parent.name == "snapshots" and _COMMIT.fullmatch(path.name) else ""


def cached_snapshot(repository: str, revision: str = MAIN) -> Path | None:
    """Return a revision's snapshot if it has all its files.

    If an update of main was left unfinished, return the snapshot before it.
    """
    folder = cache_folder(repository)
    refs = _read_refs(folder / "refs")
    commit = revision if _COMMIT.fullmatch(revision) else refs.get(revision)
    if not commit:
        return None
    current = folder / "snapshots" / commit
    if _is_whole(repository, current):
        return current
    if revision != MAIN or _file_list(current).exists():  # an older version would give other pictures
        return None
    older = [path for path in folder.glob("snapshots/*") if path.name not in refs.values()]  # not other branches
    for snapshot in sorted(older, key=lambda path: path.stat().st_mtime, reverse=True):
        if _is_whole(repository, snapshot) and not _was_pinned(snapshot):
            logging.getLogger("sdrt").warning(
                "the cache's newest version of %s is incomplete, so %s is used; --update downloads the newest",
                repository,
                snapshot.name[:7],
            )
            return snapshot
    return None


def make_current(snapshot: Path, names: Sequence[str], revision: str) -> None:
    """Note that a snapshot has all these files, and only then point the branch or tag at it."""
    with written_atomically(_file_list(snapshot)) as partial:
        partial.write_text(json.dumps({"files": list(names), "pinned": revision != MAIN}), "utf-8")
    if revision != snapshot.name:
        with written_atomically(snapshot.parents[1] / "refs" / revision) as partial:
            partial.write_text(snapshot.name, "utf-8")


def _was_pinned(snapshot: Path) -> bool:
    """Whether it was downloaded for another revision than main, for which it must then not stand in."""
    with unrecorded(), contextlib.suppress(ModelError):
        return bool(read_json(_file_list(snapshot)).get("pinned"))
    return False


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
            repository, revision=snapshot.name, cache_dir=cache_root(), allow_patterns=optional, local_files_only=True
        )
    except FileNotFoundError:
        return False
    return True
