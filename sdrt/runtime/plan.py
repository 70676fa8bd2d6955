"""One graph, made ready for one device."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import GraphError
from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.graph import Graph
from sdrt.graph.node import Node
from sdrt.graph.ops.indexing import EMBEDDING, check_ids
from sdrt.graph.tensor import Tensor, key_of, producer
from sdrt.kernels.tuner import compiling_ahead
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.program import KernelStep, Program
from sdrt.runtime.compiler.report import PlanReport, Refusal, StepReport
from sdrt.runtime.compiler.views import VIEW_OPS
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.array import DeviceArray
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK, collector_paused
from sdrt.runtime.devices.streaming import Ticket
from sdrt.runtime.schedule import Measurement, Schedule, measure

Argument = NDArray[Any] | DeviceArray


def with_cpu(device: Device) -> list[Device]:
    return list(dict.fromkeys([device, discovery.device("cpu")]))


class _Captures:
    def __init__(self) -> None:
        self.handle = lib.sdrt_captures_new()
        LOCK.free_with(self, functools.partial(lib.sdrt_captures_free, self.handle))


class Plan:
    """Making one measures it; its first run allocates. Every method needs the device lock held."""

    _running: ClassVar[bool] = False

    def __init__(
        self, graph: Graph, program: Program, refusals: Sequence[tuple[Node, Refusal]], device: Device, options: Options
    ) -> None:
        self.graph, self._program, self._refusals, self.device = graph, program, refusals, device
        self.devices = with_cpu(device)
        self._tables = _tables_indexed_by_inputs(graph)
        self._signature, self._capture = self._program.signature(), options.capture and device.driver is not None
        self._measurement: Measurement = device.measurements.get(self._signature) or self._measure()
        self._schedule: Schedule | None = None
        self._captures: _Captures | None = None
        self._ticket: Ticket | None = None
        self.weights, self.workspaces = self._program.weights, self._measurement.workspaces
        self.outputs = program.outputs
        self.kernels = [step.prepared for step in program.steps if isinstance(step, KernelStep)]
        for each in self.devices:
            each.plans.add(self)

    def unload(self) -> None:
        """Let go of all memory until the next run."""
        self._schedule = None

    def stream(self, ticket: Ticket | None) -> None:
        if ticket or self._ticket:
            self._ticket, self._schedule = ticket, None

    def run(self, arguments: Sequence[Argument]) -> list[DeviceArray]:
        schedule = self._load(arguments)
        self._compute(schedule, self._captures.handle if self._captures else ffi.NULL)
        results = []
        for value, (span, holder) in zip(self._program.outputs, schedule.outputs, strict=True):
            dtype, shape = value.stored
            results.append(result := DeviceArray(self.device, shape, dtype))
            if holder is self.device:
                self.device.copy(result.span, span)
            else:
                self.device.upload(result.span, holder.download(span))
        return results

    def profile(self, arguments: Sequence[Argument]) -> list[tuple[StepReport, float]]:
        """Seconds for each step, timed apart from the others."""
        schedule = self._load(arguments)
        seconds: dict[int | None, float] = defaultdict(float)

        def record(node: CData, elapsed: float) -> None:
            seconds[schedule.emitted.step_of.get(node)] += elapsed

        self._compute(schedule, ffi.NULL, ffi.callback("sdrt_profile_fn", record))
        return [(step, seconds[number]) for number, step in enumerate(self.report().steps)]

    def placements(self) -> Iterator[tuple[str | None, str]]:
        """The names of each step's kernel, if it has one, and of its device."""
        for number, step in enumerate(self._program.steps):
            kernel = step.choice.kernel.full_name if isinstance(step, KernelStep) else None
            yield kernel, "cpu" if number in self._measurement.steps_on_cpu else self.device.name

    def report(self) -> PlanReport:
        steps, makers = [], dict[int, int]()
        parts = {join.whole.storage: join.parts for join in self._program.joins}
        for number, (step, (kernel, device)) in enumerate(zip(self._program.steps, self.placements(), strict=True)):
            shapes = tuple(value.shape for value in step.outputs)
            read = (part.storage for x in step.inputs if x for part in parts.get(x.storage, [x]))
            reads = tuple(dict.fromkeys(makers[storage] for storage in read if storage in makers))
            makers |= dict.fromkeys((value.storage for value in step.outputs), number)
            if isinstance(step, KernelStep):
                ops = tuple(node.op.name for node in step.choice.nodes)
            else:
                ops = ("convert" if step.converts else step.op,)
            steps.append(StepReport(ops, kernel, device, shapes, reads))
        workspace, splits = self._measurement.workspaces[0], self._measurement.splits
        refusals = tuple(replace(x, step=self._program.step_of.get(node)) for node, x in self._refusals)
        return PlanReport(self.device.name, tuple(steps), refusals, workspace, splits)

    def _measure(self) -> Measurement:
        measurement = measure(self._program, self.devices)
        self.device.measurement_count += 1
        self.device.measurements.put(self._signature, measurement)
        return measurement

    def _load(self, arguments: Sequence[Argument]) -> Schedule:
        if Plan._running:
            raise GraphError("a kernel cannot call a jitted function: both would work in the same memory")
        for position, table in self._tables:
            if isinstance(ids := arguments[position], np.ndarray):
                check_ids(ids, table)
        self.device.activate()
        if ticket := self._ticket:
            self._bring_weights(ticket)
        if not self._schedule or not self._schedule.is_current:
            self._schedule = None
            streamed = ticket.parcel.places(self.device.streamer.span(ticket.slot)) if ticket else {}
            with compiling_ahead(self.kernels), collector_paused():
                self._schedule = Schedule(self._program, self.devices, self._measurement, streamed)
            if self._capture and not self._captures:
                self._adopt_captures()
        for position, span in self._schedule.inputs.items():
            if isinstance(argument := arguments[position], DeviceArray):
                self.device.copy(span, argument.span)
            else:
                self.device.upload(span, argument)
        return self._schedule

    def _bring_weights(self, ticket: Ticket) -> None:
        conveyor = self.device.streamer
        if not conveyor.fits(ticket.streaming):
            self.device.unload_plans()
            conveyor.reserve(ticket.streaming)
        conveyor.fetch(ticket.parcel, ticket.slot)

    def _adopt_captures(self) -> None:
        """Take up those of an equal plan that is gone. The bridge drops any that moved or are not replay-reusable."""
        LOCK.collect()
        parked = self.device.spare_captures
        self._captures = parked.pop(self._signature) or _Captures()
        LOCK.free_with(self, functools.partial(parked.put, self._signature, self._captures))

    def _compute(self, schedule: Schedule, *arguments: CData) -> None:
        conveyor, ticket = self.device.streamer, self._ticket
        try:
            Plan._running = True
            if ticket:
                conveyor.before_use(ticket.slot)
            schedule.compute(*arguments)
        finally:
            Plan._running = False
            if ticket:
                conveyor.after_use(ticket.slot)
        if ticket and ticket.streaming.slots > 1:
            conveyor.fetch(*ticket.following)


def _tables_indexed_by_inputs(graph: Graph) -> list[tuple[int, Tensor]]:
    """The position of each input that is used whole as ids, with its table."""
    positions = {key_of(tensor): position for position, tensor in enumerate(graph.inputs)}
    found = []
    for ids, table in (node.present_inputs for node in graph.nodes if node.op is EMBEDDING):
        while key_of(ids) not in positions and (node := producer(ids)) and node.op.name in VIEW_OPS:
            ids = node.present_inputs[0]
        if key_of(ids) in positions:
            found.append((positions[key_of(ids)], table))
    return found
