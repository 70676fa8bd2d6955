"""What a batch's folder holds already. docs/batches.md gives the format."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from sdrt.atomic import check_writable, explained, written_atomically
from sdrt.batch.tasks import Made, Task
from sdrt.errors import SdrtError

NAME, VERSION = "manifest.jsonl", 1
_VERSION_KEY = "sdrt_batch"


class Manifest:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, keys = path, file, {}
        if not os.fstat(file.fileno()).st_size:
            self._append(json.dumps({_VERSION_KEY: VERSION}).encode())
        content = path.read_bytes()
        header, *lines = content.splitlines()
        try:
            version = json.loads(header)[_VERSION_KEY]
        except (KeyError, TypeError, ValueError):
            raise SdrtError(f"{path} is not sdrt's. Choose another folder.") from None
        if version != VERSION:
            raise SdrtError(f"{path} has version {version!r}, and this sdrt reads {VERSION}. Upgrade sdrt.")
        for line in lines:
            with contextlib.suppress(KeyError, TypeError, ValueError):  # a crash may have cut one short
                entry = json.loads(line)
                keys[entry["file"]] = entry["key"]
        self._done = {key for name, key in keys.items() if os.path.isfile(path.parent / str(name))}
        if not content.endswith(b"\n"):
            self._append(b"")

    def has(self, task: Task) -> bool:
        return task.key in self._done

    def add(self, task: Task, made: Made) -> None:
        """The picture first, so that no line promises one that is not there."""
        with written_atomically(self._path.with_name(task.file)) as partial:
            partial.write_bytes(made.content)
        entry = {"file": task.file, "key": task.key, "line": task.line, "arguments": made.arguments}
        self._append(json.dumps(entry).encode())

    def _append(self, line: bytes) -> None:
        with explained(self._path):
            self._file.write(line + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Manifest]:
    check_writable(path := folder / NAME)
    with open(path, "a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SdrtError(f"another batch is writing to {folder}. Wait for it, or choose another folder.") from None
        yield Manifest(path, file)
