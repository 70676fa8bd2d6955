"""All that differs between operating systems."""

import mmap
from pathlib import Path

import platformdirs


def cpu_count(physical: bool = False) -> int:
    """Count the cores that this process may use, within its affinity and its container's quota."""
    import joblib  # which is slow to import

    return joblib.cpu_count(only_physical_cores=physical)


def cache_folder() -> Path:
    """Return the folder of sdrt's caches for this user."""
    return platformdirs.user_cache_path("sdrt")


def library_file(name: str) -> str:
    """Return the file name of a shared library, as in `libggml.so` for `ggml`."""
    return f"lib{name}.so"


def drop_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    """Take a mapped file's pages out of the resident set. They are read again when they are next touched."""
    mapping.madvise(mmap.MADV_DONTNEED, start, length)
