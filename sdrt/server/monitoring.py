"""The log's line for each request and job, and the metrics."""

import datetime
import json
import logging
import re
import secrets
import time
from collections import Counter as Tally
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdrt.server.jobs import Job, Status
from sdrt.server.orders import Generate
from sdrt.server.pool import Pool

REQUEST_ID = "X-Request-ID"
_PLAIN = re.compile(r"[\w./:{}+-]{1,200}", re.ASCII)
_JOB_ID = re.compile(r"(?<=/jobs/)[^/]+")  # with which a reader of the log could fetch the pictures
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_log = logging.getLogger("sdrt.server")


class Monitor:
    def __init__(self, log_prompts: bool = False) -> None:
        self._log_prompts = log_prompts
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "sdrt", "registry": self._registry}
        self._requests = Counter("requests", "Requests answered", ["route", "status"], **ours)
        self._request_seconds = Histogram("request_seconds", "Time to answer", ["route"], buckets=_SECONDS, **ours)
        self._jobs = Counter("jobs_ended", "Jobs that have ended", ["status"], **ours)
        self._errors = Counter("job_errors", "Jobs that failed, by HTTP status", ["status"], **ours)
        self._pictures = Counter("pictures", "Pictures made", **ours)
        self._stages = Histogram("stage_seconds", "A job's time in each stage", ["stage"], buckets=_SECONDS, **ours)
        self._queue = Gauge("jobs", "Jobs that have not ended", ["status"], **ours)
        self._workers = Gauge("workers", "Workers in each state", ["state"], **ours)
        self._memory = Gauge("memory_bytes", "Memory of each worker", ["worker", "device", "use"], **ours)
        self._kept = Gauge("kept_bytes", "Results that are kept to be fetched", **ours)

    def metrics(self, jobs: Sequence[Job], pool: Pool, kept_bytes: float) -> bytes:
        statuses = Tally[str](job.status for job in jobs)
        for status in ("queued", "running"):
            self._queue.labels(status).set(statuses[status])
        for state in ("starting", "ready", "failed"):
            self._workers.labels(state).set(Tally[str](pool.states)[state])
        self._memory.clear()
        for worker, memory in enumerate(pool.memory):
            for (device, use), nbytes in memory.nbytes.items():
                self._memory.labels(worker, device, use).set(nbytes)
        self._kept.set(kept_bytes)
        return generate_latest(self._registry)

    def note_job(self, job: Job, status: Status) -> None:
        self._jobs.labels(status).inc()
        self._pictures.inc(len(job.pictures))
        facts: dict[str, Any] = {"request": job.request_id, "kind": type(job.order).__name__.lower(), "status": status}
        if job.error:
            self._errors.labels(job.error.status).inc()
            facts["error"] = job.error.status
        facts |= {"model": getattr(job.order, "model", None), "pictures": len(job.pictures)}
        if job.accepted:
            facts |= {"size": "{}x{}".format(*job.accepted.size), "steps": job.progress.done}
        for stage, seconds in job.seconds.items():
            self._stages.labels(stage).observe(seconds)
            facts[f"{stage}_s"] = round(seconds, 3)
        if self._log_prompts and isinstance(job.order, Generate):
            facts["prompt"] = job.order.settings.get("prompt")
        _log_line("job", facts)

    def note_request(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")  # the template, so that labels are few
        self._requests.labels(route, status).inc()
        self._request_seconds.labels(route).observe(seconds)
        facts = {"request": scope["request_id"], "client": (scope.get("client") or [None])[0]}
        facts |= {"method": scope["method"], "path": _JOB_ID.sub("{id}", scope["path"][:200])}
        _log_line("request", facts | {"status": status, "seconds": round(seconds, 3)})


def _log_line(event: str, facts: dict[str, Any]) -> None:
    """Write key=value pairs. Any value that could pass for something else is quoted as in JSON."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    texts = {key: str(value) for key, value in {"time": now, "event": event, **facts}.items() if value is not None}
    _log.info("%s", " ".join(f"{key}={x if _PLAIN.fullmatch(x) else json.dumps(x)}" for key, x in texts.items()))


@dataclass
class Monitored:
    """Middleware that gives each request an id, or keeps the one that a proxy gave, and notes how it ended."""

    app: ASGIApp
    monitor: Monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given = Headers(scope=scope).get(REQUEST_ID, "")
        scope["request_id"] = given if _PLAIN.fullmatch(given) else secrets.token_hex(8)
        start = time.monotonic()
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[REQUEST_ID] = scope["request_id"]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            self.monitor.note_request(scope, status, time.monotonic() - start)
