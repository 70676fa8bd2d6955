"""A worker in a process of its own, on Ray."""

import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from sdrt import cluster
from sdrt.cancelling import POLL_SECONDS
from sdrt.cluster import Actor, Cluster, Share
from sdrt.errors import CancelledError
from sdrt.server.events import Event, Report
from sdrt.server.library import Library
from sdrt.server.orders import Order, Worker
from sdrt.server.refusal import WorkerLostError


class _Ended(NamedTuple):
    error: BaseException | None


class ServingActor(Actor):
    """It carries out each order on a thread, and so can be asked for news and told to stop."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "sdrt-worker")
        self._worker: Worker | None = None
        self._news: queue.SimpleQueue[Event | _Ended] = queue.SimpleQueue()
        self._stop = threading.Event()

    def begin(self, make_library: Callable[[], Library], order: Order) -> None:
        def work() -> None:
            self._worker = self._worker or Worker(make_library())
            self._worker.run(order, self._news.put, self._stop)

        def end(done: Future[None]) -> None:
            self._news.put(_Ended(done.exception()))

        self._stop.clear()
        self._thread.submit(work).add_done_callback(end)

    def news(self, stop: bool) -> list[Event | _Ended]:
        """Wait a moment for an event, and return all that there are."""
        if stop:
            self._stop.set()
        try:
            first = self._news.get(timeout=4 * POLL_SECONDS)
        except queue.Empty:
            return []
        return [first, *(self._news.get() for _ in range(self._news.qsize()))]


class RayWorker:
    """Stands for an actor, which it starts when it is first needed."""

    def __init__(self, on: Cluster, share: Share, make_library: Callable[[int | None], Library]) -> None:
        """`make_library` runs in the actor, and is given its threads."""
        self._cluster = on
        self._share = share
        self._make_library = functools.partial(make_library, share.threads)
        self._actor: Any = None

    def run(self, order: Order, report: Report, stop: threading.Event) -> None:
        ray = self._cluster.ray
        try:
            if self._actor is None:
                self._start(stop)
            ray.get(self._actor.begin.remote(self._make_library, order))
            while True:
                for item in ray.get(self._actor.news.remote(stop.is_set())):
                    if not isinstance(item, _Ended):
                        report(item)
                    elif item.error:
                        raise item.error
                    else:
                        return
        except ray.exceptions.RayTaskError as error:
            raise cluster.worker_failed(error) from None
        except ray.exceptions.RayError:
            raise WorkerLostError("its process ended") from None

    def restart(self) -> bool:
        if self._actor is not None:
            self._cluster.ray.kill(self._actor)
            self._actor = None
        return True

    def _start(self, stop: threading.Event) -> None:
        ray = self._cluster.ray
        self._actor = self._cluster.start(ServingActor, self._share)
        settled = self._actor.settle.remote()
        deadline = time.monotonic() + cluster.PLACING_SECONDS
        while not ray.wait([settled], timeout=POLL_SECONDS)[0]:
            if stop.is_set():
                raise CancelledError("the server is stopping")
            if time.monotonic() > deadline:
                raise cluster.no_place()
        ray.get(settled)
