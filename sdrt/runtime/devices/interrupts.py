"""Stopping a long run on the CPU. Between nodes the bridge enters Python, which then runs its signal handlers."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from sdrt.ggml.library import ffi, lib

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)
_raised: list[BaseException] = []  # guarded by the device lock


@contextlib.contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """This thread's runs on the CPU call `check` now and then, and end with whatever it raises."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def raise_if_interrupted() -> None:
    if _raised:
        raise _raised.pop()


def _keep(kind: Any, error: BaseException, traceback: Any) -> None:
    _raised[:] = [error]


@ffi.callback("sdrt_poll_fn", error=1, onerror=_keep)  # type: ignore[untyped-decorator]
def _poll() -> int:
    if check := _check.get():
        check()
    return 0


lib.sdrt_set_poll(_poll)
