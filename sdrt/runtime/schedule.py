"""Giving a program to ggml's scheduler, to measure its workspace or to run it.

Each emitted graph gets a scheduler of its own: one that is reused keeps stale offsets.
"""

import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sdrt.errors import DeviceError, OutOfMemoryError
from sdrt.ggml.library import CData, ffi, lib, text
from sdrt.runtime.compiler.emit import GgmlGraph
from sdrt.runtime.compiler.program import BoundWeight, Program
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.interrupts import raise_if_interrupted
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Span, span_of
from sdrt.runtime.devices.store import WeightKey


@dataclass(frozen=True)
class Measurement:
    """What scheduling a program shows, before any memory is allocated."""

    workspaces: tuple[int, ...]  # bytes on each of the plan's devices
    steps_on_cpu: frozenset[int]  # of a plan for another device
    splits: int
    exceeds_a_buffer: bool  # some steps are on the CPU because their tensors are too large for the device


class ScheduledOutput(NamedTuple):
    """Where a run leaves one of its results."""

    span: Span
    device: Device


def device_of_weight(weight: BoundWeight, devices: Sequence[Device]) -> Device:
    """Return the one of a plan's devices that holds a weight. The CPU is the last of them."""
    return devices[-1] if weight.on_cpu else devices[0]


class _Scheduler:
    """Owns a `ggml_backend_sched`, with one graph allocated in it."""

    def __init__(self, emitted: GgmlGraph, devices: Sequence[Device], buffer_types: list[CData]) -> None:
        self.emitted = emitted
        self.devices = devices
        backends = [device.backend for device in devices]
        parallel = False
        op_offload = False
        self.sched = lib.ggml_backend_sched_new(
            backends, buffer_types, len(devices), emitted.size, parallel, op_offload
        )
        self.loans: list[list[CData]] = []  # the buffers that each device's arena lends to this scheduler
        LOCK.free_with(self, functools.partial(_free_scheduler, self.sched, self.loans))

        for tensor, device in emitted.pins:
            lib.ggml_backend_sched_set_tensor_backend(self.sched, tensor, device.backend)
        allocated = lib.ggml_backend_sched_alloc_graph(self.sched, emitted.graph)
        for buffer_type in buffer_types:
            self.loans.append(list(iter(functools.partial(lib.sdrt_arena_confirm_loan, buffer_type), ffi.NULL)))
        if not allocated:
            raise OutOfMemoryError(f"a plan outgrew the workspace measured for it on {devices[0].name}")

    def device_of(self, tensor: CData) -> Device:
        backend = lib.ggml_backend_sched_get_tensor_backend(self.sched, tensor)
        return next(device for device in self.devices if device.backend == backend)


def _free_scheduler(sched: CData, loans: list[list[CData]]) -> None:
    for loan in itertools.chain(*loans):
        lib.sdrt_arena_end_loan(loan)
    lib.ggml_backend_sched_free(sched)


def measure(program: Program, devices: Sequence[Device]) -> Measurement:
    """Measure a program's workspace, by laying its graph out in buffers that have no memory.

    ggml's own way of measuring would forget which device each node is pinned to.
    """

    def placeholder_for(weight: BoundWeight) -> Span:
        return device_of_weight(weight, devices).arena.placeholder

    bound_inputs = dict.fromkeys(program.bound_inputs, devices[0].arena.placeholder)
    emitted = GgmlGraph(program, devices, placeholder_for, bound_inputs)
    trial = _Scheduler(emitted, devices, [device.arena.measuring_type for device in devices])

    chunks = [list(map(lib.ggml_backend_buffer_get_size, loans)) for loans in trial.loans]
    if max(chunks[0], default=0) > devices[0].arena.chunk_bytes:
        raise OutOfMemoryError(
            f"this needs a buffer of {max(chunks[0]) >> 20:,} MiB, and those of {devices[0].name} hold up to "
            f"{devices[0].arena.chunk_bytes >> 20:,}. Use smaller sizes, or another device."
        )
    workspaces = tuple(device.arena.size_for(sizes) for device, sizes in zip(devices, chunks, strict=True))
    steps_on_cpu = set()
    for node, step in emitted.step_of.items():
        if not node.view_src and trial.device_of(node) is not devices[0]:
            steps_on_cpu.add(step)
    splits = lib.ggml_backend_sched_get_n_splits(trial.sched)
    return Measurement(workspaces, frozenset(steps_on_cpu), splits, emitted.exceeds_a_buffer)


def load_weights(
    program: Program, devices: Sequence[Device], may_derive: bool, streamed: Container[WeightKey] = ()
) -> None:
    """Make a program's weights resident, except those that are `streamed`."""
    resident = [bound for bound in program.weights if bound.on_cpu or bound.key not in streamed]
    for device in devices:
        own = [(bound.weight, bound.layout) for bound in resident if device_of_weight(bound, devices) is device]
        device.weights.load(own, may_derive)
    LOCK.collect()  # which frees the loader's buffers before the workspace is allocated


class Schedule(_Scheduler):
    """A program with its weights and its workspace in place: ready to run, until an arena moves."""

    def __init__(
        self,
        program: Program,
        devices: Sequence[Device],
        measurement: Measurement,
        streamed: Mapping[WeightKey, Span],
        may_derive: bool,
        bound_inputs: Mapping[int, Span],
    ) -> None:
        """Allocate the workspace and load the weights, except those with a place in `streamed`."""
        load_weights(program, devices, may_derive, streamed)
        for device, nbytes in zip(devices, measurement.workspaces, strict=True):
            device.arena.reserve(nbytes)
        self._arenas = [device.arena for device, nbytes in zip(devices, measurement.workspaces, strict=True) if nbytes]
        self._generations = [arena.generation for arena in self._arenas]

        def locate(bound: BoundWeight) -> Span:
            if bound.key in streamed and not bound.on_cpu:
                return streamed[bound.key]
            return device_of_weight(bound, devices).weights.get(bound.weight, bound.layout)

        emitted = GgmlGraph(program, devices, locate, bound_inputs)
        super().__init__(emitted, devices, [device.arena.buffer_type for device in devices])
        self.inputs = {
            position: span_of(leaf) for position, leaf in emitted.inputs.items() if position not in bound_inputs
        }
        self.outputs: list[ScheduledOutput] = []
        for tensor in emitted.outputs:
            device = self.device_of(tensor.view_src or tensor)
            self.outputs.append(ScheduledOutput(span_of(tensor), device))

    @property
    def is_current(self) -> bool:
        """Whether the arenas that it works in are still where they were."""
        return [arena.generation for arena in self._arenas] == self._generations

    def compute(self, captures: CData, profiler: CData) -> None:
        """Queue the work, and raise any kernel's error. Either argument may be NULL."""
        for device in self.devices:
            lib.sdrt_begin_run(device.backend, captures, profiler)
        status = lib.ggml_backend_sched_graph_compute_async(self.sched, self.emitted.graph)
        if status:
            raise_if_interrupted()
            for kernel in self.emitted.kernels:
                kernel.raise_if_failed()
            reason = text(lib.ggml_status_to_string(status))
            raise DeviceError(f"{self.devices[0].name} failed to compute: {reason}")
