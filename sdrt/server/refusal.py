"""Answers in JSON, and errors in a form that the clients of every API can read."""

import json
from typing import Any

from fastapi import Response

from sdrt.errors import DeviceError, GgmlError, KernelError, SdrtError

_RETRY = {"Retry-After": "5"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class RefusalError(SdrtError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


class WorkerLostError(DeviceError):
    """A worker's process has ended, or its device has failed."""


def answer(content: Any, status: int = 200) -> Response:
    """In ASCII, which holds even a lone surrogate from a request."""
    return Response(json.dumps(content), status, media_type="application/json")


def is_our_fault(error: BaseException) -> bool:
    """Whether it comes of a device or a bug, and not of the request."""
    if isinstance(error, MemoryError):
        return False
    return isinstance(error, DeviceError | GgmlError | KernelError) or not isinstance(error, SdrtError)


def status_of(error: BaseException) -> int:
    if isinstance(error, RefusalError):
        return error.status
    return 500 if is_our_fault(error) else 400


def error_object(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"message": str(error)[:2000], "type": kind, "status": status}


def failure(error: Exception) -> Response:
    content = error_object(error)
    response = answer({"error": content, "detail": content["message"]}, content["status"])
    response.headers.update(_HEADERS.get(content["status"], {}))
    return response
