"""One lock for all work on devices, which also holds back frees: freeing during a capture would break it."""

import collections
import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from sdrt.runtime.devices.forks import ForkAwareLock


class _DeviceLock:
    def __init__(self) -> None:
        self._lock = ForkAwareLock()
        self._depth = 0
        self._waiting: collections.deque[Callable[[], Any]] = collections.deque()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            if self._depth == 1:
                self.collect()
        finally:
            self._depth -= 1
            self._lock.release()

    def collect(self) -> None:
        """Do the frees that are waiting. The caller holds the lock and has no graph running."""
        while self._waiting:
            self._waiting.popleft()()

    def free_with(self, owner: object, free: Callable[[], Any]) -> None:
        """Call `free` once `owner` is gone and no device work is under way."""
        weakref.finalize(owner, self._free, free).atexit = False

    def _free(self, free: Callable[[], Any]) -> None:
        self._waiting.append(free)
        if self._lock.acquire(blocking=False):
            self._depth += 1
            self.__exit__()


LOCK = _DeviceLock()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many objects that last, and Python's collector would spend a third of its time going over them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
