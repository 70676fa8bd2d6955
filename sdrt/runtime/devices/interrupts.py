"""Stopping a long run on the CPU.

Between nodes the bridge enters Python, which then runs its signal handlers and hears of cancelling.
"""

from typing import Any

from sdrt.cancelling import raise_if_cancelled
from sdrt.ggml.library import ffi, lib

_pending_error: list[BaseException] = []  # one at most; guarded by the device lock


def raise_if_interrupted() -> None:
    """Raise the exception that stopped the latest run, if one did."""
    if _pending_error:
        raise _pending_error.pop()


def _keep_error(kind: Any, error: BaseException, traceback: Any) -> None:
    """Keep an exception for later, since it cannot pass through C."""
    _pending_error[:] = [error]


@ffi.callback("sdrt_poll_fn", error=1, onerror=_keep_error)  # type: ignore[untyped-decorator]
def _poll() -> int:
    """Tell the bridge to go on (0). On an exception cffi returns 1, which stops the run."""
    raise_if_cancelled()
    return 0


lib.sdrt_set_poll(_poll)
