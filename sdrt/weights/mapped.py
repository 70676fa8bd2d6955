"""A model file mapped into memory, with the checks that both formats need."""

import functools
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.graph.dtypes import DType, Shape
from sdrt.graph.weight import Bytes, Weight, lazy_weight
from sdrt.weights.opened import note_opened


class DamagedFileError(ModelError):
    """A file is cut short or garbled, so downloading it again would help."""

    def __init__(self, path: Path, complaint: str) -> None:
        super().__init__(path, complaint)
        self.path = path

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


@dataclass(frozen=True)
class TensorFile:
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
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
        note_opened(path, status, mapped=True)

    def require(self, size: int, exact: bool = False) -> None:
        """Reading a mapping past the file's end would end the process."""
        if size > len(self.data):
            raise DamagedFileError(
                self.path,
                f"is incomplete: expected {'' if exact else 'at least '}{size} bytes, "
                f"found {len(self.data)}. Download it again.",
            )

    def damaged(self, cause: str) -> ModelError:
        return DamagedFileError(self.path, f"is damaged: {cause}. Download or convert it again.")

    def weights(self, entries: list[Entry]) -> dict[str, Weight]:
        self.require(max((entry.end for entry in entries), default=0), exact=True)
        if huge := [entry.name for entry in entries if max(entry.shape, default=0) >> 40 or len(entry.shape) > 8]:
            raise self.damaged(f"{huge[0]!r} has an impossible shape")
        if len({entry.name for entry in entries}) < len(entries):
            raise self.damaged("two tensors have one name")
        self.entries += entries
        return {entry.name: self._weight(entry) for entry in entries}

    def _weight(self, entry: Entry) -> Weight:
        def read() -> Bytes:
            return np.frombuffer(self.data, np.uint8, entry.end - entry.offset, entry.offset)

        return lazy_weight(entry.name, entry.shape, entry.dtype, read, functools.partial(self._release, entry))

    def _release(self, entry: Entry) -> None:
        start = entry.offset - entry.offset % mmap.PAGESIZE
        if entry.end > start:
            self.data.madvise(mmap.MADV_DONTNEED, start, entry.end - start)
