"""Downloading from the Hugging Face hub, into huggingface_hub's own cache."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from sdrt.cancelling import raise_if_cancelled
from sdrt.errors import ModelError
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.files import files_of_weights
from sdrt.weights.folders import INDEX, PARTS, index_among, read_folder, weights_among, whole_weights
from sdrt.weights.hub_cache import MAIN, cache_folder, cache_root, cached_snapshot, make_current
from sdrt.weights.hub_errors import MAKE_ROOM, explaining_download
from sdrt.weights.mapped import DamagedFileError
from sdrt.weights.opened import unrecorded
from sdrt.weights.vocabularies import read_vocabulary

_T = TypeVar("_T")
_TIMEOUT = 10  # seconds of silence, while asking what there is to download
_SETTINGS = (".json", "merges.txt")
_log = logging.getLogger("sdrt")


@dataclass(frozen=True)
class _Version:
    """One commit of a repository."""

    repository: str
    commit: str

    @property
    def snapshot(self) -> Path:
        return cache_folder(self.repository) / "snapshots" / self.commit


def read_repository(
    repository: str, name: str, variant: str = "", update: bool = False, revision: str = MAIN
) -> Checkpoint:
    """Open a diffusers repository. Unless `update` is set, the hub is asked only for what the cache lacks."""
    find = download if update else fetch
    checkpoint = _with_repairs(repository, lambda: read_folder(find(repository, variant, revision), name))
    return replace(checkpoint, repository=repository)


def read_tokenizer(repository: str, name: str) -> dict[str, Any]:
    """Read a repository's tokenizer.json, for a model that comes without a vocabulary."""
    return _with_repairs(repository, lambda: read_vocabulary(fetch_tokenizer(repository, name)))


def fetch(repository: str, variant: str = "", revision: str = MAIN) -> Path:
    """Return the repository's folder in the cache, after downloading it if it is not whole."""
    return cached_snapshot(repository, revision) or download(repository, variant, revision)


def download(repository: str, variant: str = "", revision: str = MAIN) -> Path:
    """Download a revision's settings, and one set of weights for each part. Return its folder.

    The version that the cache had stays the current one until every file has come.
    """
    import huggingface_hub

    with explaining_download(repository, revision), unrecorded():
        info = huggingface_hub.HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT)
        published = [sibling.rfilename for sibling in info.siblings or ()]
        if not index_among(published):
            raise ModelError(
                f"{repository} is not a diffusers repository: it has no {INDEX}. "
                f"Fetch a model file with `hf download {repository} FILE`, and give its path."
            )
        version = _Version(repository, str(info.sha))
        names = _files_to_download(version, published, variant)
        missing = [name for name in names if not (version.snapshot / name).exists()]
        _download_files(version, missing)
        make_current(version.snapshot, names, revision)
    return version.snapshot


def fetch_tokenizer(repository: str, name: str) -> Path:
    """Return a file of the cache's current version, after downloading it if it is not there."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, name, cache_dir=cache_root())
    if isinstance(cached, str):
        return Path(cached)
    try:
        with explaining_download(repository):
            _file_metadata(_Version(repository, MAIN), name)  # fails at once, where a download would keep retrying
            return _download_file(_Version(repository, MAIN), name)
    except ModelError as error:
        raise ModelError(f"it has no vocabulary, and sdrt {error} Or give its {name} with --tokenizer.") from None


def _files_to_download(version: _Version, published: Sequence[str], variant: str) -> list[str]:
    """Choose among a repository's files, with the settings first."""
    folders: dict[str, list[str]] = {}
    for path in map(PurePosixPath, published):
        if PARTS.fullmatch(str(path.parent)):
            folders.setdefault(str(path.parent), []).append(path.name)
    # The oldest pipelines keep everything in the top folder. In others, it may hold a second copy
    # of the weights.
    if not folders:
        folders["."] = [name for name in published if "/" not in name]

    settings = [index_among(published) or INDEX]
    weights = []
    for folder, names in folders.items():
        own_settings = [name for name in names if name.endswith(_SETTINGS) and ".index." not in name]
        own_weights = _weights_to_download(version, folder, names, variant)
        settings += [str(PurePosixPath(folder, name)) for name in own_settings]
        weights += [str(PurePosixPath(folder, name)) for name in own_weights]
    return list(dict.fromkeys([*settings, *weights]))


def _weights_to_download(version: _Version, folder: str, names: Sequence[str], variant: str) -> list[str]:
    """Choose one part's weights: a cached set, or else `variant`, 16 bits or the full ones."""
    place = version.snapshot / folder
    cached = whole_weights(place)
    candidates = [cached.name] if cached else weights_among(names, (variant or "fp16", "fp16", "bf16", ""))
    lacking = []
    for candidate in candidates:
        if candidate.endswith(".json") and not (place / candidate).exists():
            # Only an index knows its shards' names.
            index = str(PurePosixPath(folder, candidate))
            _download_file(version, index)
        needed = [candidate, *(file.name for file in files_of_weights(place / candidate))]
        if cached or set(needed) <= set(names):
            return needed
        lacking += [name for name in needed if name not in names]
    if lacking:
        raise ModelError(f"{version.repository} lacks the shard {folder}/{lacking[0]}. Tell its owner, or use another.")
    return []


def _download_files(version: _Version, names: Sequence[str], force: bool = False) -> None:
    """Say how much there is, check that it fits, and download it.

    Files come one at a time, so that a failure loses one.
    """
    if not names:
        return
    sizes = {}
    for name in names:
        metadata = _file_metadata(version, name)
        blob = cache_folder(version.repository) / "blobs" / str(metadata.etag)
        if blob.exists() and not force:  # another version has the same file
            sizes[name] = 0
        else:
            sizes[name] = metadata.size or 0
    total = sum(sizes.values())
    _require_room(version.repository, total)
    _log.warning("downloading %s of %s into %s", _size_text(total), version.repository, cache_root())

    done = 0
    for name, size in sizes.items():
        if size and not name.endswith(_SETTINGS):
            _log.info("%d%% done; next is %s, %s", 100 * done // total, name, _size_text(size))
        _download_file(version, name, force)
        done += size


def _download_file(version: _Version, name: str, force: bool = False) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    class Cancellable(tqdm):
        """The library's progress bar is all that hears of each piece of a file."""

        def update(self, n: float | None = 1) -> Any:
            raise_if_cancelled()
            return super().update(n)

    raise_if_cancelled()
    options: dict[str, Any] = {"cache_dir": cache_root(), "force_download": force, "tqdm_class": Cancellable}
    return Path(hf_hub_download(version.repository, name, revision=version.commit, **options))


def _file_metadata(version: _Version, name: str) -> Any:
    """Get a file's size and hash. A gated repository lists its files for anyone, and refuses here."""
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(version.repository, name, revision=version.commit)
    return huggingface_hub.get_hf_file_metadata(url)


def _require_room(repository: str, needed: int) -> None:
    """Refuse a download that the cache's disk has no room for."""
    cache = cache_root()
    cache.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise ModelError(
            f"cannot download {repository}: it needs {_size_text(needed)}, and the disk has {_size_text(free)} free "
            f"at {cache}. {MAKE_ROOM}"
        )


def _with_repairs(repository: str, read: Callable[[], _T]) -> _T:
    """Call `read`. Each cached file that it finds damaged is downloaded once more, at the same version."""
    repaired: set[Path] = set()
    while True:
        try:
            return read()
        except DamagedFileError as damage:
            snapshots = cache_folder(repository) / "snapshots"
            if damage.path in repaired or not damage.path.is_relative_to(snapshots):
                raise
            repaired.add(damage.path)
            commit, _, name = damage.path.relative_to(snapshots).as_posix().partition("/")
        try:
            with explaining_download(repository):
                _log.warning("%s is cut short or damaged in the cache", name)
                _download_files(_Version(repository, commit), [name], force=True)
        except ModelError as error:
            raise ModelError(f"{name} is cut short or damaged in the cache, and sdrt {error}") from None


def _size_text(size: int) -> str:
    """Write a size in the hub's own units, so that it agrees with the repository's page."""
    from rich.filesize import decimal

    return decimal(size)
