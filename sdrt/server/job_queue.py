"""The one queue of jobs, from which every worker takes its next."""

import threading
from collections import deque
from collections.abc import Callable

from sdrt.server.jobs import Job, Status
from sdrt.server.refusal import RefusalError


class JobQueue:
    def __init__(self, max_waiting: int, workers: int, on_end: Callable[[Job, Status], None]) -> None:
        """`on_end` is told of each job just before its clients are."""
        self.refusal: str | None = None  # why it takes no jobs
        self._max_waiting = max_waiting
        self._workers = workers
        self._on_end = on_end
        self._waiting = deque[Job]()
        self._running: list[Job] = []
        self._finishing: list[Job] = []  # whose pictures are being encoded, while their workers go on
        self._changed = threading.Condition()

    def jobs(self) -> list[Job]:
        """List those that have not ended, the furthest on first."""
        with self._changed:
            return [*self._finishing, *self._running, *self._waiting]

    def position(self, job: Job) -> int:
        """Return 1 for the job that is next, and 0 for one that waits no more."""
        with self._changed:
            return self._waiting.index(job) + 1 if job in self._waiting else 0

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.refusal:
                raise RefusalError(503, self.refusal)
            if len(self._waiting) + len(self._running) >= self._max_waiting + self._workers:
                raise RefusalError(429, f"{self._max_waiting} jobs are waiting already; try again later")
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job, error: RefusalError | None = None) -> None:
        """End a job with the pictures that it has finished. With an `error`, it counts as failed."""
        with self._changed:
            if job in self._waiting or job in self._running:
                job.error = job.error or error
                job.stop.set()
            if job in self._waiting:
                self.end(job, "cancelled")

    def refuse(self, reason: str | None, stop_running: bool = False) -> None:
        """Take no more jobs, and tell those that wait to try again. Without a `reason`, take jobs once more."""
        with self._changed:
            self.refusal = reason
            for job in [*self._waiting, *(self._running if stop_running else ())] if reason else ():
                self.cancel(job, RefusalError(503, str(reason)))

    # For workers

    def take(self, seconds: float) -> Job | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, seconds):
                return None
            job = self._waiting.popleft()
            self._running.append(job)
            job.begin()
            return job

    def put_back(self, job: Job) -> None:
        """Let another worker have a job whose own was lost."""
        with self._changed:
            self._running.remove(job)
            self._waiting.appendleft(job)
            job.status = "queued"
            if self.refusal or job.stop.is_set():
                self.cancel(job, RefusalError(503, self.refusal) if self.refusal else None)
            self._changed.notify()

    def release(self, job: Job) -> None:
        """Note that a job's worker is done with it."""
        with self._changed:
            self._running.remove(job)
            self._finishing.append(job)

    def end(self, job: Job, status: Status) -> None:
        with self._changed:
            if status == "succeeded":
                job.error = None  # it was told to stop too late
            status = "failed" if job.error else status
            self._on_end(job, status)
            (self._waiting if job in self._waiting else self._finishing).remove(job)
            job.end(status)
