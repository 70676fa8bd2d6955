"""Making a batch's pictures on Ray. They come back to this process, which alone writes, so none appears twice."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from sdrt import cluster
from sdrt.batch.tasks import Made, Task, make
from sdrt.cluster import ATTEMPTS, Actor, Cluster, Share
from sdrt.errors import SdrtError
from sdrt.pipeline.pipeline import Pipeline

Load: TypeAlias = Callable[[int | None], Pipeline]  # runs in each worker, and is given its threads


class Worker(Actor):
    def load(self, load: Load, threads: int | None) -> SdrtError | None:
        try:
            self._pipeline = load(threads)
        except SdrtError as error:
            return error
        return None

    def make(self, task: Task) -> Made | SdrtError:
        return make(self._pipeline, task)


class _Call(NamedTuple):
    """What a worker is doing: waiting for a place, loading, or a task."""

    actor: Any
    share: Share
    has_place: bool
    task: Task | None = None


def shared_out(on: Cluster, load: Load, tasks: Sequence[Task]) -> Iterator[tuple[Task, Made | SdrtError]]:
    """A worker that dies is replaced, and its picture goes to whichever is free first."""
    ray = on.ray
    shares = on.shares[: len(tasks)]
    waiting = deque(tasks)
    calls: dict[Any, _Call] = {}
    idle: list[_Call] = []
    deaths = Counter[str | None]()

    def start(share: Share) -> None:
        actor = on.start(Worker, share)
        calls[actor.settle.remote()] = _Call(actor, share, has_place=False)

    for share in shares:
        start(share)
    while waiting or any(call.task for call in calls.values()):
        is_any_placed = any(call.has_place for call in calls.values())
        finished, _ = ray.wait(list(calls), timeout=None if is_any_placed else cluster.PLACING_SECONDS)
        if not finished:
            raise cluster.no_place()
        call = calls.pop(finished[0])
        task = call.task
        try:
            result = ray.get(finished[0])
        except ray.exceptions.RayTaskError as error:
            raise cluster.worker_failed(error) from None
        except ray.exceptions.RayError as error:
            logging.getLogger("sdrt").warning("a worker was lost, and is replaced")
            deaths[key := task and task.key] += 1
            if not task and deaths[key] >= ATTEMPTS * len(shares):
                raise cluster.worker_failed(error) from None
            if task and deaths[key] < ATTEMPTS:
                waiting.appendleft(task)
            elif task:
                yield task, SdrtError(f"{ATTEMPTS} workers died on it. Try a smaller size, or --max-ram.")
            ray.kill(call.actor)
            start(call.share)
        else:
            if not call.has_place:
                calls[call.actor.load.remote(load, call.share.threads)] = call._replace(has_place=True)
                continue
            if task:
                yield task, result
            elif result:
                raise result
            idle.append(call)
        while idle and waiting:
            call = idle.pop()._replace(task=waiting.popleft())
            calls[call.actor.make.remote(call.task)] = call
