"""The jobs that clients reach by id: while they run, and for a time after."""

import math
import threading
import time

from cachetools import TTLCache

from sdrt.server.jobs import Job
from sdrt.server.refusal import RefusalError

_BYTES_PER_JOB = 4096  # beside its pictures, which limits the number of those that have none


class KeptJobs:
    """Those that have ended go after so many `seconds`. If they pass `max_bytes`, the least recently used go sooner."""

    def __init__(self, seconds: float, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.latest_end = -math.inf
        self._live: dict[str, Job] = {}
        self._ended = TTLCache[str, Job](max_bytes, seconds, getsizeof=lambda job: min(_nbytes(job), max_bytes))
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> float:
        with self._lock:
            return self._ended.currsize

    def expire(self) -> None:
        with self._lock:
            self._ended.expire()

    def add(self, job: Job) -> None:
        with self._lock:
            self._live[job.id] = job

    def note_end(self, job: Job) -> None:
        with self._lock:
            if self._live.pop(job.id, None):
                self._ended[job.id] = job
                self.latest_end = time.monotonic()

    def get(self, job_id: str) -> Job:
        with self._lock:
            if job := self._live.get(job_id) or self._ended.get(job_id):
                return job
        raise RefusalError(404, "there is no such job. It has expired, or the server was restarted; submit it again.")

    def forget(self, job: Job) -> None:
        with self._lock:
            self._live.pop(job.id, None)
            self._ended.pop(job.id, None)


def _nbytes(job: Job) -> int:
    return _BYTES_PER_JOB + sum(len(each.content) + len(str(each.info)) for each in job.pictures)
