"""Listening, and stopping without losing a job."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn

from sdrt.errors import SdrtError
from sdrt.server.connections import IdleClosing
from sdrt.server.pool import STOPPING
from sdrt.server.service import Service

_FETCH_SECONDS = 5  # that a stopping server leaves for the pictures of a job that has just ended
_LAST_REQUEST_SECONDS = 0.3  # for a connection that has just been accepted to send its request


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise SdrtError(f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None


def inherit(descriptor: int) -> socket.socket:
    """Take a socket that a supervisor holds. Its connections wait there while the server is restarted."""
    try:
        listener = socket.socket(fileno=descriptor)
        if listener.family in (socket.AF_INET, socket.AF_INET6) and listener.type == socket.SOCK_STREAM:
            return listener
    except (OSError, OverflowError, ValueError):
        pass
    raise SdrtError(f"the file descriptor {descriptor} is no TCP socket. Pass one on, or leave --fd out.")


class Server(uvicorn.Server):
    """On SIGTERM it takes no more jobs, and gives those that run a grace period. Ctrl-C gives them none."""

    def __init__(self, app: Any, service: Service, grace_seconds: float, on_ready: Callable[[], None]) -> None:
        options: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        options |= {"timeout_graceful_shutdown": 3, "lifespan": "off"}
        super().__init__(uvicorn.Config(app, interface="asgi3", http=IdleClosing, ws="none", **options))
        self._service = service
        self._grace_seconds = grace_seconds
        self._on_ready: Callable[[], None] | None = on_ready
        self._deadline = math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        is_first = self._deadline == math.inf
        self._deadline = time.monotonic() + (self._grace_seconds if sig == signal.SIGTERM and is_first else 0)
        if sig != signal.SIGTERM:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        service.kept.expire()
        if self._on_ready and "ready" in service.pool.states:
            self._on_ready()
            self._on_ready = None
        if self._deadline < math.inf and self._drain():
            # Closing them at once would drop the connections that asyncio has accepted and not yet set up.
            for listener in (each for server in self.servers for each in server.sockets):
                with contextlib.suppress(NotImplementedError):  # Windows' loop has no readers
                    asyncio.get_running_loop().remove_reader(listener.fileno())
            await asyncio.sleep(_LAST_REQUEST_SECONDS)
            return True
        return await super().on_tick(counter) or service.pool.start_error is not None

    def _drain(self) -> bool:
        """Go on stopping, and say whether nothing is left to wait for."""
        queue = self._service.queue
        now = time.monotonic()
        if queue.refusal != STOPPING:
            logging.getLogger("sdrt.server").info("stopping, within %.0f seconds", max(self._deadline - now, 0))
        queue.refuse(STOPPING, stop_running=now > self._deadline)
        return not queue.jobs() and now > self._service.kept.latest_end + _FETCH_SECONDS
