"""Living through `os.fork`: the child computes on the CPU as its parent did, or is told why it cannot."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from sdrt import host
from sdrt.cancelling import POLL_SECONDS, raise_if_cancelled
from sdrt.errors import DeviceError
from sdrt.ggml.library import FOLDER

_REMEDY = 'Start the process by spawning, as with multiprocessing.get_context("spawn").'
_OMP_PAUSE_SOFT = 1

_locks: "weakref.WeakSet[ForkAwareLock]" = weakref.WeakSet()
# For each device that is tied to a process, that process's id.
_opened_by: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class ForkAwareLock:
    """A reentrant lock that raises in a forked child, if another thread held it at the fork.

    That thread does not exist in the child, so an ordinary lock would wait for ever.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._orphaned = False
        _locks.add(self)

    def acquire(self, blocking: bool = True) -> bool:
        if not blocking:
            return not self._orphaned and self._lock.acquire(blocking=False)
        if self._orphaned:
            raise DeviceError(f"this process was forked while another thread was using sdrt. {_REMEDY}")
        while not self._lock.acquire(timeout=POLL_SECONDS):
            raise_if_cancelled()
        return True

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
    this_process = os.getpid()
    for device in devices:
        if _opened_by.get(device, this_process) != this_process:
            raise DeviceError(f"{device.name} was opened before this process was forked, and cannot be used. {_REMEDY}")


def _end_openmp_threads() -> None:
    """End OpenMP's threads before a fork. Parent and child start new ones when they need them.

    GNU OpenMP would otherwise wait in the child for threads that only the parent has.
    """
    if pause := getattr(_cpu_backend, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _find_orphaned_locks() -> None:
    for lock in _locks:
        lock.after_fork()


# Any variant of the CPU backend will do, since all link the same OpenMP.
_cpu_backend_path = next(FOLDER.glob(host.library_file("ggml-cpu*")))
_cpu_backend = ctypes.CDLL(str(_cpu_backend_path))
host.on_fork(before=_end_openmp_threads, after_in_child=_find_orphaned_locks)
