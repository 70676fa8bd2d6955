"""Planning a generation's memory by rehearsing it: networks are traced and measured, and answer with zeros.

Each function only has to fit by itself. When its turn comes, the weights of others make way, the oldest first.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sdrt.graph.dtypes import activation_type
from sdrt.graph.tensor import Tensor
from sdrt.pipeline.memory import fitting
from sdrt.pipeline.memory.budget import Budget
from sdrt.pipeline.memory.fitting import Fit
from sdrt.pipeline.memory.report import MemoryPlan, PartPlan
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.footprint import Footprint, joined
from sdrt.runtime.jit import Jitted
from sdrt.runtime.traced import Traced
from sdrt.runtime.trees import map_leaves

_LOADING_COPIES = 3  # of the largest weight: the file's pages, its values and its layout
_WRITABLE_BYTES = 256 << 20  # larger stand-in results take no memory at all


@dataclass
class _Calls:
    arguments: dict[Traced, tuple[Any, ...]] = field(default_factory=dict)  # one call for each trace
    host_bytes: int = 0


@dataclass(frozen=True)
class _Way:
    jitted: Jitted
    traces: list[Traced]
    fits: dict[Device, Fit]
    host_bytes: int  # beside sdrt's buffers

    def need(self, device: Device) -> int:
        return self.fits[device].nbytes + self.host_bytes * (device.kind == "cpu")


class Planner:
    """One for each pipeline, which holds its lock."""

    def __init__(self, budget: Budget, devices: Sequence[Device]) -> None:
        self.budget, self._devices = budget, list(dict.fromkeys([*devices, discovery.device("cpu")]))
        self.watch: Callable[[Runner, tuple[Any, ...], Any], None] | None = None  # sees each real call and its result
        self._rooms: dict[Device, int] = {}
        self._rehearsal: dict[Runner, _Calls] | None = None
        self._host_bytes = self._staged = 0
        self._current: _Way | None = None

    def plan(self, work: Callable[[], Any], host_bytes: int) -> MemoryPlan:
        """`host_bytes` are for the arrays that `work` keeps between its calls."""
        staged = sum(device.streamer.staging.allocated for device in self._devices)
        self._rooms = {x: self.budget.room(x, staged * (x.kind == "cpu")) for x in self._devices}
        calls: dict[Runner, _Calls] = {}
        self._rehearsal, self._host_bytes, self._current = calls, host_bytes, None
        try:
            with _silenced():
                work()
        finally:
            self._rehearsal = None
        ways = {runner: self._way(runner, each, 0) for runner, each in calls.items()}
        spare = self._rooms[cpu := discovery.device("cpu")] - max((way.need(cpu) for way in ways.values()), default=0)
        self._staged = 0
        for runner in (runner for runner in ways if runner.repeats):
            ways[runner] = self._way(runner, calls[runner], spare - self._staged)
            self._staged += sum(fit.streamed for fit in ways[runner].fits.values() if fit.streaming.staged)
        for runner, way in ways.items():
            runner.adopt(way)
        return self._report(ways)

    def _way(self, runner: "Runner", calls: _Calls, staging_room: int, may_stream: bool = True) -> _Way:
        way = self._laid_out(runner.whole, list(calls.arguments), calls.host_bytes, None)
        if self._fits(way) or not may_stream:
            return way
        traces = [runner.cut.traced_for(arguments) for arguments in calls.arguments.values()]
        return min(way, self._laid_out(runner.cut, traces, calls.host_bytes, staging_room), key=self._excess)

    def _laid_out(self, jitted: Jitted, traces: list[Traced], host_bytes: int, staging_room: int | None) -> _Way:
        """With no `staging_room`, nothing is streamed."""
        footprints = {discovery.device("cpu"): Footprint()} | joined(trace.footprints for trace in traces)
        largest = max((size for each in footprints.values() for size in each.weights.values()), default=0)
        host_bytes += _LOADING_COPIES * largest
        fits = {}
        for device, each in footprints.items():
            room, on_host = self._rooms[device], device.kind == "cpu"
            fits[device] = (
                fitting.resident(each, device)
                if staging_room is None
                else fitting.streamed(each, device, room - host_bytes * on_host, 0 if on_host else staging_room)
            )
            if staging_room and fits[device].streaming.staged:
                staging_room -= fits[device].streamed
        return _Way(jitted, traces, fits, host_bytes)

    def _excess(self, way: _Way) -> int:
        return sum(max(0, way.need(device) - self._rooms[device]) for device in way.fits)

    def _fits(self, way: _Way) -> bool:
        return not self._excess(way)

    def _make_room(self, way: _Way) -> None:
        if way is not self._current:
            for device, fit in way.fits.items():
                room = self._rooms[device] - (way.host_bytes + self._staged) * (device.kind == "cpu")
                device.make_room(room, fit.resident, fit.footprint.working, fit.footprint.workspace, fit.slot_bytes)
            self._current = way

    def _report(self, ways: dict["Runner", _Way]) -> MemoryPlan:
        parts = [
            PartPlan(
                runner.label,
                device.name,
                sum(fit.resident.values()),
                fit.streamed,
                way.need(device),
                tuple(dict.fromkeys(label for trace in way.traces for label in trace.labels(device))),
            )
            for runner, way in ways.items()
            for device, fit in way.fits.items()
            if fit.footprint.workspace or way.need(device) > self._rooms[device]
        ]
        used = [device for device in self._devices if any(part.device == device.name for part in parts)]
        return MemoryPlan(
            tuple(parts),
            {device.name: self._rooms[device] for device in used},
            {device.name: self.budget.reserve(device) for device in used},
        )


class Runner:
    """A function of one network, which runs whole or cut at its blocks, as the latest plan says."""

    def __init__(
        self, planner: Planner, label: str, whole: Jitted, cut: Jitted, repeats: bool, quantised: bool
    ) -> None:
        """One that `repeats` runs at every step, so what it streams is worth keeping in host memory."""
        self._planner, self.label, self.whole, self.cut, self.repeats = planner, label, whole, cut, repeats
        self._way: _Way | None = None
        self.quantised = quantised  # whether its network has quantised weights

    @property
    def jitted(self) -> Jitted:
        """The form that the latest plan chose."""
        return self._way.jitted if self._way else self.whole

    def set_options(self, options: Options) -> None:
        """Its memory must be planned again afterwards."""
        self.whole.options = self.cut.options = options

    @property
    def rehearsing(self) -> bool:
        return self._planner._rehearsal is not None

    def __call__(self, *arguments: Any) -> Any:
        planner = self._planner
        with LOCK:
            if planner._rehearsal is not None:
                calls, traced = planner._rehearsal.setdefault(self, _Calls()), self.whole.traced_for(arguments)
                calls.arguments[traced], calls.host_bytes = arguments, max(calls.host_bytes, planner._host_bytes)
                return map_leaves(_zeros, traced.results)
            if self._way:
                planner._make_room(self._way)
            result = self.jitted(*arguments)
        if planner.watch:
            planner.watch(self, arguments, result)
        return result

    def fits(self, *arguments: Any, streamed: bool = False) -> bool:
        planner = self._planner
        if not planner._rooms:
            return True
        with LOCK:
            calls = _Calls({self.whole.traced_for(arguments): arguments}, planner._host_bytes)
            return planner._fits(planner._way(self, calls, 0, streamed))

    @contextlib.contextmanager
    def holding(self, host_bytes: int) -> Iterator[None]:
        self._planner._host_bytes += host_bytes
        try:
            yield
        finally:
            self._planner._host_bytes -= host_bytes

    def adopt(self, way: _Way) -> None:
        self._way = replace(way, traces=[])  # they would keep weights that a LoRA has replaced
        with LOCK:
            self.cut.set_streaming({device: fit.streaming for device, fit in way.fits.items() if fit.streaming.weights})


def _zeros(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    dtype = activation_type(leaf.dtype)
    if dtype.nbytes(leaf.shape) <= _WRITABLE_BYTES:
        return np.zeros(leaf.shape, dtype.numpy)
    return np.broadcast_to(np.zeros((), dtype.numpy), leaf.shape)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The real run will give the same warnings."""
    log, thread = logging.getLogger("sdrt"), threading.get_ident()

    def others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(others)
    try:
        yield
    finally:
        log.removeFilter(others)
