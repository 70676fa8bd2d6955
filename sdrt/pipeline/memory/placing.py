"""Deciding how each function of a generation lies in memory: whole or cut at its blocks, and with what resident."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sdrt.pipeline.memory import fitting
from sdrt.pipeline.memory.fitting import Fit
from sdrt.runtime.devices.device import Device
from sdrt.runtime.footprint import Footprint, joined
from sdrt.runtime.jit import Jitted
from sdrt.runtime.traced import Traced

_LOADING_COPIES = 3  # of the largest weight: the file's pages, its values and its layout
_SMALL_ENCODER_SHARE = 1 / 16  # of the room; such a one is not worth streaming


@dataclass(eq=False)
class Calls:
    """What a rehearsal saw of one function."""

    whole: Jitted
    cut: Jitted
    repeats: bool = False  # it runs at every step, as a denoiser does
    encodes_text: bool = False
    arguments: dict[Traced, tuple[Any, ...]] = field(default_factory=dict)  # of one call for each trace
    host_bytes: int = 0  # the most that its caller kept during a call
    device_bytes: int = 0  # likewise, on the function's devices


@dataclass(frozen=True, eq=False)
class Placement:
    """How one function lies in memory."""

    jitted: Jitted
    traces: list[Traced]
    fits: dict[Device, Fit]
    host_bytes: int  # beside sdrt's buffers
    loading_bytes: int  # the part of those that one thread takes to load a weight

    def peak_bytes(self, device: Device) -> int:
        return self.fits[device].nbytes + (self.host_bytes if device.kind == "cpu" else 0)

    def resident_bytes(self, device: Device) -> int:
        return sum(self.fits[device].resident.values()) if device in self.fits else 0

    @property
    def staged_bytes(self) -> int:
        """The streamed weights that are kept in host memory."""
        return sum(fit.streamed for fit in self.fits.values() if fit.streaming.staged)


Placements = dict[Calls, Placement]


@dataclass(frozen=True)
class Placer:
    """Places functions within the bytes that sdrt may hold on each device."""

    rooms: Mapping[Device, int]
    cpu: Device

    def place_all(self, functions: Sequence[Calls]) -> Placements:
        """Each function has only to fit by itself. But on a GPU, moving the denoiser's weights and plans is slow."""
        placements = {calls: self.place(calls) for calls in functions}
        placements |= self._staged_denoisers(placements)
        gpus = {device for calls in functions if calls.repeats for device in placements[calls].fits} - {self.cpu}
        for gpu in gpus:
            if _bytes_side_by_side(placements.values(), gpu) > self.rooms[gpu]:
                placements = self._side_by_side(placements, gpu) or self._encoders_beside_denoisers(placements, gpu)
        return placements

    def place(self, calls: Calls, staging_room: int = 0, may_stream: bool = True) -> Placement:
        """Keep a function whole if that fits. Otherwise cut it and stream blocks, if that comes nearer."""
        whole = self._lay_out(calls.whole, list(calls.arguments), calls, None)
        if not self.excess(whole) or not may_stream:
            return whole
        traces = [calls.cut.traced_for(arguments) for arguments in calls.arguments.values()]
        cut = self._lay_out(calls.cut, traces, calls, staging_room)
        return min(whole, cut, key=self.excess)

    def excess(self, placement: Placement) -> int:
        """Count the bytes by which a placement is too large."""
        return sum(max(0, placement.peak_bytes(device) - self.rooms[device]) for device in placement.fits)

    def are_all_resident(self, placements: Collection[Placement]) -> bool:
        """Whether these stream nothing, and none need make way for another."""
        fits = [(device, fit) for placement in placements for device, fit in placement.fits.items()]
        if any(fit.streaming.weights for _, fit in fits):
            return False
        return all(_bytes_side_by_side(placements, device) <= self.rooms[device] for device in dict(fits))

    def _with_room(self, device: Device, room: int) -> "Placer":
        return replace(self, rooms={**self.rooms, device: room})

    def _staged_denoisers(self, placements: Placements) -> Placements:
        """Place the functions that run at every step again, with the host's spare memory for what they stream."""
        spare = self.rooms[self.cpu] - max((each.peak_bytes(self.cpu) for each in placements.values()), default=0)
        staged = {}
        for calls in placements:
            if calls.repeats:
                staged[calls] = self.place(calls, spare)
                spare -= staged[calls].staged_bytes
        return staged

    def _side_by_side(self, placements: Placements, gpu: Device) -> Placements | None:
        """If a denoiser is prefetched anyway, stream so much more that no function need make way for another.

        Returns None if that leaves too little room to prefetch.
        """
        [denoiser, *others] = (calls for calls in placements if calls.repeats)
        if others or placements[denoiser].fits[gpu].streaming.slots < 2:
            return None
        shared = dict(placements)
        for calls, placement in placements.items():
            if calls.encodes_text and placement.resident_bytes(gpu) > _SMALL_ENCODER_SHARE * self.rooms[gpu]:
                shared[calls] = self._with_room(gpu, 0).place(calls)
        for_others = _bytes_side_by_side(shared.values(), gpu) - shared[denoiser].peak_bytes(gpu)
        shared |= self._with_room(gpu, self.rooms[gpu] - for_others)._staged_denoisers(shared)
        is_too_large = _bytes_side_by_side(shared.values(), gpu) > self.rooms[gpu]
        fit = shared[denoiser].fits[gpu]
        if is_too_large or any(map(self.excess, shared.values())) or fit.streaming.slots < 2:
            return None

        # Its slots also take the encoders' blocks.
        size = max(each.fits[gpu].streaming.slot_bytes for each in shared.values() if gpu in each.fits)
        streaming = replace(fit.streaming, slot_bytes=size)
        fit = replace(fit, streaming=streaming, slot_bytes=streaming.slots * gpu.allocator.rounded(size))
        return shared | {denoiser: replace(shared[denoiser], fits=shared[denoiser].fits | {gpu: fit})}

    def _encoders_beside_denoisers(self, placements: Placements, gpu: Device) -> Placements:
        """Stream a text encoder through what the denoisers' weights leave, if it would push them out.

        Its own weights have to be read for each prompt either way.
        """
        held = sum(placement.resident_bytes(gpu) for calls, placement in placements.items() if calls.repeats)
        beside = self._with_room(gpu, self.rooms[gpu] - held)
        streamed = {calls: beside.place(calls) for calls in placements if calls.encodes_text}
        return placements | {calls: each for calls, each in streamed.items() if not beside.excess(each)}

    def _lay_out(self, jitted: Jitted, traces: list[Traced], calls: Calls, staging_room: int | None) -> Placement:
        """Choose which weights are resident on each device. With no `staging_room`, all are."""
        footprints = {self.cpu: Footprint()} | joined(trace.footprints for trace in traces)
        for device in {plan.device for trace in traces for plan in trace.plans}:
            footprints[device].kept = calls.device_bytes
        largest_weight = max((size for each in footprints.values() for size in each.weights.values()), default=0)
        loading_bytes = _LOADING_COPIES * largest_weight
        host_bytes = calls.host_bytes + loading_bytes
        fits = {}
        for device, footprint in footprints.items():
            if staging_room is None:
                fits[device] = fitting.resident(footprint, device)
            elif device is self.cpu:
                fits[device] = fitting.streamed(footprint, device, self.rooms[device] - host_bytes, 0)
            else:
                fits[device] = fitting.streamed(footprint, device, self.rooms[device], staging_room)
            if staging_room and fits[device].streaming.staged:
                staging_room -= fits[device].streamed
        return Placement(jitted, traces, fits, host_bytes, loading_bytes)


def _bytes_side_by_side(placements: Iterable[Placement], device: Device) -> int:
    """Count what functions take if none makes way for another. They share the workspace and the slots."""
    fits = [placement.fits[device] for placement in placements if device in placement.fits]
    weights = {key: size for fit in fits for key, size in fit.resident.items()}
    slot_bytes = device.allocator.rounded(max(fit.streaming.slot_bytes for fit in fits))
    workspace = max(fit.footprint.workspace for fit in fits)
    arrays = sum(fit.footprint.working - fit.footprint.workspace for fit in fits)
    return sum(weights.values()) + max(fit.streaming.slots for fit in fits) * slot_bytes + workspace + arrays
