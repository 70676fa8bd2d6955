"""The queue, and the one thread that holds the model and works through it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from PIL import Image

from sdrt.errors import SdrtError
from sdrt.pictures.writing import encoded
from sdrt.pipeline.pipeline import Pipeline
from sdrt.runtime.devices.interrupts import checking
from sdrt.server.library import Library
from sdrt.server.refusal import RefusalError, status_of

# Given the model's defaults, it returns more settings. It runs when its job does, so waiting jobs decode no pictures.
Prepare: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]


class Picture(NamedTuple):
    content: bytes
    info: dict[str, Any]  # as `metadata.record` leaves it


class _StoppedError(Exception):
    pass


@dataclass(eq=False)
class Job:
    """Without `settings`, it selects its model for the jobs that name none."""

    settings: dict[str, Any] | None
    model: str | None = None
    format: str = "PNG"
    id: str | None = None  # by which its client watches and stops it: empty for A1111's without one, None for never
    prepare: Prepare | None = None
    result: Future[list[Picture]] = field(default_factory=Future)
    stopped: bool = False
    started: float = 0
    steps: tuple[int, int] = (0, 0)  # done, and in all
    preview: Image.Image | None = None


class Worker:
    def __init__(self, library: Library, limit: int, update: bool = False) -> None:
        """`limit` jobs may wait. `update` asks the hub, once, for the first model's newest version."""
        self.library, self.selected, self._limit = library, library.first, limit
        self._loaded: tuple[str, Pipeline] = library.first, library.load(library.first, update)
        self.defaults = self._loaded[1].defaults  # of the selected model
        self._jobs, self._changed = deque[Job](), threading.Condition()  # the first is running
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="sdrt worker", daemon=True)
        self._thread.start()

    def jobs(self) -> list[Job]:
        with self._changed:
            return list(self._jobs)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise RefusalError(503, "the server is stopping")
            if len(self._jobs) > self._limit:
                raise RefusalError(429, f"{self._limit} jobs are waiting already; try again later")
            self._jobs.append(job)
            self._changed.notify()

    def stop(self, job: Job) -> None:
        """It ends with the pictures that it has finished."""
        with self._changed:
            job.stopped = True
            if job in self._jobs and job is not self._jobs[0]:
                self._jobs.remove(job)
                job.result.set_result([])

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in self.jobs():
                self.stop(job)
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if not self._jobs:
                    return
            self._finish(self._jobs[0])

    def _finish(self, job: Job) -> None:
        pictures: list[Picture] = []
        failure: BaseException | None = None
        try:
            self._run(job, pictures)
        except _StoppedError:
            pass
        except SdrtError as error:
            message = self.library.without_paths(str(error))
            if message != str(error):
                logging.getLogger("sdrt").warning("%s", error)
            failure = RefusalError(status_of(error), message)
        except MemoryError as error:
            failure = error.with_traceback(None)  # its frames hold the job's pictures
        except BaseException as error:  # the queue must outlive any job
            failure = error
        with self._changed:
            self._jobs.popleft()
        job.result.set_exception(failure) if failure else job.result.set_result(pictures)

    def _run(self, job: Job, pictures: list[Picture]) -> None:
        def check() -> None:
            if job.stopped:
                raise _StoppedError

        def progress(done: int, total: int) -> None:
            job.steps = done, total
            check()

        def preview(picture: Image.Image) -> None:
            job.preview = picture

        check()
        job.started = time.monotonic()
        if (name := job.model or self.selected) != self._loaded[0]:
            pipeline = self.library.load(name)  # which only maps it, so the old one stays if this fails
            self._loaded[1].close()
            self._loaded = name, pipeline
        if job.settings is None:
            self.selected, self.defaults = name, self._loaded[1].defaults
            return
        pipeline = self._loaded[1]
        prepared = job.prepare(pipeline.defaults) if job.prepare else {}
        with checking(check):
            for picture in pipeline.stream(**prepared | job.settings, progress=progress, preview=preview):
                pictures.append(Picture(encoded(picture, job.format), picture.info))  # type: ignore[arg-type]
