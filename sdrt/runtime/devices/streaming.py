"""Weights that do not stay on a device: each block's are copied into a slot just before it runs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sdrt.ggml.library import CData, ffi, lib
from sdrt.kernels.formats import aligned
from sdrt.runtime.compiler.program import HeldWeight
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Allocator, Span
from sdrt.runtime.devices.store import Key, size_of, write_weight


@dataclass(frozen=True)
class Streaming:
    """What one function streams to one device."""

    weights: frozenset[int] = frozenset()  # by id
    slots: int = 0  # with two, the next block is copied while this one runs
    slot_bytes: int = 0
    staged: bool = False  # keep them in host memory as the device wants them, instead of reading the file each time


class Parcel:
    """One block's streamed weights, side by side."""

    def __init__(self, weights: Sequence[HeldWeight], staging: Allocator | None) -> None:
        *self._offsets, self.nbytes = 0, *itertools.accumulate(aligned(size_of(x.weight, x.layout)) for x in weights)
        self._weights, self._staging = weights, staging
        self._staged: Span | None = None

    def places(self, slot: Span) -> dict[Key, Span]:
        pairs = zip(self._weights, self._offsets, strict=True)
        return {held.key: Span(slot.buffer, slot.address + offset, 0, slot) for held, offset in pairs}

    def send(self, slot: Span, copier: CData | None) -> None:
        """With a `copier`, the copy is only queued there."""
        if not self._staging:
            return self._write(slot)
        if not self._staged:
            self._write(staged := self._staging.allocate(self.nbytes, "streamed weights"))
            self._staged = staged
        arguments = slot.tensor, ffi.cast("void *", self._staged.address), 0, self.nbytes
        lib.ggml_backend_tensor_set_async(copier, *arguments) if copier else lib.ggml_backend_tensor_set(*arguments)

    def _write(self, to: Span) -> None:
        for held, offset in zip(self._weights, self._offsets, strict=True):
            write_weight(to, offset, held.weight, held.layout)


@dataclass
class _Slot:
    span: Span
    parcel: Parcel | None = None
    used: bool = False


class WeightStreamer:
    """A device's slots. Their addresses are fixed, so a streamed block is captured like any other."""

    def __init__(self, backend: CData, allocator: Allocator, has_streams: bool) -> None:
        self._backend, self._allocator, self._slots = backend, allocator, list[_Slot]()
        self._device = device = lib.ggml_backend_get_device(backend)
        self.can_overlap = has_streams
        self.staging = Allocator(
            lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU),
            buffer_type=lib.ggml_backend_dev_host_buffer_type(device),  # pinned, where there is such a thing
        )
        self._copier: CData | None = None
        self._filled: list[CData] = []
        self._emptied: list[CData] = []

    @property
    def nbytes(self) -> int:
        return sum(slot.span.nbytes for slot in self._slots)

    def fits(self, streaming: Streaming) -> bool:
        return len(self._slots) >= streaming.slots and self._slots[0].span.nbytes >= streaming.slot_bytes

    def reserve(self, streaming: Streaming) -> None:
        """Plans that use the old slots must be unloaded."""
        self.release()
        self._slots = [_Slot(self._allocator.allocate(streaming.slot_bytes, "a block")) for _ in range(streaming.slots)]
        if streaming.slots > 1 and not self._copier:
            self._copier = lib.ggml_backend_dev_init(self._device, ffi.NULL)  # a second backend has a second stream
            self._filled, self._emptied = ([lib.ggml_backend_event_new(self._device) for _ in "ab"] for _ in "ab")

    def _wait(self) -> None:
        if self._copier:
            lib.ggml_backend_synchronize(self._copier)

    def release(self) -> None:
        self._wait()
        self._slots = []
        LOCK.collect()

    def span(self, slot: int) -> Span:
        return self._slots[slot].span

    def fetch(self, parcel: Parcel, number: int) -> None:
        """A slot keeps its parcel alive, since the copy may not have been made yet."""
        if (slot := self._slots[number]).parcel is parcel:
            return
        if slot.parcel and not slot.used:
            self._wait()
        copier = self._copier if len(self._slots) > 1 and parcel._staging else None
        slot.parcel = None
        if copier:
            lib.ggml_backend_event_wait(copier, self._emptied[number])
        else:
            self._wait()
            lib.ggml_backend_synchronize(self._backend)
        parcel.send(slot.span, copier)
        if copier:
            lib.ggml_backend_event_record(self._filled[number], copier)
        slot.parcel, slot.used = parcel, False

    def before_use(self, number: int) -> None:
        self._slots[number].used = True
        if self._copier:
            lib.ggml_backend_event_wait(self._backend, self._filled[number])

    def after_use(self, number: int) -> None:
        if self._copier:
            lib.ggml_backend_event_record(self._emptied[number], self._backend)


@dataclass(frozen=True)
class Ticket:
    """A plan's place in the order of streaming."""

    streaming: Streaming
    parcel: Parcel
    slot: int
    following: tuple[Parcel, int]  # after the last block comes the next step's first
