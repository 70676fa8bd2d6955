"""The memory that a traced call needs, known before any of it is allocated."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sdrt.graph.tensor import Tensor, key_of
from sdrt.runtime.devices import memory
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.store import Key, size_of
from sdrt.runtime.plan import Plan


class Block(NamedTuple):
    weights: dict[Key, int]  # that only this plan uses
    values: int  # in its results

    @property
    def nbytes(self) -> int:
        return sum(self.weights.values())


@dataclass
class Footprint:
    """On one device."""

    weights: dict[Key, int] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    workspace: int = 0
    arrays: Counter[int] = field(default_factory=Counter)  # for each size, the most results that are alive at once
    alive: int = 0  # the most bytes of results at once

    @property
    def working(self) -> int:
        """All but the weights. Results are recycled by size, through a pool that frees what is over its limit."""
        never_freed = sum(size * count for size, count in self.arrays.items())
        return self.workspace + min(never_freed, self.alive + memory.POOL_LIMIT)


def footprints(
    plans: Sequence[Plan], last_use: Mapping[Hashable, Plan], uploaded: Mapping[Hashable, tuple[Tensor, Device]]
) -> dict[Device, Footprint]:
    """Of plans that run in turn. `last_use` has the last that reads each value, and `uploaded` arguments are kept."""
    found = {device: Footprint() for plan in plans for device in plan.devices}
    users = Counter(weight for plan in plans for weight in {id(held.weight) for held in plan.weights})
    alive = {key: (on, on.allocator.rounded(x.dtype.nbytes(x.shape))) for key, (x, on) in uploaded.items()}
    for plan in plans:
        for device, workspace in zip(plan.devices, plan.workspaces, strict=True):
            found[device].workspace = max(found[device].workspace, device.allocator.rounded(workspace))
        own = {}
        for held in plan.weights:
            size = found[plan.devices[-1 if held.on_cpu else 0]].weights[held.key] = size_of(held.weight, held.layout)
            if users[id(held.weight)] == 1 and not held.on_cpu:
                own[held.key] = size
        found[plan.device].blocks += [Block(own, sum(x.size for x in plan.graph.outputs))] if own else []
        for tensor, value in zip(plan.graph.outputs, plan.outputs, strict=True):
            nbytes = value.format.nbytes(value.shape)
            alive[key_of(tensor)] = plan.device, plan.device.allocator.rounded(nbytes)
        here, sizes = found[plan.device], [size for device, size in alive.values() if device is plan.device]
        here.arrays, here.alive = here.arrays | Counter(sizes), max(here.alive, sum(sizes))
        alive = {key: value for key, value in alive.items() if last_use.get(key) is not plan}
    return found


def joined(calls: Iterable[dict[Device, Footprint]]) -> dict[Device, Footprint]:
    """What lets each of these calls run in turn, with all their weights in place."""
    found: dict[Device, Footprint] = {}
    for device, each in (pair for call in calls for pair in call.items()):
        total = found.setdefault(device, Footprint())
        total.weights |= each.weights
        total.blocks += each.blocks
        total.workspace = max(total.workspace, each.workspace)
        total.arrays, total.alive = total.arrays | each.arrays, max(total.alive, each.alive)
    return found
