"""One trace of a function: its plans, the devices that they are on, and running them in turn."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Tensor, key_of
from sdrt.kernels.tuner import compiling_ahead
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.report import PlanReport, in_sequence
from sdrt.runtime.cutting import Shares, make_plans
from sdrt.runtime.devices.array import DeviceArray, to_device
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.store import Key
from sdrt.runtime.devices.streaming import Parcel, Streaming, Ticket
from sdrt.runtime.footprint import Footprint, footprints
from sdrt.runtime.plan import Argument, Plan
from sdrt.runtime.trees import map_leaves

Parcels: TypeAlias = dict[tuple[Device, bool, frozenset[Key]], Parcel]


class Traced:
    def __init__(self, graph: Graph, results: Any, shares: Shares, options: Options, cut: bool) -> None:
        """`results` is what the function returned."""
        self.graph, self.plans = make_plans(graph, shares, options, cut)
        moved = dict(zip(map(key_of, graph.outputs), self.graph.outputs, strict=True))
        self.results = map_leaves(lambda leaf: moved[key_of(leaf)] if isinstance(leaf, Tensor) else leaf, results)
        self._shared = _shared_arguments(self.graph, self.plans)
        self._uncompiled = [kernel for plan in self.plans[1:] for kernel in plan.kernels]
        self._last_use = {key_of(tensor): plan for plan in self.plans for tensor in plan.graph.inputs}

    @functools.cached_property
    def footprints(self) -> dict[Device, Footprint]:
        return footprints(self.plans, self._last_use, self._shared)

    def run(self, arguments: Sequence[Argument], visit: Callable[[Plan, list[Argument]], None] | None = None) -> Any:
        values: dict[Hashable, Argument] = dict(zip(map(key_of, self.graph.inputs), arguments, strict=True))
        returned: dict[Hashable, Argument] = {}
        if self._uncompiled:  # a block by itself has too few kernels to keep the cores busy
            with compiling_ahead(self._uncompiled):
                self._uncompiled = []
        values |= {key: to_device(values[key], device) for key, (_, device) in self._shared.items()}
        for plan in self.plans:
            keys = [key_of(tensor) for tensor in plan.graph.inputs]
            values |= {key: _for_device(values[key], plan.device) for key in keys}
            for tensor, result in zip(plan.graph.outputs, plan.run([values[key] for key in keys]), strict=True):
                values[key_of(tensor)] = result
                if self.graph.is_output(tensor):
                    returned[key_of(tensor)] = result
            if visit:
                visit(plan, [values[key] for key in keys])
            values = {key: value for key, value in values.items() if self._last_use.get(key, plan) is not plan}
        return map_leaves(lambda leaf: returned[key_of(leaf)] if isinstance(leaf, Tensor) else leaf, self.results)

    @functools.cached_property
    def report(self) -> PlanReport:
        return in_sequence([plan.report() for plan in self.plans])

    def labels(self, device: Device) -> list[str]:
        """Of the kernels on this device, and then "ggml" if it runs stock ops too."""
        kernels = {kernel for plan in self.plans for kernel, on in plan.placements() if on == device.name}
        return [*sorted(filter(None, kernels)), *["ggml"] * (None in kernels)]

    def stream(self, wanted: Mapping[Device, Streaming], known: Parcels) -> Parcels:
        """Give each plan its ticket, or none. Returns the parcels in use, which are those `known` where possible."""
        used, tickets = Parcels(), {}
        for device, streaming in wanted.items():
            parcels, staging = {}, device.streamer.staging if streaming.staged else None
            for plan in (plan for plan in self.plans if plan.device is device):
                if weights := [x for x in plan.weights if id(x.weight) in streaming.weights and not x.on_cpu]:
                    key = device, streaming.staged, frozenset(held.key for held in weights)
                    parcels[plan] = used[key] = known.get(key) or Parcel(weights, staging)
            turns = [(parcel, turn % streaming.slots) for turn, parcel in enumerate(parcels.values())]
            for plan, turn, following in zip(parcels, turns, turns[1:] + turns[:1], strict=True):
                tickets[plan] = Ticket(streaming, *turn, following)
        for plan in self.plans:
            plan.stream(tickets.get(plan))
        return used


def _shared_arguments(graph: Graph, plans: Sequence[Plan]) -> dict[Hashable, tuple[Tensor, Device]]:
    """Those to upload once, as each plan's own upload would queue behind streamed weights. Ids stay, to be checked."""
    readers = defaultdict(list)
    for plan in plans:
        for tensor in plan.graph.inputs:
            readers[key_of(tensor)].append(plan.device)
    return {
        key_of(x): (x, devices[0])
        for x in graph.inputs
        if x.dtype.is_float and len(devices := readers[key_of(x)]) > 1 and len(set(devices)) == 1 and devices[0].driver
    }


def _for_device(value: Argument, device: Device) -> Argument:
    return value.numpy() if isinstance(value, DeviceArray) and value.device is not device else value
