"""Closing connections that send no request."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 10


class IdleClosing(H11Protocol):
    """uvicorn's own time limit starts only after a reply, and any byte ends it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(IDLE_SECONDS, self._close_if_idle, self.cycle)

    def _close_if_idle(self, idle_after: Any) -> None:
        """`idle_after` is the request that had been answered at the last look."""
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and self.cycle is idle_after:
            self.transport.close()
        elif not self.transport.is_closing():
            self.loop.call_later(IDLE_SECONDS, self._close_if_idle, self.cycle if is_idle else None)
