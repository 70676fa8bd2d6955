"""One lock for all work on devices.

It also defers frees: freeing during a capture would break it.
"""

import collections
import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from sdrt.runtime.devices.forks import ForkAwareLock


class _DeviceLock:
    """A reentrant lock that runs the deferred frees when its outermost holder lets go."""

    def __init__(self) -> None:
        self._lock = ForkAwareLock()
        self._depth = 0
        self._deferred_frees: collections.deque[Callable[[], Any]] = collections.deque()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            if self._deferred_frees and self._depth == 1:
                self.collect()
        finally:
            self._depth -= 1
            self._lock.release()

    def collect(self) -> None:
        """Run the deferred frees. The caller holds the lock and has no graph running."""
        while self._deferred_frees:
            free = self._deferred_frees.popleft()
            free()
            del free  # what it holds may defer another free, which this loop must see

    def free_with(self, owner: object, free: Callable[[], Any]) -> None:
        """Call `free` once `owner` is gone and no device work is under way."""
        finalizer = weakref.finalize(owner, self.free_when_idle, free)
        finalizer.atexit = False

    def free_when_idle(self, free: Callable[[], Any]) -> None:
        self._deferred_frees.append(free)
        # If the lock is held, here or in another thread, its holder frees on the way out.
        if self._lock.acquire(blocking=False):
            self._depth += 1
            self.__exit__()


LOCK = _DeviceLock()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Switch Python's garbage collector off for a while.

    Planning makes many objects that last, and would spend a third of its time in the collector.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
