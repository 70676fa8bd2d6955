"""Living through `os.fork`: the child computes on the CPU as its parent did, or is told why it cannot."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from sdrt.errors import DeviceError
from sdrt.ggml.library import FOLDER

_REMEDY = 'Start the process by spawning, as with multiprocessing.get_context("spawn").'
_OMP_PAUSE_SOFT = 1

_locks: "weakref.WeakSet[ForkAwareLock]" = weakref.WeakSet()
_opened_by: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # for each device, a process id


class ForkAwareLock:
    """A reentrant lock that raises, where it would wait for ever, if a thread held it when the process forked."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._orphaned = False
        _locks.add(self)

    def acquire(self, blocking: bool = True) -> bool:
        if self._orphaned and blocking:
            raise DeviceError(f"this process was forked while another thread was using sdrt. {_REMEDY}")
        return not self._orphaned and self._lock.acquire(blocking)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def after_fork(self) -> None:
        """Find out, in the child, whether a thread that was left behind holds the lock."""
        if self.acquire(blocking=False):
            self.release()
        else:
            self._orphaned = True


def tie_to_process(device: Any) -> None:
    """Note that a device, such as a GPU or a server, cannot be shared with a forked child."""
    _opened_by[device] = os.getpid()


def refuse_inherited(devices: Iterable[Any]) -> None:
    """Raise if one of these devices is tied to a process that this one was forked from."""
    for device in devices:
        if _opened_by.get(device, os.getpid()) != os.getpid():
            raise DeviceError(f"{device.name} was opened before this process was forked, and cannot be used. {_REMEDY}")


def _end_openmp_threads() -> None:
    """GNU OpenMP would wait in the child for threads that only the parent has. Both start new ones when needed."""
    if pause := getattr(_cpu_backend, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _find_orphaned_locks() -> None:
    for lock in _locks:
        lock.after_fork()


_cpu_backend = ctypes.CDLL(str(next(FOLDER.glob("libggml-cpu*.so"))))  # all variants link the same OpenMP
os.register_at_fork(before=_end_openmp_threads, after_in_child=_find_orphaned_locks)
