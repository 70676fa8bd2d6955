"""Making Triton ready. It is imported in a thread, while the caller waits for a card's driver."""

import atexit
import importlib
import os
import shutil
import tempfile
import threading
from concurrent import futures

TRITON_KINDS = ("cuda", "rocm")  # the devices that it compiles for

_imports: list[futures.Future[object]] = []
_writable_folders: set[str] = set()
_lock = threading.Lock()


def begin() -> None:
    """Start that thread, once. Errors, such as Triton's absence, recur where it is used."""
    if not _imports:
        pool = futures.ThreadPoolExecutor(1, "sdrt-compiler")
        _imports.extend(pool.submit(importlib.import_module, name) for name in ("triton", "triton.experimental.gluon"))
        pool.shutdown(wait=False)


def wait_for_import() -> None:
    """Wait until Triton is imported. Other code that imported a part of it could find that half made."""
    futures.wait(_imports)


def hash_library() -> None:
    """Hash Triton's 400 MB library, for the keys of its cache.

    Without the lock, threads that came together would each compute the hash.
    """
    with _lock:
        importlib.import_module("triton.runtime.cache").triton_key()


def make_cache_writable() -> None:
    """Give Triton a temporary folder if it cannot write its cache, without which it compiles nothing."""
    cache = importlib.import_module("triton").knobs.cache
    with _lock:
        if cache.dir in _writable_folders:
            return
        try:
            os.makedirs(cache.dir, exist_ok=True)
            tempfile.TemporaryFile(dir=cache.dir).close()
        except OSError:
            cache.dir = tempfile.mkdtemp(prefix="sdrt-triton-")
            atexit.register(shutil.rmtree, cache.dir, ignore_errors=True)
        _writable_folders.add(cache.dir)
