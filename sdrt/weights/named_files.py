"""Finding the file that a prompt names, inside a folder of LoRAs or embeddings."""

import contextlib
import os
import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sdrt.errors import ModelError

SUFFIXES = (".safetensors", ".sft", ".gguf", ".pt", ".ckpt", ".bin")
MAX_FOLDERS = 20_000

_CLOCK_TICK = 0.02  # seconds; a folder that changes twice within one may keep its time
_SECONDS_PER_STAMP = 20e-6  # between checks of a listing, so that checking takes a small share of a batch's time

Stamp = tuple[int, ...] | None


class NamedFile(NamedTuple):
    name: str  # its place in its folder, without the suffix
    path: Path

    @contextlib.contextmanager
    def hiding_path(self) -> Iterator[None]:
        """Keep its folder out of errors, which a server's clients read."""
        try:
            yield
        except ModelError as error:
            raise ModelError(str(error).replace(os.path.join(self.path.parent, ""), "")) from None


@dataclass
class _Listing:
    files: dict[str, NamedFile] = field(default_factory=dict)  # by name
    similar: dict[str, list[NamedFile]] = field(default_factory=lambda: defaultdict(list))  # by folded name and stem
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of all that was looked at
    checked: float = 0


class NamedFiles:
    """The weight files in a folder, its subfolders and its links. They are listed again only after a change."""

    def __init__(self, folder: str | os.PathLike[str], kind: str, flag: str, watch_files: bool = False) -> None:
        """`kind` and `flag` are for errors. With `watch_files`, rewriting a file counts as a change too."""
        self.folder = Path(folder).expanduser().absolute()
        self._kind = kind
        self._flag = flag
        self._watch_files = watch_files
        self._listing: _Listing | None = None

    def files(self) -> dict[str, NamedFile]:
        """Every file by its name. The same dict comes back until the folder changes."""
        return self._current().files

    def find(self, name: str) -> NamedFile:
        """The file with this path inside the folder, with or without its suffix, or the only one with this stem."""
        place = PurePosixPath(name.replace("\\", "/"))
        if place.is_absolute() or any(part.startswith((".", "~")) for part in place.parent.parts):
            raise ModelError(
                f"there is no {self._kind} {name!r:.80}: a prompt names only what is inside the {self._kind} folder. "
                f"Give the folder with {self._flag}, and the file's name in the prompt."
            )
        for suffix in ("", *SUFFIXES):
            file = f"{place}{suffix}"
            if without_suffix(file) != file and os.path.isfile(self.folder / file):
                return NamedFile(without_suffix(file), self.folder / file)
        return self._search(str(place))

    def _search(self, name: str) -> NamedFile:
        similar = self._current().similar
        found = similar.get(folded(name)) or similar.get(folded(without_suffix(name)), [])
        found = [file for file in found if folded(file.name) == folded(name)] or found
        if not found:
            raise ModelError(
                f"there is no {self._kind} {name!r:.80}. Check the name, or give its folder with {self._flag}."
            )
        if len(found) > 1:
            names = ", ".join(repr(file.name) for file in found[:5])
            raise ModelError(f"more than one {self._kind} is called {name!r}: {names}. Use one of those names.")
        return found[0]

    def _current(self) -> _Listing:
        listing = self._listing
        if listing and time.monotonic() - listing.checked < len(listing.stamps) * _SECONDS_PER_STAMP:
            return listing
        if not listing or any(stamp_of(path) != stamp for path, stamp in listing.stamps.items()):
            time.sleep(_CLOCK_TICK)  # so that a later change gets a later time
            self._listing = listing = self._list()
        listing.checked = time.monotonic()
        return listing

    def _list(self) -> _Listing:
        """Where two files differ only in their suffix, the earlier of SUFFIXES wins."""
        listing = _Listing()
        seen: set[tuple[str, str]] = set()
        found = list(self._walk(listing.stamps))
        for place, real_path in sorted(found, key=lambda x: SUFFIXES.index(os.path.splitext(x[0])[1].lower())):
            file = NamedFile(without_suffix(place), self.folder / place)
            if file.name in listing.files:
                continue
            listing.files[file.name] = file
            if self._watch_files:
                listing.stamps[real_path] = stamp_of(real_path)
            for key in {folded(file.name), folded(file.name.rpartition("/")[2])}:
                if (key, real_path) not in seen:  # a file and a link to it are one
                    seen.add((key, real_path))
                    listing.similar[key].append(file)
        listing.files = dict(sorted(listing.files.items()))
        return listing

    def _walk(self, stamps: dict[str, Stamp]) -> Iterator[tuple[str, str]]:
        """Each weight file's place in the folder, and its real path. Stamps each folder before it is read."""
        waiting = deque([""])
        visited = set()
        while waiting:
            prefix = waiting.popleft()
            folder = os.path.join(self.folder, prefix)
            stamps[folder] = stamp_of(folder)
            if (real_folder := os.path.realpath(folder)) in visited:  # links may form a loop
                continue
            visited.add(real_folder)
            if len(visited) > MAX_FOLDERS:
                raise ModelError(
                    f"the {self._kind} folder has over {MAX_FOLDERS:,} subfolders. Give another with {self._flag}."
                )
            for entry in _visible_entries(folder):
                if os.path.isdir(entry):
                    waiting.append(f"{prefix}{entry.name}/")
                elif without_suffix(entry.name) != entry.name and os.path.isfile(entry):
                    real_path = os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_folder, entry.name)
                    yield prefix + entry.name, real_path


def lora_folder(folder: str | os.PathLike[str] | None) -> NamedFiles:
    return NamedFiles(folder or ".", "LoRA", "--lora-model-dir")


def without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in SUFFIXES else name


def folded(name: str) -> str:
    """The same for names that differ only in letter case, or in how their accents are stored."""
    return unicodedata.normalize("NFC", name).casefold()


def stamp_of(path: str | Path) -> Stamp:
    """Differs once a file or folder is changed or replaced."""
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _visible_entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda x: x.name)
    except OSError:  # such as lost+found
        return []
