"""The tuner's winners on disk. The first one stored binds every process, so that a seed keeps its picture."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from sdrt.kernels import binaries

MAX_STORED = 4096


def folder() -> Path:
    """Return the folder of the winners. Each is a file that holds a variant's name."""
    return binaries.folder() / "tuning"


def read(key: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return (folder() / key).read_text()
    return None


def store(key: str, winner: str, names: Sequence[str]) -> str:
    """Store a winner unless another process came first, and return the one that is on disk."""
    root = folder()
    partial = root / f"{key}.{os.getpid()}"
    with contextlib.suppress(OSError):  # without a cache, each process tunes for itself
        root.mkdir(parents=True, exist_ok=True)
        files = list(root.iterdir())
        if len(files) >= MAX_STORED:
            min(files, key=os.path.getmtime).unlink()
        partial.write_text(winner)
        try:
            if read(key) in (None, *names):
                # A link is made whole or not at all, and fails if another came first.
                os.link(partial, root / key)
            else:  # the file is damaged
                os.replace(partial, root / key)
        finally:
            partial.unlink(missing_ok=True)
    stored = read(key)
    return stored if stored is not None and stored in names else winner
