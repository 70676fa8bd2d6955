"""The workers: a thread for each, which gives it jobs from the queue and deals with its failures."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, Protocol

from sdrt.cluster import ATTEMPTS
from sdrt.errors import CancelledError, SdrtError
from sdrt.server import events
from sdrt.server.job_queue import JobQueue
from sdrt.server.jobs import Job, Status
from sdrt.server.orders import Order, Probe, Start
from sdrt.server.refusal import RefusalError, WorkerLostError, is_our_fault, status_of

STOPPING = "the server is stopping; try again"
FAILED = "the server's device has failed; try again once it has been restarted"
_LOOK_SECONDS = 1  # between two looks at an idle worker
_RETRY_SECONDS = 10  # before a worker that could not start is started again
_log = logging.getLogger("sdrt.server")


class AnyWorker(Protocol):
    def run(self, order: Order, report: events.Report, stop: threading.Event) -> None: ...

    def restart(self) -> bool:
        """Drop its process, so that the next order starts another. False if that cannot be done."""


class _Nothing:
    """An order that shows whether a worker is still there."""

    def carry_out(self, worker: object, report: events.Report) -> None:
        pass


class Pool:
    def __init__(
        self, workers: Sequence[AnyWorker], queue: JobQueue, start: Start, without_paths: Callable[[str], str]
    ) -> None:
        self.states: list[Literal["starting", "ready", "failed"]] = ["starting"] * len(workers)
        self.memory = [events.Memory({})] * len(workers)
        self.models: dict[str, events.Described] = {}  # as each was when it was last opened
        self.start_error: BaseException | None = None  # of a worker, before any was ready
        self._workers = workers
        self._queue = queue
        self._start = start
        self._without_paths = without_paths
        self._was_ready = False
        self._closing = threading.Event()
        self._encoders = [ThreadPoolExecutor(1, "sdrt-encoder") for _ in workers]  # so that no device waits for a PNG
        self._threads = [
            threading.Thread(target=self._serve, args=[number], name="sdrt-worker", daemon=True)
            for number in range(len(workers))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def has_failed(self) -> bool:
        return all(state == "failed" for state in self.states)

    def close(self) -> None:
        self._queue.refuse(STOPPING, stop_running=True)
        self._closing.set()
        for thread in self._threads:
            thread.join(_RETRY_SECONDS)  # a download may not hear of it

    def _serve(self, number: int) -> None:
        worker = self._workers[number]
        while not self._closing.is_set():
            try:
                self._run(number, self._start, self._closing)
                self._set_state(number, "ready")
                self._take_jobs(number)
            except BaseException as error:
                if self._closing.is_set():
                    return
                if not self._was_ready:
                    self._queue.refuse(STOPPING)
                    self.start_error = error
                    return
                could_start = self.states[number] == "ready"
                _log.error("worker %d %s: %s", number, "was lost" if could_start else "cannot start", error)
                can_restart = worker.restart()
                self._set_state(number, "starting" if could_start and can_restart else "failed")
                if not can_restart:
                    return
                self._closing.wait(0 if could_start else _RETRY_SECONDS)

    def _set_state(self, number: int, state: Literal["starting", "ready", "failed"]) -> None:
        self.states[number] = state
        self._was_ready |= state == "ready"
        if self._queue.refusal != STOPPING:
            self._queue.refuse(FAILED if self.has_failed else None)

    def _take_jobs(self, number: int) -> None:
        while not self._closing.is_set():
            if job := self._queue.take(_LOOK_SECONDS):
                self._attempt(number, job)
            else:
                self._run(number, _Nothing(), self._closing)

    def _run(self, number: int, order: Order, stop: threading.Event, to_job: events.Report | None = None) -> None:
        def report(event: events.Event) -> None:
            if isinstance(event, events.Memory):
                self.memory[number] = event
            elif isinstance(event, events.Described):
                self.models[event.name] = event
            elif to_job:
                to_job(event)

        self._workers[number].run(order, report, stop)

    def _attempt(self, number: int, job: Job) -> None:
        """Raises if the worker is lost. The job then waits for another, which repeats its seeds."""
        encoder = self._encoders[number]
        encodings: list[Future[None]] = []
        to_skip = len(job.pictures)

        def report(event: events.Event) -> None:
            nonlocal to_skip
            if not isinstance(event, events.Made):
                job.note(event)
            elif to_skip:
                to_skip -= 1
            else:
                encodings.append(encoder.submit(job.add_picture, event.picture))

        def end(status: Status) -> None:
            for error in filter(None, (each.exception() for each in encodings)):
                job.error = self._for_client(error, job)
                status = "failed"
            self._queue.end(job, status)

        try:
            status = self._outcome(number, job, report)
        except WorkerLostError:
            encoder.submit(lambda: None).result()  # so that the next attempt knows how many pictures there are
            if job.attempts < ATTEMPTS:
                self._queue.put_back(job)
                raise
            job.error = RefusalError(500, f"{ATTEMPTS} workers were lost on this job; try a smaller size")
            self._queue.release(job)
            end("failed")
            raise
        self._queue.release(job)
        encoder.submit(end, status)

    def _outcome(self, number: int, job: Job, report: events.Report) -> Status:
        assert job.order
        try:
            self._run(number, job.order, job.stop, report)
        except CancelledError:
            return "cancelled"
        except WorkerLostError:
            raise
        except BaseException as error:  # the queue must outlive any job
            if is_our_fault(error):
                self._probe(number, error)
            job.error = self._for_client(error, job)
            return "failed"
        return "succeeded"

    def _probe(self, number: int, cause: BaseException) -> None:
        """Tell a job that failed from a device that has."""
        try:
            self._run(number, Probe(), self._closing)
        except Exception as error:
            if is_our_fault(error):
                raise WorkerLostError(str(cause)) from None

    def _for_client(self, error: BaseException, job: Job) -> RefusalError:
        """Make an error that names none of the server's folders, and holds no frames. The log gets the whole."""
        if not isinstance(error, SdrtError | MemoryError):
            _log.error("request %s failed", job.request_id, exc_info=error)
            return RefusalError(500, "sdrt failed; see the server's log")
        text = str(error) or "there is too little memory for this request; ask for less"
        message = self._without_paths(text)
        if message != text or is_our_fault(error):
            _log.warning("request %s: %s", job.request_id, text)
        return RefusalError(status_of(error), message)
