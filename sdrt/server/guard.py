"""Who may talk to the server, and how much they may send."""

import asyncio
import base64
import contextlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdrt.server.refusal import RefusalError, failure

MAX_BODY = 32 << 20
MAX_REQUESTS = 256  # that are being answered at once
_BODY_SECONDS = 30  # between two pieces of a body
_PROBES = ("/health", "/ready")  # which a crowd must not keep from being answered
_ALWAYS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; media-src data:; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@dataclass
class Guard:
    """Middleware that refuses a foreign host or origin, a wrong key, a body too large or too slow, and a crowd."""

    app: ASGIApp
    api_key: str | None
    hosts: Collection[str]  # names beside localhost and the address that was connected to
    origins: Collection[str]
    public: Collection[str] = ()  # the paths that need no key, beside the probes'
    is_stopping: Callable[[], bool] = lambda: False  # if so, no connection is kept for another request
    _requests: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0
        is_whole = False

        async def receive_within_limit() -> Message:
            nonlocal received, is_whole
            try:
                message = await asyncio.wait_for(receive(), None if is_whole else _BODY_SECONDS)
            except TimeoutError:
                raise RefusalError(408, "the request's body stopped coming; send it again") from None
            is_whole = not message.get("more_body")
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_ALWAYS | ({"Connection": "close"} if self.is_stopping() else {}))
            await send(message)

        try:
            self._check(scope, Headers(scope=scope))
        except RefusalError as error:
            return await failure(error)(scope, receive, send_with_headers)
        if scope["method"] == "OPTIONS":  # by which SillyTavern asks whether a server is there
            return await Response(status_code=204)(scope, receive, send_with_headers)
        self._requests += 1
        try:
            return await self.app(scope, receive_within_limit, send_with_headers)
        finally:
            self._requests -= 1

    def _check(self, scope: Scope, headers: Headers) -> None:
        """Raise for a request that may not be served. A web page may have pointed a foreign name at this machine."""
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        name = re.sub(r":\d*$", "", host).strip("[]")
        if not (is_loopback(name) or name in (*self.hosts, (scope.get("server") or [None])[0])):
            raise RefusalError(
                403, f"this server does not answer to {name!r}; start it with --allow-host for that name"
            )
        if origin and origin not in (*self.origins, f"http://{host}", f"https://{host}"):
            raise RefusalError(403, f"pages from {origin!r} may not call this server; start it with --allow-origin")
        is_public = scope["method"] == "OPTIONS" or scope["path"] in (*_PROBES, *self.public)
        if self.api_key and not is_public:
            self._check_key(headers.get("authorization", ""))
        if self._requests >= MAX_REQUESTS and scope["path"] not in _PROBES:
            raise RefusalError(503, f"this server is answering {MAX_REQUESTS} requests already; try again later")
        length = headers.get("content-length", "")
        if length.isdecimal() and len(length) < 100:
            _check_size(int(length))

    def _check_key(self, authorization: str) -> None:
        if not authorization:
            raise RefusalError(401, "this server needs its API key, as a Bearer token or as the password of Basic")
        scheme, _, token = authorization.encode("latin-1").partition(b" ")
        offered = [token.strip()] if scheme.lower() == b"bearer" else []
        if scheme.lower() == b"basic":
            with contextlib.suppress(ValueError):
                pair = base64.b64decode(token)
                offered = [pair, pair.partition(b":")[2]]
        if not any(hmac.compare_digest(each, (self.api_key or "").encode(errors="replace")) for each in offered):
            raise RefusalError(401, "that is not this server's API key")


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_BODY:
        raise RefusalError(413, f"a request may have {MAX_BODY >> 20} MiB; send a smaller picture")
