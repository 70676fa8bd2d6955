"""Planning a generation's memory by rehearsing it: networks are traced and measured, and answer with zeros.

When a function's turn comes, the weights of others make way for it if they must, the oldest first.
"""

import contextlib
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sdrt.errors import OutOfMemoryError
from sdrt.graph.dtypes import F32, DType, activation_type
from sdrt.graph.tensor import Tensor
from sdrt.kernels.triton_start import TRITON_KINDS
from sdrt.pipeline.memory.budget import Budget
from sdrt.pipeline.memory.placing import Calls, Placement, Placer
from sdrt.pipeline.memory.report import MemoryPlan, PartPlan, shortage
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.devices import discovery, loader
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.jit import Jitted
from sdrt.runtime.plan import ExecutionPlan, compiling_together
from sdrt.runtime.trees import leaves, map_leaves

_WRITABLE_BYTES = 256 << 20  # larger stand-in results take no memory at all


class UnrehearsedCallWarning(ResourceWarning):
    """A network was called with shapes that the rehearsal did not meet. Python hides this; the tests fail on it."""


class Planner:
    """One for each pipeline, which holds its lock."""

    def __init__(self, budget: Budget, devices: Sequence[Device]) -> None:
        self.budget = budget
        self.watch: Callable[[Runner, tuple[Any, ...], Any], None] | None = None  # sees each real call and its result
        self._cpu = discovery.device("cpu")
        self._devices = list(dict.fromkeys([*devices, self._cpu]))
        self._rooms: dict[Device, int] = {}  # the bytes that sdrt may hold on each
        self._placer = Placer(self._rooms, self._cpu)
        self._rehearsal: dict[Runner, Calls] | None = None
        self._host_bytes = 0  # that the caller keeps between calls
        self._device_bytes = 0
        self._staged_bytes = 0
        self._answers: dict[Hashable, bool] = {}  # what `fits` said in the last rehearsal
        self._current: Placement | None = None  # that which room was last made for
        # The latest rehearsal's plans for GPUs that are yet to run. They must not keep weights that a LoRA replaces.
        self._new_plans: dict[Runner, weakref.WeakSet[ExecutionPlan]] = {}

    def plan(self, work: Callable[[], Any], host_bytes: int) -> MemoryPlan:
        """Rehearse `work`, and place each function that it calls. `host_bytes` are for the arrays that it keeps."""
        self._measure_rooms()
        self._host_bytes = host_bytes
        self._current = None
        self._answers.clear()
        calls: dict[Runner, Calls] = {}
        self._rehearsal = calls
        held_before = self._device_bytes
        try:
            with _silenced():
                work()
        finally:
            self._rehearsal = None
            self._device_bytes = held_before

        placed = self._placer.place_all(list(calls.values()))
        placements = {runner: placed[calls[runner]] for runner in calls}
        if any(runner.repeats for runner in calls):
            self._staged_bytes = sum(placement.staged_bytes for placement in placed.values())
        for runner, placement in placements.items():
            runner.adopt(placement, {_signature(arguments) for arguments in calls[runner].arguments.values()})
        self._new_plans = {runner: _new_gpu_plans(placement) for runner, placement in placements.items()}
        return self._report(placements)

    def _measure_rooms(self) -> None:
        staging = sum(device.streamer.staging.allocated for device in self._devices)
        for device in self._devices:
            self._rooms[device] = self.budget.room(device, staging if device is self._cpu else 0)

    def _report(self, placements: dict["Runner", Placement]) -> MemoryPlan:
        parts = []
        for runner, placement in placements.items():
            for device, fit in placement.fits.items():
                peak = placement.peak_bytes(device)
                if not fit.footprint.workspace and peak <= self._rooms[device]:
                    continue  # it does nothing there
                kernels = dict.fromkeys(label for trace in placement.traces for label in trace.labels(device))
                resident = placement.resident_bytes(device)
                parts.append(PartPlan(runner.label, device.name, resident, fit.streamed, peak, tuple(kernels)))

        used = [device for device in self._devices if any(part.device == device.name for part in parts)]
        rooms = {device.name: self._rooms[device] for device in used}
        reserves = {device.name: self.budget.reserve(device) for device in used}
        return MemoryPlan(tuple(parts), rooms, reserves)

    # What runners ask

    @property
    def rehearsing(self) -> bool:
        return self._rehearsal is not None

    def rehearse_call(self, runner: "Runner", arguments: tuple[Any, ...]) -> Any:
        """Note a call, and answer it with zeros."""
        assert self._rehearsal is not None
        traced = runner.whole.traced_for(arguments)
        calls = self._rehearsal.setdefault(runner, Calls(runner.whole, runner.cut, runner.repeats, runner.role == "te"))
        calls.arguments[traced] = map_leaves(lambda leaf: leaf, arguments)  # the caller may change its lists
        calls.host_bytes = max(calls.host_bytes, self._host_bytes)
        calls.device_bytes = max(calls.device_bytes, self._device_bytes)
        return map_leaves(_zeros, traced.results.returned)

    def plan_late(self, runner: "Runner", arguments: tuple[Any, ...]) -> None:
        """Place a function for a call that was not rehearsed, so that the cap holds all the same."""
        if self._rooms:
            warnings.warn(f"a call of the {runner.label} was not rehearsed", UnrehearsedCallWarning, stacklevel=3)
        plan = self.plan(lambda: runner(*arguments), self._host_bytes)
        if plan.too_large:
            raise OutOfMemoryError(shortage(plan, "Use a smaller size or --type, or another device."))

    def prepare(self) -> None:
        """Compile the kernels of all the rehearsed functions at once, since one has too few to keep the cores busy.

        Their weights load meanwhile, if they all stay resident.
        """
        new_plans = {runner.placement: list(plans) for runner, plans in self._new_plans.items()}
        self._new_plans = {}
        plans = [plan for plans in new_plans.values() for plan in plans]
        if not plans:
            return
        with compiling_together(plans, min(map(self._spare_ram, new_plans))):
            for placement in new_plans if self._placer.are_all_resident(new_plans) else ():
                self.make_room(placement)
                for plan in new_plans[placement]:
                    plan.load_weights()

    def _spare_ram(self, placement: Placement) -> int:
        held = self._cpu.held_bytes() + self._staged_bytes
        return max(self._rooms[self._cpu] - held - placement.peak_bytes(self._cpu), 0)

    def make_room(self, placement: Placement) -> None:
        """Evict what stands in the way of a function that is about to run."""
        if placement is self._current:
            return
        further_threads = self._spare_ram(placement) // (placement.loading_bytes + loader.SLAB_BYTES)
        for device, fit in placement.fits.items():
            device.loader.threads = min(1 + further_threads, loader.MAX_THREADS)
            room = self._rooms[device]
            if device is self._cpu:
                room -= placement.host_bytes + self._staged_bytes
            device.make_room(room, fit.resident, fit.footprint.working, fit.footprint.workspace, fit.slot_bytes)
        self._current = placement

    def fits(self, runner: "Runner", each_call: Sequence[tuple[Any, ...]], streamed: bool) -> bool:
        """A real run gets its rehearsal's answers, so that it makes the calls that were planned."""
        question = (runner, streamed, *map(_signature, each_call))
        if self.rehearsing or question not in self._answers:
            self._answers[question] = not self._rooms or self._would_fit(runner, each_call, streamed)
        return self._answers[question]

    def _would_fit(self, runner: "Runner", each_call: Sequence[tuple[Any, ...]], streamed: bool) -> bool:
        calls = Calls(runner.whole, runner.cut, host_bytes=self._host_bytes, device_bytes=self._device_bytes)
        calls.arguments = {runner.whole.traced_for(arguments): arguments for arguments in each_call}
        if any(plan.measurement.exceeds_a_buffer for trace in calls.arguments for plan in trace.plans):
            return False
        return not self._placer.excess(self._placer.place(calls, may_stream=streamed))

    def keep(self, device_bytes: int) -> None:
        if self.rehearsing:
            self._device_bytes += device_bytes

    @contextlib.contextmanager
    def holding(self, host_bytes: int, device_bytes: int) -> Iterator[None]:
        self._host_bytes += host_bytes
        self._device_bytes += device_bytes
        try:
            yield
        finally:
            self._host_bytes -= host_bytes
            self._device_bytes -= device_bytes


@dataclass(eq=False)
class Runner:
    """A function of one network, which runs whole or cut at its blocks, as the latest plan says. It is a `Runnable`."""

    planner: Planner
    whole: Jitted
    cut: Jitted
    device: Device  # the first of those that it runs on
    role: str
    label: str
    repeats: bool  # it runs at every step, so what it streams is worth keeping in host memory
    quantised: bool  # its network has quantised weights
    _placement: Placement | None = None
    _rehearsed: set[Hashable] = field(default_factory=set)  # the signatures of the calls that it was placed for

    @property
    def placement(self) -> Placement:
        assert self._placement
        return self._placement

    @property
    def jitted(self) -> Jitted:
        """The form that the latest plan chose."""
        return self._placement.jitted if self._placement else self.whole

    @property
    def rehearsing(self) -> bool:
        return self.planner.rehearsing

    @property
    def precision(self) -> DType:
        return self.whole.options.precision or F32

    def __call__(self, *arguments: Any) -> Any:
        planner = self.planner
        with LOCK:
            if planner.rehearsing:
                return planner.rehearse_call(self, arguments)
            if _signature(arguments) not in self._rehearsed:
                planner.plan_late(self, arguments)
            planner.prepare()
            planner.make_room(self.placement)
            result = self.jitted(*arguments)
        if planner.watch:
            planner.watch(self, arguments, result)
        return result

    def fits(self, *arguments: Any, streamed: bool = False) -> bool:
        with LOCK:
            return self.planner.fits(self, [arguments], streamed)

    def all_fit(self, calls: Sequence[tuple[Any, ...]]) -> bool:
        with LOCK:
            return self.planner.fits(self, calls, streamed=False)

    def holding(self, host_bytes: int = 0, device_bytes: int = 0) -> contextlib.AbstractContextManager[None]:
        return self.planner.holding(host_bytes, device_bytes)

    def keep(self, results: Any) -> None:
        self.planner.keep(sum(getattr(leaf, "nbytes", 0) for leaf in leaves(results)))

    def set_options(self, options: Options) -> None:
        """Compile with other options from now on. Its memory must be planned again afterwards."""
        self.whole.options = options
        self.cut.options = options

    def adopt(self, placement: Placement, signatures: set[Hashable]) -> None:
        """Run as `placement` says, for calls with these signatures."""
        self._placement = replace(placement, traces=[])  # they would keep weights that a LoRA has replaced
        self._rehearsed = signatures
        streaming = {device: fit.streaming for device, fit in placement.fits.items() if fit.streaming.weights}
        with LOCK:
            self.cut.set_streaming(streaming)


def _new_gpu_plans(placement: Placement) -> weakref.WeakSet[ExecutionPlan]:
    plans = (plan for trace in placement.traces for plan in trace.plans)
    return weakref.WeakSet(plan for plan in plans if plan.device.kind in TRITON_KINDS and plan.is_new)


def _signature(arguments: tuple[Any, ...]) -> Hashable:
    """Sum a call up by the shapes of its arrays, which are what its memory depends on."""
    return tuple(getattr(leaf, "shape", None) for leaf in leaves(arguments))


def _zeros(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    dtype = activation_type(leaf.dtype)
    if dtype.nbytes(leaf.shape) <= _WRITABLE_BYTES:
        return np.zeros(leaf.shape, dtype.numpy)
    return np.broadcast_to(np.zeros((), dtype.numpy), leaf.shape)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Drop this thread's messages, since the real run will give the same."""
    log = logging.getLogger("sdrt")
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_from_another_thread)
