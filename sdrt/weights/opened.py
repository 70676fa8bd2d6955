"""Which files were opened for a model, and whether they are still what they were."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from sdrt.errors import ModelError


@dataclass(frozen=True)
class OpenedFile:
    """A file as it was when it was opened."""

    path: Path  # absolute, with links resolved
    size: int
    modified_ns: int
    identity: tuple[int, int]  # the device and the inode, which all names of one file share
    # Weights are read from a mapped file for as long as the model lives. Any other was read once.
    mapped: bool

    @classmethod
    def of(cls, path: Path, status: os.stat_result, mapped: bool) -> "OpenedFile":
        identity = (status.st_dev, status.st_ino)
        return cls(path.resolve(), status.st_size, status.st_mtime_ns, identity, mapped)

    def has_changed(self) -> bool:
        """Whether it is a mapped file that has been rewritten, cut or replaced."""
        try:
            return self.mapped and OpenedFile.of(self.path, self.path.stat(), self.mapped) != self
        except OSError:  # a mapping outlives its file's name
            return False

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise ModelError(
                f"{self.path.name} has changed since it was loaded. Wait until it is written, and load the model again."
            )


_recorders: ContextVar[tuple[list[OpenedFile], ...]] = ContextVar("recorders", default=())


@contextlib.contextmanager
def recording_opened_files() -> Iterator[list[OpenedFile]]:
    """Yield a list that gains each file that the readers open within the block."""
    files: list[OpenedFile] = []
    token = _recorders.set((*_recorders.get(), files))
    try:
        yield files
    finally:
        _recorders.reset(token)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Pause the recording, to look at files that the model may not come from."""
    token = _recorders.set(())
    try:
        yield
    finally:
        _recorders.reset(token)


def note_opened(path: Path, status: os.stat_result, mapped: bool) -> None:
    """Add a file to every list that is recording.

    If it was repaired and opened again, the later record stands.
    """
    opened = OpenedFile.of(path, status, mapped)
    for files in _recorders.get():
        earlier = [i for i, file in enumerate(files) if file.path == opened.path]
        if earlier:
            files[earlier[0]] = opened
        else:
            files.append(opened)
