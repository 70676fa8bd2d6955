"""OpenAI's events for a request with `stream`: partial pictures, and then each finished one."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from PIL import Image

from sdrt.errors import SdrtError
from sdrt.server.jobs import Job, Picture
from sdrt.server.refusal import error_object
from sdrt.server.service import KEEP_ALIVE_SECONDS
from sdrt.server.uploads import base64_of

_NO_TOKENS = {"image_tokens": 0, "text_tokens": 0}
_USAGE = {"input_tokens": 0, "input_tokens_details": _NO_TOKENS, "output_tokens": 0, "total_tokens": 0}


async def wait_until_accepted(job: Job) -> None:
    """Give the model a moment to refuse the request, while that can still have its own status."""
    deadline = time.monotonic() + KEEP_ALIVE_SECONDS
    async for has_ended in job.changes(at_least_every=1):
        if has_ended and not job.pictures:
            job.raise_unless_succeeded()
        if job.accepted or time.monotonic() > deadline:
            return


async def messages(
    job: Job, prefix: str, partials: int, remarks: Callable[[], dict[str, Any]]
) -> AsyncIterator[tuple[str, Any] | None]:
    """`partials` previews come at even intervals through the job's steps."""

    def message(kind: str, picture: Picture, **more: Any) -> tuple[str, Any]:
        facts = {"type": f"{prefix}.{kind}", "b64_json": base64_of(picture.content), "created_at": int(time.time())}
        facts |= {"size": "{}x{}".format(*picture.size), "output_format": job.encoding.format}
        facts |= {"background": "opaque" if job.encoding.is_opaque else "auto", "quality": "auto"}
        return f"{prefix}.{kind}", facts | more

    def enlarged(preview: Image.Image, size: tuple[int, int]) -> Picture:
        return job.encoding(preview.resize(size, Image.Resampling.BICUBIC))

    partials_sent = pictures_sent = 0
    async for _ in job.changes(at_least_every=KEEP_ALIVE_SECONDS):
        done, total = job.progress
        is_due = partials_sent < partials and done * (partials + 1) >= total * (partials_sent + 1)
        if is_due and done < total and job.accepted and (preview := job.preview):
            picture = await asyncio.to_thread(enlarged, preview, job.accepted.size)
            yield message("partial_image", picture, partial_image_index=partials_sent)
            partials_sent += 1
        for picture in job.pictures[pictures_sent:]:
            yield message("completed", picture, seed=picture.info["seed"], usage=_USAGE, **remarks())
            pictures_sent += 1
        yield None
    try:
        job.raise_unless_succeeded()
    except SdrtError as error:
        yield "error", {"type": "error", "error": error_object(error)}
