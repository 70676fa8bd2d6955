"""Files that are mapped into memory, and copying from the arrays that lie in them."""

import mmap
import os
import weakref
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from sdrt import host
from sdrt.errors import ModelError


class FileMapping(mmap.mmap):
    """A read-only mapping of a whole file, which stays open so that it can be read too."""

    name: str
    descriptor: int

    def __new__(cls, file: IO[bytes]) -> Self:
        mapping = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.name = os.path.basename(file.name)
        mapping.descriptor = os.dup(file.fileno())
        weakref.finalize(mapping, os.close, mapping.descriptor)
        return mapping


def mapping_of(array: Any) -> FileMapping | None:
    """Return the mapping that an array is a view of, if any."""
    while isinstance(array, np.ndarray):
        array = array.base
    exporter = getattr(array, "obj", array)  # a memoryview may stand between
    return exporter if isinstance(exporter, FileMapping) else None


def copy(to: NDArray[np.uint8], data: NDArray[np.uint8]) -> None:
    """Copy a run of bytes. Those of a mapped file are read from it, which saves a page fault for every few pages."""
    mapping = mapping_of(data)
    if mapping is None or not data.flags.c_contiguous or not host.CAN_READ_AT_AN_OFFSET:
        to[:] = data
        return
    offset = data.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    while to.size:
        count = os.preadv(mapping.descriptor, [to.data], offset)
        if not count:
            raise ModelError(f"{mapping.name} was cut short as it loaded. Wait until it is written, and load it again.")
        to = to[count:]
        offset += count
