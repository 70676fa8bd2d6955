"""A job: an order, and what has come of it so far. Its worker's thread writes to it, and requests read it."""

import asyncio
import contextlib
import functools
import json
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from PIL import Image

from sdrt.pictures.reading import opaque
from sdrt.pictures.video import Video, usual_suffix
from sdrt.pictures.writing import encoded
from sdrt.server import events, fields
from sdrt.server.orders import Order
from sdrt.server.refusal import RefusalError

Status: TypeAlias = Literal["queued", "running", "succeeded", "cancelled", "failed"]
MEDIA_TYPES = {kind: f"image/{kind}" for kind in ("png", "jpeg", "webp", "gif")}
MEDIA_TYPES |= {kind: f"video/{kind}" for kind in ("mp4", "webm")}


class Picture(NamedTuple):
    content: bytes
    size: tuple[int, int]
    info: dict[str, Any]  # as `metadata.record` leaves it
    media_type: str = "image/png"

    @property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.info["sdrt"])["arguments"]) if "sdrt" in self.info else {}


@dataclass(frozen=True)
class Encoding:
    format: str = "png"  # if it is empty, that which is usual for a picture or a video
    quality: int | None = None
    is_opaque: bool = False  # pictures get white behind them

    def __call__(self, picture: Image.Image | Video) -> Picture:
        info: Any = picture.info
        if self.is_opaque and not isinstance(picture, Video):
            picture = opaque(picture, "white")
            picture.info = info
        kind = self.format or (usual_suffix()[1:] if isinstance(picture, Video) else "png")
        return Picture(encoded(picture, kind.upper(), quality=self.quality), picture.size, info, MEDIA_TYPES[kind])


@dataclass(eq=False)
class Job:
    order: Order | None  # which is dropped at the end, with its input pictures
    encoding: Encoding = field(default_factory=Encoding)
    task_id: str | None = None  # by which A1111's routes reach it: empty if its client gave none, None for never
    id: str = field(default_factory=lambda: secrets.token_hex(16))  # whoever knows it may fetch and cancel
    request_id: str = ""
    wanted: int = 1  # pictures

    status: Status = "queued"
    error: RefusalError | None = None
    stop: threading.Event = field(default_factory=threading.Event)
    attempts: int = 0
    submitted: float = field(default_factory=time.monotonic)
    started: float = 0
    stage: events.Stage | None = None
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by stage
    accepted: events.Accepted | None = None
    progress: events.Progress = field(default_factory=lambda: events.Progress(0, 0))
    preview: Image.Image | None = None  # save only a copy: Pillow cannot save one picture on two threads
    pictures: list[Picture] = field(default_factory=list)
    _listeners: set[Callable[[], Any]] = field(default_factory=set)

    @property
    def has_ended(self) -> bool:
        return self.status not in ("queued", "running")

    def begin(self) -> None:
        self.started = time.monotonic()
        self.seconds.setdefault("queue", self.started - self.submitted)
        self.attempts += 1
        self.stage = None
        self.status = "running"
        self._notify()

    def note(self, event: events.Event) -> None:
        match event:
            case events.Stage():
                if self.stage:
                    self.seconds[self.stage.name] += event.clock - self.stage.clock
                self.stage = event if event.name else None
            case events.Accepted():
                self.accepted = event
            case events.Progress():
                self.progress = event
            case events.Preview():
                self.preview = event.picture
        self._notify()

    def add_picture(self, picture: Image.Image) -> None:
        start = time.monotonic()
        self.pictures.append(self.encoding(picture))
        self.seconds["encode"] += time.monotonic() - start
        self._notify()

    def end(self, status: Status) -> None:
        self.order = self.preview = self.stage = None
        self.status = status
        self._notify()

    def raise_unless_succeeded(self) -> None:
        if self.error:
            raise RefusalError(self.error.status, str(self.error))  # a new one, whose frames the job does not hold
        if self.status != "succeeded":
            raise RefusalError(499, "the client left")  # nginx's status for that, which only the log sees

    def remarks(self, body: Mapping[str, Any], warnings: list[str], by_route: Collection[str]) -> dict[str, list[str]]:
        """Say what was not done as a request asked, for its reply."""
        if not self.accepted:
            return {"warnings": warnings, "ignored": []}
        ignored = fields.ignored(body, self.accepted.used, by_route)
        return {"warnings": [*warnings, *self.accepted.notices], "ignored": ignored}

    async def changes(self, at_least_every: float | None = None) -> AsyncGenerator[bool]:
        """Yield at once, and then after each change. Each is whether the job has ended, which the last has."""
        changed = asyncio.Event()
        listener = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        self._listeners.add(listener)
        try:
            while not self.has_ended:
                yield False
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), at_least_every)
                changed.clear()
        finally:
            self._listeners.discard(listener)
        yield True

    async def ended(self) -> None:
        async for _ in self.changes():
            pass

    def _notify(self) -> None:
        for listener in list(self._listeners):
            with contextlib.suppress(RuntimeError):  # its loop has closed
                listener()
