"""The memory that a traced call needs, known before any of it is allocated."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sdrt.graph.tensor import key_of
from sdrt.runtime.devices import memory
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.packing import size_of
from sdrt.runtime.devices.store import WeightKey
from sdrt.runtime.plan import ExecutionPlan
from sdrt.runtime.schedule import device_of_weight


class LiveArray(NamedTuple):
    """An array that stays on a device from one plan to another."""

    device: Device
    nbytes: int


class Block(NamedTuple):
    """The weights that only one plan uses, which can therefore be streamed."""

    weights: dict[WeightKey, int]  # the bytes of each
    result_elements: int  # of that plan, as a measure of how long it computes

    @property
    def nbytes(self) -> int:
        return sum(self.weights.values())


@dataclass
class Footprint:
    """What a call needs on one device."""

    weights: dict[WeightKey, int] = field(default_factory=dict)  # the bytes of each
    blocks: list[Block] = field(default_factory=list)
    workspace: int = 0
    # The most results that are alive at once: their number for each size, and their bytes in all.
    peak_result_counts: Counter[int] = field(default_factory=Counter)
    peak_result_bytes: int = 0
    kept: int = 0  # the bytes of arrays that the caller keeps there between calls

    @property
    def working(self) -> int:
        """The bytes of all but the weights.

        Results are reused by size, through a pool that frees what is over its limit.
        """
        if_never_freed = sum(size * count for size, count in self.peak_result_counts.items())
        with_full_pool = self.peak_result_bytes + memory.POOL_LIMIT
        return self.workspace + self.kept + min(if_never_freed, with_full_pool)


def footprints(
    plans: Sequence[ExecutionPlan],
    last_reader: Mapping[Hashable, ExecutionPlan],
    uploaded: Mapping[Hashable, LiveArray],
) -> dict[Device, Footprint]:
    """Work out what plans that run in turn need on each device.

    last_reader: for each value, the plan after which it is freed.
    uploaded: the arguments that are copied to a device before the first plan.
    """
    by_device: dict[Device, Footprint] = {}
    for plan in plans:
        for device, workspace in zip(plan.devices, plan.measurement.workspaces, strict=True):
            footprint = by_device.setdefault(device, Footprint())
            footprint.workspace = max(footprint.workspace, device.allocator.rounded(workspace))
    _add_weights(by_device, plans)
    _add_results(by_device, plans, last_reader, uploaded)
    return by_device


def _add_weights(by_device: dict[Device, Footprint], plans: Sequence[ExecutionPlan]) -> None:
    plans_using: Counter[int] = Counter()
    for plan in plans:
        plans_using.update({id(bound.weight) for bound in plan.program.weights})

    for plan in plans:
        streamable = {}
        for bound in plan.program.weights:
            size = size_of(bound.weight, bound.layout)
            by_device[device_of_weight(bound, plan.devices)].weights[bound.key] = size
            if plans_using[id(bound.weight)] == 1 and not bound.on_cpu:
                streamable[bound.key] = size
        if streamable:
            result_elements = sum(tensor.size for tensor in plan.graph.outputs)
            by_device[plan.device].blocks.append(Block(streamable, result_elements))


def _add_results(
    by_device: dict[Device, Footprint],
    plans: Sequence[ExecutionPlan],
    last_reader: Mapping[Hashable, ExecutionPlan],
    uploaded: Mapping[Hashable, LiveArray],
) -> None:
    """Follow which arrays are alive after each plan, and record the peaks."""
    alive = dict(uploaded)
    for plan in plans:
        device = plan.device
        for tensor, value in zip(plan.graph.outputs, plan.program.outputs, strict=True):
            alive[key_of(tensor)] = LiveArray(device, value.format.nbytes(value.shape))

        sizes = [device.allocator.rounded(array.nbytes) for array in alive.values() if array.device is device]
        footprint = by_device[device]
        footprint.peak_result_counts |= Counter(sizes)  # the larger count for each size
        footprint.peak_result_bytes = max(footprint.peak_result_bytes, sum(sizes))
        alive = {key: array for key, array in alive.items() if last_reader.get(key) is not plan}


def joined(calls: Iterable[dict[Device, Footprint]]) -> dict[Device, Footprint]:
    """Combine footprints into one that lets each call run in turn, with all their weights in place."""
    by_device: dict[Device, Footprint] = {}
    for call in calls:
        for device, footprint in call.items():
            total = by_device.setdefault(device, Footprint())
            total.weights |= footprint.weights
            total.blocks += footprint.blocks
            total.workspace = max(total.workspace, footprint.workspace)
            total.peak_result_counts |= footprint.peak_result_counts
            total.peak_result_bytes = max(total.peak_result_bytes, footprint.peak_result_bytes)
    return by_device
