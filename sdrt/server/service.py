"""What the routes of every API do with a request: check it against the limits, queue its job, and wait for that."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse

from sdrt.declarations import checking
from sdrt.errors import SettingError
from sdrt.pictures.inputs import Size
from sdrt.server import events, orders
from sdrt.server.job_queue import JobQueue
from sdrt.server.jobs import Job, Status
from sdrt.server.kept_jobs import KeptJobs
from sdrt.server.library import Library
from sdrt.server.monitoring import Monitor
from sdrt.server.pool import AnyWorker, Pool
from sdrt.server.uploads import Upload

KEEP_ALIVE_SECONDS = 5  # between two messages of a stream, at most
_RETRY_SECONDS = 10  # that a job waits for its client to call again; OpenAI's waits up to 8


@dataclass(frozen=True)
class Limits:
    max_queue: int
    max_side: int
    max_batch: int
    keep_seconds: float
    keep_mib: int


class Service:
    def __init__(
        self, library: Library, workers: Sequence[AnyWorker], start: orders.Start, limits: Limits, monitor: Monitor
    ) -> None:
        self.library = library
        self.limits = limits
        self.monitor = monitor
        self.defaults = start.defaults  # for what a request does not say
        self.selected = library.first  # for the requests that name no model
        self.kept = KeptJobs(limits.keep_seconds, limits.keep_mib << 20)
        self.queue = JobQueue(limits.max_queue, len(workers), self._note_end)
        self.pool = Pool(workers, self.queue, start, library.without_paths)
        self._awaiting_retry: dict[str, tuple[Job, Request]] = {}  # with the request that left it
        self._watchers: set[asyncio.Task[None]] = set()

    async def generation(self, order: orders.Generate, source: Upload | None = None, **facts: Any) -> Job:
        """Check an order against the server's limits, and make its job. Its seed is random unless it has one.

        `source` is the picture that it starts from, whose size is the default. `facts` are fields of the job.
        """
        asked = {"seed": -1, "variation_seed": -1, **self.defaults, **checking.check(order.settings)}
        for seed in ("seed", "variation_seed") if asked.get("variation_strength") else ("seed",):
            if asked[seed] < 0:  # it is drawn here, so that a second attempt makes the same pictures
                asked[seed] = checking.random_seed()
        width, height = source.size if source else (0, 0)
        orders.check_side(max(asked.get("width", width), asked.get("height", height)), self.limits.max_side)
        if asked.get("batch_count", 1) > self.limits.max_batch:
            raise SettingError(f"this server makes up to {self.limits.max_batch} pictures for a request; ask for fewer")
        await asyncio.to_thread(self.library.check_loras, asked.get("prompt", ""))
        order.settings = asked
        order.max_side = self.limits.max_side
        job = Job(order, wanted=asked.get("batch_count", 1), **facts)
        order.format = job.encoding.format
        return job

    def enlarged_size(self, picture: Upload, scale: Any, name: str) -> Size:
        if not isinstance(scale, int | float) or not 1 <= scale <= 16:
            raise SettingError(f"{name} must be a number from 1 to 16; got {scale!r:.80}")
        orders.check_side(max(picture.size) * scale, self.limits.max_side)
        return round(picture.size[0] * scale), round(picture.size[1] * scale)

    def model_named(self, name: Any) -> str:
        return self.library.model_named(name) if name else self.selected

    async def described(self, request: Request, model: str, anew: bool = False) -> events.Described:
        """Say what a model is. One that has not been opened takes its turn in the queue."""
        if anew or model not in self.pool.models:
            await request.body()
            await self.run(request, Job(orders.Describe(model), wanted=0))
        described = self.pool.models[model]
        return described._replace(defaults={**described.defaults, **self.defaults})

    def keep(self, request: Request, job: Job) -> None:
        """Queue a job that goes on when its client leaves."""
        job.request_id = request.scope["request_id"]
        self.kept.add(job)
        try:
            self.queue.submit(job)
        except BaseException:
            self.kept.forget(job)
            raise

    def attach(self, request: Request, job: Job, fingerprint: str = "") -> Job:
        """Queue a job that is cancelled when its client leaves. The request's body must have been read.

        If OpenAI's client gives up at its time limit, its next request with this `fingerprint` gets the same job.
        """
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        if is_retry and fingerprint in self._awaiting_retry:
            job, _ = self._awaiting_retry.pop(fingerprint)
        else:
            job.request_id = request.scope["request_id"]
            self.queue.submit(job)
        watcher = asyncio.create_task(self._cancel_on_leaving(request, job, fingerprint))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return job

    async def run(self, request: Request, job: Job, fingerprint: str = "") -> Job:
        """Attach a job, and wait for it. Raises unless it succeeded."""
        job = self.attach(request, job, fingerprint)
        await job.ended()
        job.raise_unless_succeeded()
        return job

    async def _cancel_on_leaving(self, request: Request, job: Job, fingerprint: str) -> None:
        start = time.monotonic()
        await request.receive()  # which returns when the client has left, or has had its reply
        has_timed_out = time.monotonic() - start > 0.9 * _clients_time_limit(request)
        if fingerprint and has_timed_out and not job.has_ended and fingerprint not in self._awaiting_retry:
            self._awaiting_retry[fingerprint] = job, request
            await asyncio.sleep(_RETRY_SECONDS)
            if fingerprint not in self._awaiting_retry or self._awaiting_retry[fingerprint][1] is not request:
                return
            del self._awaiting_retry[fingerprint]
        self.queue.cancel(job)

    def _note_end(self, job: Job, status: Status) -> None:
        self.monitor.note_job(job, status)
        self.kept.note_end(job)


def _clients_time_limit(request: Request) -> float:
    try:
        return float(request.headers["x-stainless-read-timeout"])
    except (KeyError, ValueError):
        return math.inf


async def json_object(request: Request) -> dict[str, Any]:
    try:
        content = json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        raise SettingError(f"the request must be JSON: {error}") from None
    if not isinstance(content, dict):
        raise SettingError("the request must be a JSON object")
    return content


def event_stream(messages: AsyncIterator[tuple[str, Any] | None]) -> StreamingResponse:
    """Send server-sent events, each a name and its JSON. None is a comment, which keeps the connection open."""

    async def lines() -> AsyncIterator[str]:
        async for message in messages:
            yield f"event: {message[0]}\ndata: {json.dumps(message[1])}\n\n" if message else ":\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
