"""A model file mapped into memory, with the checks that every format needs."""

import functools
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sdrt import host
from sdrt.errors import ModelError
from sdrt.graph.dtypes import DType, Shape
from sdrt.graph.weight import Bytes, Weight, lazy_weight
from sdrt.mappings import FileMapping
from sdrt.weights.opened import note_opened

_MAX_AXES = 8
_MAX_AXIS_LENGTH = (1 << 40) - 1


class DamagedFileError(ModelError):
    """A file is cut short or garbled, so downloading it again would help."""

    def __init__(self, path: Path, complaint: str) -> None:
        super().__init__(path, complaint)
        self.path = path

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


@dataclass(frozen=True)
class TensorFile:
    """What a file, or a set of shards, holds. No values have been read yet."""

    path: Path
    format: str
    metadata: dict[str, Any]
    tensors: dict[str, Weight]


@dataclass(frozen=True)
class Entry:
    """Where a header says that a tensor lies."""

    name: str
    shape: Shape
    dtype: DType
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.dtype.nbytes(self.shape)


class MappedFile:
    """A read-only mapping, from which a reader makes weights that load on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[Entry] = []  # of the weights made so far
        try:
            if path.exists() and not path.is_file():  # a pipe would wait for ever
                raise ModelError(f"{path} is not an ordinary file. Save the model as one.")
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if not status.st_size:
                    raise DamagedFileError(path, "is empty. Download it again.")
                self.data = FileMapping(file)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
        note_opened(path, status, mapped=True)

    def require(self, size: int, exact: bool = False) -> None:
        """Refuse a file shorter than `size`. Reading a mapping past its end would end the process."""
        if size > len(self.data):
            expected = f"{size}" if exact else f"at least {size}"
            raise DamagedFileError(
                self.path, f"is incomplete: expected {expected} bytes, found {len(self.data)}. Download it again."
            )

    def damaged(self, cause: str) -> ModelError:
        """Make the error to raise for a fault in this file."""
        return DamagedFileError(self.path, f"is damaged: {cause}. Download or convert it again.")

    def weights(self, entries: list[Entry]) -> dict[str, Weight]:
        """Check a header's entries against the file, and make a weight of each."""
        self.require(max((entry.end for entry in entries), default=0), exact=True)
        for entry in entries:
            if max(entry.shape, default=0) > _MAX_AXIS_LENGTH or len(entry.shape) > _MAX_AXES:
                raise self.damaged(f"{entry.name!r} has an impossible shape")
        if len({entry.name for entry in entries}) < len(entries):
            raise self.damaged("two tensors have one name")
        self.entries += entries
        return {entry.name: self._weight(entry) for entry in entries}

    def _weight(self, entry: Entry) -> Weight:
        def read() -> Bytes:
            return np.frombuffer(self.data, np.uint8, entry.end - entry.offset, entry.offset)

        return lazy_weight(entry.name, entry.shape, entry.dtype, read, functools.partial(self._drop_pages, entry))

    def _drop_pages(self, entry: Entry) -> None:
        start = entry.offset - entry.offset % mmap.PAGESIZE
        if entry.end > start:
            host.drop_pages(self.data, start, entry.end - start)
