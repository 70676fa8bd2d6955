"""An emitted graph in a ggml scheduler of its own: one that is reused keeps stale offsets."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sdrt.errors import DeviceError, OutOfMemoryError
from sdrt.ggml.library import CData, ffi, lib, text
from sdrt.runtime.compiler.emit import Emitted
from sdrt.runtime.compiler.program import HeldWeight, Program
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.interrupts import raise_if_interrupted
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Span, span_of
from sdrt.runtime.devices.store import Key


@dataclass(frozen=True)
class Measurement:
    workspaces: tuple[int, ...]  # bytes on each of the plan's devices
    steps_on_cpu: frozenset[int]  # of a plan for another device
    splits: int


class _Scheduler:
    def __init__(self, emitted: Emitted, devices: Sequence[Device], buffer_types: list[CData]) -> None:
        self.emitted, self.devices = emitted, devices
        backends = [device.backend for device in devices]
        self.sched = lib.ggml_backend_sched_new(backends, buffer_types, len(devices), emitted.size, False, False)
        loans: list[CData] = []
        LOCK.free_with(self, functools.partial(_free, self.sched, loans))
        for tensor, device in emitted.pins:
            lib.ggml_backend_sched_set_tensor_backend(self.sched, tensor, device.backend)
        allocated = lib.ggml_backend_sched_alloc_graph(self.sched, emitted.graph)
        loans += filter(None, map(lib.sdrt_arena_confirm_loan, buffer_types))
        if not allocated:
            raise OutOfMemoryError(f"a plan outgrew the workspace measured for it on {devices[0].name}")

    def device_of(self, tensor: CData) -> Device:
        backend = lib.ggml_backend_sched_get_tensor_backend(self.sched, tensor)
        return next(device for device in self.devices if device.backend == backend)


def _free(sched: CData, loans: list[CData]) -> None:
    for loan in loans:
        lib.sdrt_arena_end_loan(loan)
    lib.ggml_backend_sched_free(sched)


def measure(program: Program, devices: Sequence[Device]) -> Measurement:
    """Lay the graph out in buffers that have no memory. ggml's own way of measuring would forget our pins."""
    emitted = Emitted(program, devices, lambda held: devices[-1 if held.on_cpu else 0].arena.placeholder)
    trial = _Scheduler(emitted, devices, [device.arena.measuring_type for device in devices])
    computing = (node for node in emitted.step_of if not node.view_src)
    return Measurement(
        tuple(lib.ggml_backend_sched_get_buffer_size(trial.sched, device.backend) for device in devices),
        frozenset(emitted.step_of[node] for node in computing if trial.device_of(node) is not devices[0]),
        lib.ggml_backend_sched_get_n_splits(trial.sched),
    )


class Schedule(_Scheduler):
    """Ready to run, until an arena that it works in moves."""

    def __init__(
        self, program: Program, devices: Sequence[Device], measurement: Measurement, streamed: Mapping[Key, Span]
    ) -> None:
        for device, nbytes in zip(devices, measurement.workspaces, strict=True):
            device.arena.reserve(nbytes)

        def locate(held: HeldWeight) -> Span:
            if held.key in streamed and not held.on_cpu:
                return streamed[held.key]
            return devices[-1 if held.on_cpu else 0].weights.get(held.weight, held.layout)

        emitted = Emitted(program, devices, locate)
        super().__init__(emitted, devices, [device.arena.buffer_type for device in devices])
        used = (device for device, nbytes in zip(devices, measurement.workspaces, strict=True) if nbytes)
        self._generations = [(device.arena, device.arena.generation) for device in used]
        self.inputs = {position: span_of(leaf) for position, leaf in emitted.inputs.items()}
        self.outputs = [(span_of(tensor), self.device_of(tensor.view_src or tensor)) for tensor in emitted.outputs]

    @property
    def is_current(self) -> bool:
        return all(arena.generation == generation for arena, generation in self._generations)

    def compute(self, captures: CData, profile: CData = ffi.NULL) -> None:
        """Queue the work. Kernels' errors are raised here."""
        for device in self.devices:
            lib.sdrt_begin_run(device.backend, captures, profile)
        if status := lib.ggml_backend_sched_graph_compute_async(self.sched, self.emitted.graph):
            raise_if_interrupted()
            for kernel in self.emitted.kernels:
                kernel.raise_if_failed()
            raise DeviceError(f"{self.devices[0].name} failed to compute: {text(lib.ggml_status_to_string(status))}")
