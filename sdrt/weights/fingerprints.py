"""Cheap digests of what model files hold, whatever their paths and times.

A small file is hashed whole. Of a large one, the header and a few pieces of every tensor are,
so a change to a few values of one large tensor can go unseen. Training and merging change nearly
all of a tensor's values.
"""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from sdrt.errors import ModelError
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.files import read_tensors
from sdrt.weights.mapped import Entry, MappedFile

_HASHED_WHOLE = 32 << 20  # bytes
_PIECES_PER_TENSOR = 4  # enough to reach each third of a fused qkv
_PIECE_BYTES = 1024


def file_fingerprint(path: Path, weights: bool = True) -> str:
    """Return 64 hex digits for a GGUF, safetensors or PyTorch file, or for any file if `weights` is false."""
    try:
        with open(path, "rb", buffering=0) as file:
            if not weights or os.fstat(file.fileno()).st_size <= _HASHED_WHOLE:
                return hashlib.file_digest(file, "sha256").hexdigest()
            digest = hashlib.sha256()
            for offset, length in _sampled_ranges(path):
                file.seek(offset)  # not through the mapping, whose faults read far ahead
                digest.update(file.read(length))
            return digest.hexdigest()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def checkpoint_fingerprint(checkpoint: Checkpoint) -> str:
    """Return 64 hex digits for all the files of a checkpoint and of the parts given apart."""
    checkpoint.check_unchanged()
    fingerprints = [file_fingerprint(file.path, file.mapped) for file in checkpoint.files]
    distinct = dict.fromkeys(fingerprints)  # the hub's cache keeps equal files as one
    return hashlib.sha256(" ".join([*checkpoint.replacements, *distinct]).encode()).hexdigest()


def _sampled_ranges(path: Path) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of the header, and then of the pieces of each tensor."""
    file = MappedFile(path)
    read_tensors(file)  # which fills in its entries
    entries = sorted(file.entries, key=lambda entry: entry.offset)
    header_bytes = entries[0].offset if entries else _HASHED_WHOLE
    yield 0, min(header_bytes, _HASHED_WHOLE)
    for entry in entries:
        yield from _pieces(entry)


def _pieces(entry: Entry) -> list[tuple[int, int]]:
    """Spread the pieces evenly over a tensor, from its first bytes to its last."""
    size = entry.end - entry.offset
    if size <= _PIECES_PER_TENSOR * _PIECE_BYTES:
        return [(entry.offset, size)]
    stride = (size - _PIECE_BYTES) // (_PIECES_PER_TENSOR - 1)
    return [(entry.offset + i * stride, _PIECE_BYTES) for i in range(_PIECES_PER_TENSOR)]
