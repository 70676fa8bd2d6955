"""What the routes of both APIs do with a request: read it, check it, and wait for its job."""

import asyncio
import base64
import io
import json
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from PIL import Image

from sdrt.declarations import checking
from sdrt.errors import SettingError
from sdrt.pictures.reading import MAX_INPUT_PIXELS
from sdrt.server.jobs import Job, Picture, Worker, too_large
from sdrt.server.refusal import RefusalError


@dataclass(frozen=True)
class Service:
    worker: Worker
    max_side: int
    max_batch: int
    defaults: dict[str, Any] = field(default_factory=dict)  # for what a request does not say

    async def generate(self, request: Request, job: Job, source: Image.Image | None = None) -> list[Picture]:
        """Check a job against the server's limits, and run it. Its seed is random unless it has one.

        `source` is the picture that it starts from, whose size is the default.
        """
        asked = {"seed": -1, "variation_seed": -1, **self.defaults, **checking.check(job.settings or {})}
        own_size = source.size if source else (0, 0)
        if max(asked.get("width", own_size[0]), asked.get("height", own_size[1])) > self.max_side:
            raise too_large(self.max_side)
        if asked.get("batch_count", 1) > self.max_batch:
            raise SettingError(f"this server makes up to {self.max_batch} pictures for a request; ask for fewer")
        await asyncio.to_thread(self.worker.library.check_loras, asked.get("prompt", ""))
        job.settings = asked
        job.max_side = self.max_side
        return await self.run(request, job)

    async def run(self, request: Request, job: Job) -> list[Picture]:
        """The job is stopped if its client leaves. The request's body must have been read."""
        self.worker.submit(job)
        done = asyncio.wrap_future(job.result)
        left: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([done, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            self.worker.stop(job)
        return await asyncio.shield(done)


async def json_object(request: Request) -> dict[str, Any]:
    try:
        content = json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        raise SettingError(f"the request must be JSON: {error}") from None
    if not isinstance(content, dict):
        raise SettingError("the request must be a JSON object")
    return content


def open_picture(content: Any, name: str) -> Image.Image:
    """Read the header of a picture in bytes, base 64 or a data URL. It is decoded when its job runs."""
    try:
        raw = content if isinstance(content, bytes) else base64.b64decode(content.rpartition(",")[2])
        picture = Image.open(io.BytesIO(raw), formats=["PNG", "JPEG", "WEBP"])
    except Image.DecompressionBombError:
        picture = None
    except Exception:  # Pillow raises many kinds
        raise SettingError(f"{name} must be a PNG, JPEG or WebP picture") from None
    if not picture or picture.width * picture.height > MAX_INPUT_PIXELS:
        raise RefusalError(413, f"{name} has over {MAX_INPUT_PIXELS:,} pixels; make it smaller")
    return picture


def base64_of(content: bytes) -> str:
    return base64.b64encode(content).decode()
