"""Importing Triton and hashing its library in a thread, while the caller waits for a card's driver."""

import importlib
import threading
from concurrent import futures

TRITON_KINDS = ("cuda", "rocm")  # the devices that it compiles for

_imports: list[futures.Future[object]] = []
_hashing = threading.Lock()


def begin() -> None:
    """Start that thread, once. Errors, such as Triton's absence, recur where it is used."""
    if not _imports:
        pool = futures.ThreadPoolExecutor(1, "sdrt-compiler")
        _imports.append(pool.submit(importlib.import_module, "triton"))
        pool.submit(hash_library)
        pool.shutdown(wait=False)


def wait_for_import() -> None:
    """Wait until Triton is imported. Other code that imported a part of it could find that half made."""
    futures.wait(_imports)


def hash_library() -> None:
    """Hash Triton's 400 MB library, for the keys of its cache.

    Without the lock, threads that came together would each compute the hash.
    """
    with _hashing:
        importlib.import_module("triton.runtime.cache").triton_key()
