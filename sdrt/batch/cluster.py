"""Making a batch's pictures on Ray. They come back to this process, which alone writes, so none appears twice."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sdrt.batch.tasks import Made, Task, make
from sdrt.errors import SdrtError
from sdrt.pipeline.pipeline import Pipeline

_ATTEMPTS = 3
_log = logging.getLogger("sdrt")


class Worker:
    def load(self, load: Callable[[int | None], Pipeline], threads: int | None) -> SdrtError | None:
        try:
            self._pipeline = load(threads)
        except SdrtError as error:
            return error
        return None

    def make(self, task: Task) -> Made | SdrtError:
        return make(self._pipeline, task)


def on_ray(
    address: str, workers: int | None, use_gpus: bool, load: Callable[[int | None], Pipeline], tasks: Sequence[Task]
) -> Iterator[tuple[Task, Made | SdrtError]]:
    """`load` runs in each worker, and is given its threads."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        # Ray reads this as it is imported. Otherwise, on Linux too, it swaps loopback for the machine's own address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    local: dict[str, Any] = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (OSError, ValueError) as error:
        raise SdrtError(f"cannot reach a Ray cluster at {address!r}: {error}. Check `ray status`.") from None
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield from _shared_out(ray, _shares(nodes, workers, use_gpus)[: len(tasks)], load, deque(tasks))
    finally:
        ray.shutdown()


def _shares(nodes: Sequence[dict[str, float]], workers: int | None, use_gpus: bool) -> list[dict[str, float]]:
    """Each worker's resources: a GPU, or else a machine's processors or a part of them."""
    if use_gpus and (cards := int(sum(node.get("GPU", 0) for node in nodes))):
        return [{"num_gpus": 1, "num_cpus": 0}] * min(workers or cards, cards)
    if not (cores := [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]):
        raise SdrtError("the Ray cluster has no processors to spare. Start a worker node with `ray start`.")
    each = -(-(workers or 1) // len(cores))
    parts = [count // each or int(count / each * 100) / 100 for count in cores]
    return [{"num_cpus": part} for part in (parts * each)[:workers]]


def _shared_out(
    ray: Any, shares: list[dict[str, float]], load: Callable[[int | None], Pipeline], waiting: deque[Task]
) -> Iterator[tuple[Task, Made | SdrtError]]:
    """A worker that dies is replaced, and its picture goes to whichever is free first."""
    calls: dict[Any, tuple[Any, dict[str, float], Task | None]] = {}
    idle: list[tuple[Any, dict[str, float]]] = []
    deaths = Counter[str | None]()

    def start(share: dict[str, float]) -> None:
        actor = ray.remote(Worker).options(**share).remote()
        threads = None if "num_gpus" in share else max(int(share["num_cpus"]), 1)
        calls[actor.load.remote(load, threads)] = actor, share, None

    for share in shares:
        start(share)
    while waiting or any(task for *_, task in calls.values()):
        [call], _ = ray.wait(list(calls))
        actor, share, task = calls.pop(call)
        try:
            result = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise SdrtError(f"a worker failed. Is this sdrt installed on every machine?\n{error}") from None
        except ray.exceptions.RayError as error:
            _log.warning("a worker was lost, and is replaced")
            deaths[key := task and task.key] += 1
            if not task and deaths[key] >= _ATTEMPTS * len(shares):
                raise SdrtError(f"workers die as they start. Is sdrt installed on every machine?\n{error}") from None
            if task and deaths[key] < _ATTEMPTS:
                waiting.appendleft(task)
            elif task:
                yield task, SdrtError(f"{_ATTEMPTS} workers died on it. Try a smaller size, or --max-ram.")
            ray.kill(actor)
            start(share)
        else:
            if task:
                yield task, result
            elif result:
                raise result
            idle.append((actor, share))
        while idle and waiting:
            (actor, share), task = idle.pop(), waiting.popleft()
            calls[actor.make.remote(task)] = actor, share, task
