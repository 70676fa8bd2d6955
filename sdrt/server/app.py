"""Putting the routes together, and listening."""

import socket
from collections.abc import Collection
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from sdrt.errors import SdrtError
from sdrt.server import a1111_routes, extras_routes, openai_routes
from sdrt.server.connections import IdleClosing
from sdrt.server.guard import PAGE, Guard
from sdrt.server.refusal import RefusalError, failure
from sdrt.server.service import Service

_UNREADABLE = RequestValidationError, ClientDisconnect, MemoryError


def make_app(service: Service, api_key: str | None, hosts: Collection[str], origins: Collection[str]) -> ASGIApp:
    """Put the routes behind the guard. Pages from the `origins` may call them."""
    app = FastAPI(openapi_url=None)  # its pages of documentation load from elsewhere
    app.include_router(openai_routes.router(service))
    app.include_router(a1111_routes.router(service))
    app.include_router(extras_routes.router(service))
    for path in PAGE:
        app.add_api_route(path, _page)
    for kind in (SdrtError, HTTPException, *_UNREADABLE, Exception):
        app.add_exception_handler(kind, _explained)
    origins = [name.lower().rstrip("/") for name in origins]
    guard = Guard(app, api_key, [name.lower() for name in hosts], origins)
    return CORSMiddleware(guard, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])


def _page(request: Request) -> Response:
    return FileResponse(Path(__file__).with_name("page") / PAGE[request.scope["path"]])


async def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RefusalError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
    elif isinstance(error, _UNREADABLE) and not isinstance(error, SdrtError):
        error = RefusalError(400, "the request is not valid, not whole, or too large")
    return failure(error if isinstance(error, SdrtError) else RefusalError(500, "sdrt failed; see the server's log"))


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise SdrtError(f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None


class Server(uvicorn.Server):
    def __init__(self, app: Any, service: Service) -> None:
        options: dict[str, Any] = {"log_level": "warning", "server_header": False, "timeout_graceful_shutdown": 3}
        super().__init__(uvicorn.Config(app, interface="asgi3", http=IdleClosing, ws="none", **options))
        self._worker = service.worker

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Clients get the pictures that are finished."""
        for job in self._worker.jobs():
            job.stopped = True
        super().handle_exit(sig, frame)
