"""The queue, and the one thread that holds the model and works through it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from PIL import Image

from sdrt.declarations.limits import MAX_SIDE
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import Settings
from sdrt.errors import SdrtError, SettingError
from sdrt.pictures.reading import opaque
from sdrt.pictures.writing import encoded
from sdrt.pipeline.pipeline import Pipeline
from sdrt.runtime.devices.interrupts import checking
from sdrt.server import fields
from sdrt.server.library import Library
from sdrt.server.refusal import RefusalError, status_of

# Given the pipeline, it returns more settings. It runs when its job does, so waiting jobs decode no pictures.
Prepare: TypeAlias = Callable[[Pipeline], dict[str, Any]]


class Picture(NamedTuple):
    content: bytes
    info: dict[str, Any]  # as `metadata.record` leaves it


class _StoppedError(Exception):
    pass


@dataclass(eq=False)
class Job:
    """A request for pictures. Without `settings`, it selects its model for the jobs that name none."""

    settings: dict[str, Any] | None
    model: str | None = None
    format: str = "PNG"
    id: str | None = None  # by which its client watches and stops it: empty for A1111's without one, None for never
    prepare: Prepare | None = None
    check: Callable[[Settings], None] | None = None  # may refuse the settings, once they are complete
    task: Callable[[], Image.Image] | None = None  # makes its picture, in the model's place
    vae: Path | None = None  # in place of the model's own
    quality: int | None = None
    is_opaque: bool = False  # its pictures get white behind them
    max_side: int = MAX_SIDE  # after hires fix and upscaling, whose size may follow from the model's
    notices: Sequence[str] = ()
    used: Collection[str] | None = None  # the arguments that had a bearing on its pictures, once that is known
    result: Future[list[Picture]] = field(default_factory=Future)
    stopped: bool = False
    started: float = 0
    steps: tuple[int, int] = (0, 0)  # done, and in all
    preview: Image.Image | None = None

    def remarks(self, body: Mapping[str, Any], warnings: list[str], by_route: Collection[str]) -> dict[str, list[str]]:
        """Say what was not done as a request asked, for its reply."""
        ignored = [] if self.used is None else fields.ignored(body, self.used, by_route)
        return {"warnings": [*warnings, *self.notices], "ignored": ignored}


def too_large(max_side: int) -> SettingError:
    return SettingError(f"this server makes pictures of up to {max_side} pixels a side; ask for less")


class Worker:
    """Works through the queue on a thread of its own."""

    def __init__(self, library: Library, limit: int, update: bool = False) -> None:
        """`limit` jobs may wait. `update` asks the hub, once, for the first model's newest version."""
        self.library = library
        self.selected = library.first
        self._limit = limit
        self.pipeline = library.load(library.first, update=update)
        self._vae: Path | None = None
        self.defaults = self.pipeline.defaults  # of the selected model
        self._jobs = deque[Job]()  # the first is running
        self._changed = threading.Condition()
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
        """Stop a job. It ends with the pictures that it has finished."""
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
        if failure:
            job.result.set_exception(failure)
        else:
            job.result.set_result(pictures)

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
        if job.task:
            with checking(check):
                pictures.append(_encoded(job.task(), job))
            return
        name = job.model or self.selected
        self._switch_to(name, job.vae)
        if job.settings is None:
            self.selected = name
            self.defaults = self.pipeline.defaults
            return

        arguments = (job.prepare(self.pipeline) if job.prepare else {}) | job.settings
        request = self.pipeline.checker()(arguments)
        last_pass = request.passes[-1].settings
        is_models_size = not (request.settings.hires or arguments.keys() & PICTURES or request.extras.upscale_model)
        if not is_models_size and max(*request.size, last_pass.width, last_pass.height) > job.max_side:
            raise too_large(job.max_side)
        if job.check:
            job.check(request.settings)
        job.notices = request.notices
        job.used = {*request.recorded, *(name for name in PICTURES if arguments.get(name) is not None)}
        with checking(check):
            for picture in self.pipeline.stream(**arguments, progress=progress, preview=preview):
                pictures.append(_encoded(picture, job))

    def _switch_to(self, name: str, vae: Path | None) -> None:
        if (name, vae) != (self.pipeline.name, self._vae):
            pipeline = self.library.load(name, vae)  # which only maps it, so the old one stays if this fails
            self.pipeline.close()
            self.pipeline = pipeline
            self._vae = vae


def _encoded(picture: Image.Image, job: Job) -> Picture:
    info: Any = picture.info
    if job.is_opaque:
        picture = opaque(picture, "white")
        picture.info = info
    return Picture(encoded(picture, job.format, quality=job.quality), info)
