"""Answers in JSON, and errors in a form that the clients of both APIs can read."""

import json
from typing import Any

from fastapi import Response

from sdrt.errors import DeviceError, GgmlError, KernelError, OutOfMemoryError, SdrtError


class RefusalError(SdrtError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def answer(content: Any, status: int = 200) -> Response:
    """In ASCII, which holds even a lone surrogate from a request."""
    return Response(json.dumps(content), status, media_type="application/json")


def status_of(error: Exception) -> int:
    if isinstance(error, RefusalError):
        return error.status
    ours = isinstance(error, DeviceError | GgmlError | KernelError) and not isinstance(error, OutOfMemoryError)
    return 500 if ours else 400


def failure(error: Exception) -> Response:
    status = status_of(error)
    kind, message = "server_error" if status >= 500 else "invalid_request_error", str(error)[:2000]
    response = answer({"error": {"message": message, "type": kind}, "detail": message}, status)
    response.headers.update({429: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status, {}))
    return response
