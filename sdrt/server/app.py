"""Putting the routes together, behind the middleware."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

import sdrt
from sdrt.errors import SdrtError
from sdrt.server import a1111_routes, extras_routes, job_routes, openai_routes, schema, status_routes
from sdrt.server.guard import Guard
from sdrt.server.monitoring import REQUEST_ID, Monitored
from sdrt.server.pool import STOPPING
from sdrt.server.refusal import RefusalError, failure
from sdrt.server.service import Service

_UNREADABLE = RequestValidationError, ClientDisconnect, MemoryError
_PAGE = {f"/{path.name}".removesuffix("index.html"): path for path in Path(__file__).with_name("page").iterdir()}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        described = super().openapi()
        described["components"]["securitySchemes"] = schema.SECURITY
        return described


def make_app(service: Service, api_key: str | None, hosts: Collection[str], origins: Collection[str]) -> ASGIApp:
    """Pages from the `origins` may call the routes."""
    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = _App(title="sdrt", version=sdrt.__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    for module in (job_routes, openai_routes, a1111_routes, extras_routes, status_routes):
        app.include_router(module.router(service))
    for path in _PAGE:
        app.add_api_route(path, _page, include_in_schema=False)
    for kind in (SdrtError, HTTPException, *_UNREADABLE, Exception):
        app.add_exception_handler(kind, _explained)

    origins = [name.lower().rstrip("/") for name in origins]
    guard = Guard(app, api_key, [name.lower() for name in hosts], origins, [*_PAGE, "/openapi.json"])
    guard.is_stopping = lambda: service.queue.refusal == STOPPING
    shared = CORSMiddleware(
        guard,
        allow_origins=origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=[REQUEST_ID, "Retry-After", "Location"],
    )
    return Monitored(shared, service.monitor)


def _page(request: Request) -> Response:
    return FileResponse(_PAGE[request.scope["path"]])


async def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = failure(RefusalError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}"))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, _UNREADABLE) and not isinstance(error, SdrtError):
        error = RefusalError(400, "the request is not valid, not whole, or too large")
    return failure(error if isinstance(error, SdrtError) else RefusalError(500, "sdrt failed; see the server's log"))
