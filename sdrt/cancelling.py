"""Cancelling from another thread. Whatever may take long looks up now and then whether it should end."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from concurrent import futures
from contextvars import ContextVar
from typing import Any

from sdrt.errors import CancelledError, SettingError

POLL_SECONDS = 0.05  # between two looks, while a thread waits

_reasons: ContextVar[tuple[tuple[threading.Event, str], ...]] = ContextVar("reasons", default=())


@contextlib.contextmanager
def cancel_on(event: threading.Event, message: str = "the work was cancelled") -> Iterator[None]:
    """Make sdrt's calls within the block raise `CancelledError` soon after the event is set.

    It holds for this thread, and for those that `asyncio.to_thread` starts from it.
    """
    if not hasattr(event, "is_set"):
        raise SettingError(f"cancel_on takes a threading.Event; got {event!r:.80}")
    token = _reasons.set((*_reasons.get(), (event, message)))
    try:
        yield
    finally:
        _reasons.reset(token)


def raise_if_cancelled() -> None:
    for event, message in _reasons.get():
        if event.is_set():
            raise CancelledError(message)


def wait_for(jobs: Collection[futures.Future[Any]]) -> None:
    """Wait until these are done, unless cancelled first."""
    while futures.wait(jobs, POLL_SECONDS).not_done:
        raise_if_cancelled()
