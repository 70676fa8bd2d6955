"""Finding a file by its name, inside some folders of LoRAs, embeddings or models."""

import contextlib
import itertools
import os
import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sdrt.errors import ModelError
from sdrt.weights.folders import index_among, weights_among

SUFFIXES = (".safetensors", ".sft", ".gguf", ".pt", ".pth", ".ckpt", ".bin")
MAX_FOLDERS = 20_000

_CLOCK_TICK = 0.02  # seconds; a folder that changes twice within one may keep its time
# The wait between checks of a listing, so that checking takes a small share of a batch's time.
_SECONDS_PER_STAMP = 20e-6

Stamp = tuple[int, ...] | None  # see `stamp_of`


class NamedFile(NamedTuple):
    name: str  # its place in its folder, without the suffix
    path: Path

    @contextlib.contextmanager
    def hiding_path(self) -> Iterator[None]:
        """Keep its folder out of errors, which a server's clients read."""
        try:
            yield
        except ModelError as error:
            folder = os.path.join(self.path.parent, "")
            raise ModelError(str(error).replace(folder, "")) from None


class _WalkedFile(NamedTuple):
    place: str  # its path inside the folder, with the suffix
    real_path: str  # with links resolved

    @property
    def suffix_rank(self) -> int:
        _, suffix = os.path.splitext(self.place)
        return SUFFIXES.index(suffix.lower()) if suffix.lower() in SUFFIXES else 0


@dataclass
class _Listing:
    files: dict[str, NamedFile] = field(default_factory=dict)  # by name
    # By the folded name, and by the folded stem.
    similar: dict[str, list[NamedFile]] = field(default_factory=lambda: defaultdict(list))
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of all that was looked at
    checked: float = 0  # when, by the monotonic clock


class NamedFiles:
    """The weight files in some folders, their subfolders and their links. Of two with one name, the first counts.

    They are listed again only after a change. With `watch_files`, rewriting a file counts as a
    change too. With `whole_folders`, one that diffusers saved counts as a file. `kind` and `flag` are for errors.
    """

    def __init__(
        self,
        folders: Sequence[str | os.PathLike[str]],
        kind: str,
        flag: str,
        watch_files: bool = False,
        whole_folders: bool = False,
    ) -> None:
        self.folders = [Path(folder).expanduser().absolute() for folder in folders]
        self._kind = kind
        self._flag = flag
        self._watch_files = watch_files
        self._whole_folders = whole_folders
        self._listing: _Listing | None = None

    def files(self) -> dict[str, NamedFile]:
        """Return every file by its name. The same dict comes back until a folder changes."""
        return self._current().files

    def find(self, name: str) -> NamedFile:
        """Do as `look_up` does, but raise if there is no such file."""
        if file := self.look_up(name):
            return file
        if _leads_outside(name):
            raise ModelError(
                f"there is no {self._kind} {name!r:.80}: a prompt names only what is inside the {self._kind} folder. "
                f"Give the folder with {self._flag}, and the file's name in the prompt."
            )
        raise ModelError(
            f"there is no {self._kind} {name!r:.80}. Check the name, or give its folder with {self._flag}."
        )

    def look_up(self, name: str) -> NamedFile | None:
        """Find the file at this path inside a folder, or else the only one with this stem.

        The suffix may be left out.
        """
        if _leads_outside(name):
            return None
        place = PurePosixPath(name.replace("\\", "/"))
        for folder, suffix in itertools.product(self.folders, ("", *SUFFIXES)):
            file = f"{place}{suffix}"
            if without_suffix(file) != file and os.path.isfile(folder / file):
                return NamedFile(without_suffix(file), folder / file)
        return self._search(str(place))

    def _search(self, name: str) -> NamedFile | None:
        """Find a file by its name or its stem, in any letter case. A whole name comes first."""
        similar = self._current().similar
        candidates = similar.get(folded(name)) or similar.get(folded(without_suffix(name)), [])
        same_name = [file for file in candidates if folded(file.name) == folded(name)]
        matches = same_name or candidates
        if len(matches) > 1:
            names = ", ".join(repr(file.name) for file in matches[:5])
            raise ModelError(f"more than one {self._kind} is called {name!r}: {names}. Use one of those names.")
        return matches[0] if matches else None

    def _current(self) -> _Listing:
        """Return the listing, after making it anew if the folder has changed."""
        listing = self._listing
        if listing and time.monotonic() - listing.checked < len(listing.stamps) * _SECONDS_PER_STAMP:
            return listing
        if not listing or any(stamp_of(path) != stamp for path, stamp in listing.stamps.items()):
            time.sleep(_CLOCK_TICK)  # so that a later change gets a later time
            listing = self._list()
            self._listing = listing
        listing.checked = time.monotonic()
        return listing

    def _list(self) -> _Listing:
        """List the files. Where two differ only in their suffix, the earlier of SUFFIXES wins."""
        listing = _Listing()
        seen: set[tuple[str, str]] = set()
        walked = [
            (root, *file)
            for root in self.folders
            for file in sorted(self._walk(root, listing.stamps), key=lambda file: file.suffix_rank)
        ]
        for root, place, real_path in walked:
            file = NamedFile(without_suffix(place), root / place)
            if file.name in listing.files:
                continue
            listing.files[file.name] = file
            if self._watch_files:
                listing.stamps[real_path] = stamp_of(real_path)
            stem = file.name.rpartition("/")[2]
            for key in {folded(file.name), folded(stem)}:
                if (key, real_path) not in seen:  # a file and a link to it are one
                    seen.add((key, real_path))
                    listing.similar[key].append(file)
        listing.files = dict(sorted(listing.files.items()))
        return listing

    def _walk(self, root: Path, stamps: dict[str, Stamp]) -> Iterator[_WalkedFile]:
        """Yield each weight file, breadth first. Each folder is added to `stamps` before it is read."""
        waiting = deque([""])
        visited = set()
        while waiting:
            prefix = waiting.popleft()
            folder = os.path.join(root, prefix)
            stamps[folder] = stamp_of(folder)
            real_folder = os.path.realpath(folder)
            if real_folder in visited:  # links may form a loop
                continue
            visited.add(real_folder)
            if len(visited) > MAX_FOLDERS:
                raise ModelError(
                    f"the {self._kind} folder has over {MAX_FOLDERS:,} subfolders. Give another with {self._flag}."
                )
            entries = _visible_entries(folder)
            if prefix and self._whole_folders and _is_diffusers_folder([entry.name for entry in entries]):
                yield _WalkedFile(prefix.removesuffix("/"), real_folder)
                continue
            for entry in entries:
                if os.path.isdir(entry):
                    waiting.append(f"{prefix}{entry.name}/")
                elif without_suffix(entry.name) != entry.name and os.path.isfile(entry):
                    real_path = os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_folder, entry.name)
                    yield _WalkedFile(prefix + entry.name, real_path)


def _is_diffusers_folder(names: list[str]) -> bool:
    """Whether a folder with these entries holds a whole model, or one network with its configuration."""
    return bool(index_among(names) or ("config.json" in names and weights_among(names)))


def _leads_outside(name: str) -> bool:
    place = PurePosixPath(name.replace("\\", "/"))
    return place.is_absolute() or any(part.startswith((".", "~")) for part in place.parent.parts)


def lora_folder(given: str | os.PathLike[str] | None, usual: Sequence[str | os.PathLike[str]] = ()) -> NamedFiles:
    """Open the folder of LoRAs that was `given`, and after it the `usual` ones. With neither, it is the working one."""
    return NamedFiles([given, *usual] if given else usual or ["."], "LoRA", "--lora-model-dir")


def without_suffix(name: str) -> str:
    """Remove a weight file's suffix. Any other name is returned as it is."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def folded(name: str) -> str:
    """Normalise a name, so that neither letter case nor the storing of its accents matters."""
    return unicodedata.normalize("NFC", name).casefold()


def stamp_of(path: str | Path) -> Stamp:
    """Return a value that differs once a file or folder is changed or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _visible_entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(".")]
    except OSError:  # such as lost+found
        return []
    return sorted(visible, key=lambda entry: entry.name)
