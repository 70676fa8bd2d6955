"""Writing files so that a reader, or a crash, never sees half of one."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sdrt.errors import SdrtError


def check_writable(path: Path) -> None:
    """Make the folder, and fail now rather than after the work."""
    if path.is_dir():
        raise SdrtError(f"cannot write {path}: it is a folder. Give a file name.")
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yields a path beside `path` to write to, which takes its place if the block finishes."""
    check_writable(path)
    partial = path.with_name(f".sdrt-{secrets.token_hex(8)}.partial")
    try:
        with explained(path):
            yield partial
            with open(partial, "rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SdrtError(
            f"cannot write {path}: {error.strerror or error}. Choose another place, or make room."
        ) from None
