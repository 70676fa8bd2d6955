"""An execution plan: one compiled graph on one device, with its workspace and its captures."""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.cancelling import raise_if_cancelled
from sdrt.errors import GraphError
from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.dtypes import BOOL
from sdrt.graph.graph import Graph
from sdrt.graph.ops.indexing import EMBEDDING, check_ids
from sdrt.graph.tensor import Node, Tensor, key_of, producer
from sdrt.kernels.tuner import Autotuner, compiling_ahead
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.program import KernelStep, Program
from sdrt.runtime.compiler.report import PlanReport, Refusal, StepReport
from sdrt.runtime.compiler.views import VIEW_OPS
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.array import DeviceArray
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.loader import DERIVE_WEIGHT
from sdrt.runtime.devices.lock import LOCK, gc_paused
from sdrt.runtime.devices.memory import Span
from sdrt.runtime.devices.streaming import SlotAssignment
from sdrt.runtime.schedule import Measurement, Schedule, load_weights, measure

Argument = NDArray[Any] | DeviceArray


class StepPlacement(NamedTuple):
    """The names of what runs a step, and of where it runs."""

    kernel: str | None  # None for stock ggml
    device: str


class _EmbeddingLookup(NamedTuple):
    """An argument that holds ids, and the embedding table that they index."""

    position: int
    table: Tensor


class _Captures:
    """Owns the bridge's record of a plan's captures (CUDA graphs), one for each split."""

    def __init__(self) -> None:
        self.handle = lib.sdrt_captures_new()
        LOCK.free_with(self, functools.partial(lib.sdrt_captures_free, self.handle))


def with_cpu(device: Device) -> list[Device]:
    """List the devices that a plan can use: its own, then the CPU to fall back on, if that is another."""
    cpu = discovery.device("cpu")
    return [device] if device is cpu else [device, cpu]


class ExecutionPlan:
    """Runs one program on one device.

    Making a plan measures it, and its first run allocates. Every method needs the device lock held.
    """

    _running: ClassVar[bool] = False  # whether any plan is computing

    def __init__(
        self,
        graph: Graph,
        program: Program,
        refusals: Sequence[tuple[Node, Refusal]],
        device: Device,
        options: Options,
    ) -> None:
        self.graph = graph
        self.program = program
        self.device = device
        self.devices = with_cpu(device)
        self.kernels = [step.prepared for step in program.steps if isinstance(step, KernelStep)]
        self._options = options
        self._refusals = refusals
        self._lookups = _embedding_lookups(graph)
        self._result_types = [
            (value.stored[1], BOOL if tensor.dtype is BOOL else value.stored[0])
            for tensor, value in zip(graph.outputs, program.outputs, strict=True)
        ]
        self._may_capture = options.capture and device.driver is not None

        self._signature = program.signature()
        self.measurement: Measurement = device.measurements.get(self._signature) or self._measure()

        self.is_new = True  # until it has run, or been prepared to
        self._schedule: Schedule | None = None
        self._captures: _Captures | None = None
        self._streaming: SlotAssignment | None = None
        for used_device in self.devices:
            used_device.plans.add(self)

    @functools.cached_property
    def may_derive(self) -> bool:
        """Whether its device is to compute any of its weights from others, as they are loaded."""
        device = self.device
        if self._options.stock or DERIVE_WEIGHT in self._options.disable:
            return False
        if not any(device.loader.derivation(bound.weight, bound.layout) for bound in self.program.weights):
            return False
        return not device.is_kernel_sound or device.is_kernel_sound(DERIVE_WEIGHT)

    def run(self, arguments: Sequence[Argument], unkept: Collection[int]) -> list[DeviceArray | Span]:
        """Queue one run, and return its results, which are copied out of the shared workspace.

        Those whose numbers are in `unkept` may be left there, until the device's next run.
        """
        raise_if_cancelled()
        schedule = self._load(arguments)
        self.is_new = False
        self._compute(schedule, self._captures.handle if self._captures else ffi.NULL, ffi.NULL)

        results: list[DeviceArray | Span] = []
        for number, (span, device) in enumerate(schedule.outputs):
            if number in unkept and span.buffer in schedule.loans[0]:
                results.append(span)
                continue
            result = DeviceArray(self.device, *self._result_types[number])
            if device is self.device:
                device.copy(result.span, span)
            else:
                self.device.upload(result.span, device.download(span))
            results.append(result)
        return results

    def profile(self, arguments: Sequence[Argument]) -> list[tuple[StepReport, float]]:
        """Time each step apart from the others, in seconds."""
        schedule = self._load(arguments)
        seconds: dict[int | None, float] = defaultdict(float)

        def record(node: CData, elapsed: float) -> None:
            seconds[schedule.emitted.step_of.get(node)] += elapsed

        self._compute(schedule, captures=ffi.NULL, profiler=ffi.callback("sdrt_profile_fn", record))
        return [(step, seconds[number]) for number, step in enumerate(self.report().steps)]

    def load_weights(self) -> None:
        """Make all its weights resident before its first run."""
        self.device.activate()
        load_weights(self.program, self.devices, self.may_derive)

    def load_kernels(self) -> None:
        """Load its kernels, and have the vendor's libraries plan theirs. This alone may run in another thread."""
        if driver := self.device.driver:
            driver.activate()
            for tuner in dict.fromkeys(kernel for kernel in self.kernels if isinstance(kernel, Autotuner)):
                tuner.load_ahead(driver, self.device.stream)

    def unload(self) -> None:
        """Let go of all memory until the next run."""
        self._schedule = None

    def set_streaming(self, assignment: SlotAssignment | None) -> None:
        """Read streamed weights from a slot from now on, or with None, stream nothing."""
        if assignment or self._streaming:
            self._streaming = assignment
            self._schedule = None

    def placements(self) -> Iterator[StepPlacement]:
        """Yield each step's kernel and device."""
        for number, step in enumerate(self.program.steps):
            kernel = step.choice.kernel.full_name if isinstance(step, KernelStep) else None
            device = "cpu" if number in self.measurement.steps_on_cpu else self.device.name
            yield StepPlacement(kernel, device)

    def report(self) -> PlanReport:
        """Describe the plan's steps, the kernels that were refused, and its workspace."""
        steps = []
        dependencies = self.program.dependencies()
        for number, (kernel, device) in enumerate(self.placements()):
            step = self.program.steps[number]
            shapes = tuple(value.shape for value in step.outputs)
            steps.append(StepReport(step.op_names, kernel, device, shapes, dependencies[number]))
        refusals = [replace(refusal, step=self.program.step_of.get(node)) for node, refusal in self._refusals]
        return PlanReport(
            device=self.device.name,
            steps=tuple(steps),
            refusals=tuple(refusals),
            workspace_bytes=self.measurement.workspaces[0],
            splits=self.measurement.splits,
        )

    def _measure(self) -> Measurement:
        measurement = measure(self.program, self.devices)
        self.device.measurement_count += 1
        self.device.measurements[self._signature] = measurement
        return measurement

    def _load(self, arguments: Sequence[Argument]) -> Schedule:
        """Put the weights, the workspace and the arguments in place on the device."""
        if ExecutionPlan._running:
            raise GraphError("a kernel cannot call a jitted function: both would work in the same memory")
        for position, table in self._lookups:
            ids = arguments[position]
            if isinstance(ids, np.ndarray):
                check_ids(ids, table)

        self.device.activate()
        if self._streaming:
            self._fetch_streamed_weights(self._streaming)
        if not self._schedule or not self._schedule.is_current:
            self._schedule = None  # which frees the old one before the new one allocates
            self._schedule = self._make_schedule(arguments)
            if self._may_capture and not self._captures:
                self._adopt_captures()

        for position, span in self._schedule.inputs.items():
            argument = arguments[position]
            if isinstance(argument, DeviceArray) and argument.device is self.device:
                self.device.copy(span, argument.span)
            else:
                self.device.upload(span, np.asarray(argument))
        return self._schedule

    def _make_schedule(self, arguments: Sequence[Any]) -> Schedule:
        """Allocate and upload, while the kernels compile on other threads."""
        streamed = {}
        if self._streaming:
            slot = self.device.streamer.span(self._streaming.slot)
            streamed = self._streaming.block.addresses_in(slot)
        may_derive = self.may_derive
        bound_inputs = {position: arguments[position].span for position in self.program.bound_inputs}
        with compiling_ahead(self.kernels), gc_paused():
            return Schedule(self.program, self.devices, self.measurement, streamed, may_derive, bound_inputs)

    def _fetch_streamed_weights(self, streaming: SlotAssignment) -> None:
        """Bring this plan's block into its slot, unless it has been prefetched."""
        streamer = self.device.streamer
        if not streamer.fits(streaming.config):
            self.device.unload_plans()
            streamer.reserve(streaming.config)
        streamer.fetch(streaming.block, streaming.slot)

    def _adopt_captures(self) -> None:
        """Take over the captures of an equal plan that is gone, and leave them to the next in turn.

        The bridge drops any whose addresses moved, or whose kernels are not replay-reusable.
        """
        LOCK.collect()
        spare = self.device.spare_captures
        self._captures = spare.pop(self._signature, None) or _Captures()
        hand_on = functools.partial(operator.setitem, spare, self._signature, self._captures)
        LOCK.free_with(self, hand_on)

    def _compute(self, schedule: Schedule, captures: CData, profiler: CData) -> None:
        """Queue the plan's work, then prefetch the next streamed block if there is a slot for it."""
        streamer = self.device.streamer
        streaming = self._streaming
        try:
            ExecutionPlan._running = True
            if streaming:
                streamer.before_use(streaming.slot)
            schedule.compute(captures, profiler)
        finally:
            ExecutionPlan._running = False
            if streaming:
                streamer.after_use(streaming.slot)
        if streaming and streaming.config.slots > 1:
            streamer.fetch(streaming.next_block, streaming.next_slot)


@contextlib.contextmanager
def compiling_together(plans: Sequence[ExecutionPlan], spare_ram: int) -> Iterator[None]:
    """Compile and load the kernels of new plans, with so many bytes to spare, while the caller loads their weights."""
    for plan in plans:
        _ = plan.may_derive  # which may check a kernel, and cannot while others compile

    def load_kernels() -> None:
        for plan in plans:
            plan.load_kernels()

    kernels = (kernel for plan in plans for kernel in plan.kernels)
    with compiling_ahead(kernels, spare_ram=spare_ram, then=load_kernels), gc_paused():
        yield
    for plan in plans:
        plan.is_new = False


def _embedding_lookups(graph: Graph) -> list[_EmbeddingLookup]:
    """Find the inputs that are used whole as ids, so that a run can check their range."""
    positions = {key_of(tensor): position for position, tensor in enumerate(graph.inputs)}
    lookups = []
    for node in graph.nodes:
        if node.op is not EMBEDDING:
            continue
        ids, table = node.present_inputs
        while key_of(ids) not in positions:  # look back through reshapes and transposes
            source = producer(ids)
            if not source or source.op.name not in VIEW_OPS:
                break
            ids = source.present_inputs[0]
        if key_of(ids) in positions:
            lookups.append(_EmbeddingLookup(positions[key_of(ids)], table))
    return lookups
