"""Workers on Ray, for batches and for the server: joining a cluster, and giving each worker its share of it."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sdrt.errors import SdrtError

ATTEMPTS = 3  # at one piece of work, while its workers die
PLACING_SECONDS = 60  # for Ray to find room for a worker


class Share(NamedTuple):
    """One worker's resources: a GPU, or else a machine's processors or a part of them."""

    gpus: int
    cpus: float

    @property
    def threads(self) -> int | None:
        return None if self.gpus else max(int(self.cpus), 1)


class Actor:
    """The base of a worker. Its first call must be `settle`, which returns once it has a place."""

    def settle(self) -> None:
        import ray

        # Ray hides the other cards from CUDA and ROCm, but knows nothing of these two.
        if cards := ",".join(map(str, ray.get_gpu_ids())):
            os.environ["GGML_VK_VISIBLE_DEVICES"] = cards
            os.environ["MUSA_VISIBLE_DEVICES"] = cards


@dataclass(frozen=True)
class Cluster:
    ray: Any
    shares: list[Share]

    def start(self, kind: type[Actor], share: Share) -> Any:
        return self.ray.remote(kind).options(num_gpus=share.gpus, num_cpus=share.cpus).remote()


def no_place() -> SdrtError:
    return SdrtError(
        f"the Ray cluster has had no room for a worker for {PLACING_SECONDS} seconds. "
        "See `ray status`, and start a node with `ray start` or end other work."
    )


def worker_failed(error: Exception) -> SdrtError:
    return SdrtError(f"a worker failed. Is this sdrt installed on every machine?\n{error}")


@contextlib.contextmanager
def joined(address: str, workers: int | None, use_gpus: bool) -> Iterator[Cluster]:
    """Join a cluster, or with the address "local" start one. By default each GPU gets a worker, or each machine."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        # Ray reads this as it is imported. Otherwise, on Linux too, it swaps loopback for the machine's own address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    options = _local_options(use_gpus) if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (OSError, RuntimeError, ValueError) as error:  # among them, another version of Ray or of Python
        raise SdrtError(f"cannot join a Ray cluster at {address!r}: {error}. Check `ray status`.") from None
    try:
        ray.put(None)  # Ray imports more on first use, which fails if another thread is importing the same
        yield Cluster(ray, shares_of(_free_resources(ray), workers, use_gpus))
    finally:
        ray.shutdown()


def _local_options(use_gpus: bool) -> dict[str, Any]:
    """Ray would count cards that sdrt has no backend for, and miss some that Vulkan runs."""
    from sdrt.runtime.devices.discovery import gpu_names

    kinds = [name.partition(":")[0] for name in gpu_names()] if use_gpus else []
    cards = kinds.count(kinds[0]) if kinds else 0
    return {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_gpus": cards}


def _free_resources(ray: Any) -> list[dict[str, float]]:
    """What other work leaves of each node. Ray's public calls give only the sum."""
    from ray._private.state import available_resources_per_node

    free = available_resources_per_node()
    return [free.get(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]


def shares_of(nodes: Sequence[dict[str, float]], workers: int | None, use_gpus: bool) -> list[Share]:
    if use_gpus and (cards := sum(int(node.get("GPU", 0)) for node in nodes)):
        return [Share(1, 0)] * min(workers or cards, cards)
    if not (cores := [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]):
        raise SdrtError("the Ray cluster has no processors to spare. Start a worker node with `ray start`.")
    each = -(-(workers or 1) // len(cores))
    parts = [count // each or int(count / each * 100) / 100 for count in cores]
    return [Share(0, part) for part in (parts * each)[:workers]]
