"""What a batch's folder holds already, and adding to it. docs/batches.md gives the format."""

import contextlib
import hashlib
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from sdrt import atomic, host
from sdrt.batch import migration
from sdrt.batch.entries import Entry, changed_defaults, is_whole_picture
from sdrt.batch.tasks import Made, Task, is_plain_name, on_disk, refuse_faults
from sdrt.errors import SdrtError, SettingError

NAME, VERSION = "manifest.jsonl", 1
_VERSION_KEY = "sdrt_batch"


class Manifest:
    """The pictures that batches have made in a folder. Only one batch at a time has it open."""

    def __init__(self, path: Path, file: BinaryIO, tasks: Sequence[Task], loaded_with: Mapping[str, str]) -> None:
        """`tasks` and `loaded_with`, the model's files as they were typed, serve to bring older lines up to date."""
        self._path = path
        self._file = file
        self._entries: dict[str, dict[str, Entry]] = {}  # by file, then by digest: each picture that had that name
        lines = self._read_lines()
        migrated = migration.migrated(lines, self._path, tasks, loaded_with)
        if migrated:
            self._append(*(entry._asdict() for entry in migrated))
        for line in lines:
            with contextlib.suppress(KeyError):  # an older line
                self._remember(Entry(**{field: line[field] for field in Entry._fields}))
        for entry in migrated:
            self._remember(entry)

    def missing(self, tasks: Sequence[Task], inputs: atomic.Inputs) -> list[Task]:
        """The tasks whose pictures are not there. It raises if one would replace a file that sdrt may not."""
        entries = [self._current(name) for name in self._entries]
        found = _paired(tasks, [entry for entry in entries if self._is_there(entry)])
        earlier_names = {entry.key: entry.file for entry in entries}
        missing = [x._replace(file=earlier_names.get(x.key, x.file)) for x in tasks if x.key not in found]
        kept = {entry.file for entry in found.values()}
        _check_files(self._path.parent, missing, inputs, self._entries, kept)
        _mention_changed_defaults(tasks, found)
        return missing

    def add(self, task: Task, made: Made) -> None:
        """Write a picture. Its line comes first, so that a crash leaves no picture that seems to be the user's."""
        path = self._picture(task.file)
        earlier = list(self._entries.get(task.file, ()))
        atomic.check_own(path, earlier)
        digest = hashlib.sha256(made.content).hexdigest()
        entry = Entry(task.file, task.key, task.outcome, task.line, made.arguments, len(made.content), digest)
        self._append(entry._asdict())
        atomic.write_own(path, made.content, earlier)
        self._remember(entry)

    def _picture(self, name: str) -> Path:
        return self._path.with_name(on_disk(name))

    def _remember(self, entry: Entry) -> None:
        versions = self._entries.setdefault(entry.file, {})
        versions.pop(entry.sha256, None)
        versions[entry.sha256] = entry

    def _current(self, name: str) -> Entry:
        """The last entry for a file, unless the file is still, or again, an earlier picture."""
        versions = self._entries[name]
        *earlier, last = versions.values()
        with contextlib.suppress(OSError):
            size = self._picture(name).stat().st_size
            if any(entry.size == size for entry in earlier):
                return versions.get(atomic.digest(self._picture(name)), last)
        return last

    def _is_there(self, entry: Entry) -> bool:
        """A picture that the user has retouched counts, and one that is empty or cut short does not."""
        path = self._picture(entry.file)
        return os.path.isfile(path) and (0 < path.stat().st_size == entry.size or is_whole_picture(path))

    def _read_lines(self) -> list[dict[str, Any]]:
        """The lines after the header, but for any that a crash cut short."""
        if not os.fstat(self._file.fileno()).st_size:
            self._append({_VERSION_KEY: VERSION})
        self._file.seek(0)
        content = self._file.read()
        header, *lines = map(_json_object, content.splitlines())
        if _VERSION_KEY not in header:
            raise SdrtError(f"{self._path} is not sdrt's. Choose another folder.")
        if (version := header[_VERSION_KEY]) != VERSION:
            raise SdrtError(f"{self._path} has version {version!r}, and this sdrt reads {VERSION}. Upgrade sdrt.")
        if not content.endswith(b"\n"):
            self._file.write(b"\n")
        return [line for line in lines if _is_entry(line)]

    def _append(self, *lines: Mapping[str, Any]) -> None:
        with atomic.explained(self._path):
            self._file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
            self._file.flush()
            os.fsync(self._file.fileno())


@contextlib.contextmanager
def opened(
    folder: Path, tasks: Sequence[Task], inputs: atomic.Inputs, loaded_with: Mapping[str, str]
) -> Iterator[Manifest]:
    """Lock a folder's manifest. None is started in a folder whose files stand in the way of the `tasks`."""
    path = folder / NAME
    inputs.protect(path)
    if not os.path.lexists(path):
        _check_files(folder, tasks, inputs, {}, set())
    atomic.check_writable(path)
    with open(path, "a+b") as file:
        try:
            host.lock_file(file, blocking=False)  # the manifest itself, so that no lock file joins the pictures
        except BlockingIOError:
            raise SdrtError(f"another batch is writing to {folder}. Wait for it, or choose another folder.") from None
        yield Manifest(path, file, tasks, loaded_with)


def _json_object(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_entry(line: Mapping[str, Any]) -> bool:
    kinds = {"file": str, "key": str, "line": int, "arguments": dict}
    kinds |= {"outcome": str, "size": int, "sha256": str} if "sha256" in line else {}
    is_typed = all(isinstance(line.get(field), kind) for field, kind in kinds.items())
    return is_typed and bool(line["file"]) and is_plain_name(line["file"])


def _paired(tasks: Sequence[Task], entries: Sequence[Entry]) -> dict[str, Entry]:
    """By its key, the picture of each task that has one: that which it asked for, or else a spare of its outcome."""
    by_key = {entry.key: entry for entry in entries}
    found = {task.key: by_key[task.key] for task in tasks if task.key in by_key}
    spare = defaultdict(list)
    for entry in entries:
        if entry.key not in found:
            spare[entry.outcome].append(entry)
    for task in tasks:
        if task.key not in found and spare[task.outcome]:
            found[task.key] = spare[task.outcome].pop()
    return found


def _check_files(
    folder: Path, tasks: Sequence[Task], inputs: atomic.Inputs, made: Mapping[str, Mapping[str, Entry]], kept: set[str]
) -> None:
    """Raise if a task's file may not be written. `kept` are the files that other rows have."""
    faults = []
    taken = set(kept)
    for task in tasks:
        path = folder / on_disk(task.file)
        try:
            if task.file in taken:
                raise SettingError(f"{path} is another row's picture; choose another name")
            taken.add(task.file)
            inputs.protect(path)
            atomic.check_own(path, made.get(task.file, ()))
        except SdrtError as error:
            faults.append(f"line {task.line}: {error}")
    refuse_faults("files would be lost", faults)


def _mention_changed_defaults(tasks: Sequence[Task], found: Mapping[str, Entry]) -> None:
    changes = Counter(changed_defaults(task, found[task.key].arguments) for task in tasks if task.key in found)
    for change, count in changes.items():
        if change:
            logging.getLogger("sdrt").warning(
                "keeping %d made with %s; to make them again, give the new setting or delete them", count, change
            )
