"""Weight streaming, which diffusers calls group offloading.

A streamed block's weights do not stay on the device. Just before the block runs they are copied
into a slot, a device buffer that all blocks take turns in. They come from the file, or from a
staging buffer in pinned host memory. With two slots and staging buffers, the next block is
prefetched on a second stream while this one computes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format, Layout, aligned
from sdrt.runtime.devices.loader import Transfer, WeightLoader
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Allocator, Span
from sdrt.runtime.devices.packing import size_of
from sdrt.runtime.devices.store import WeightKey

_MAX_SLOTS = 2


@dataclass(frozen=True)
class StreamingConfig:
    """What one function streams to one device."""

    weights: frozenset[int] = frozenset()  # by id
    slots: int = 0  # with two, the next block is prefetched while this one runs
    slot_bytes: int = 0
    staged: bool = False  # keep them in staging buffers, instead of reading the file each time


class _PackedWeight(NamedTuple):
    weight: Weight
    layout: Format | Layout
    offset: int  # from the start of its block


class StreamedBlock:
    """One block's streamed weights, packed side by side in the layouts that the device wants."""

    def __init__(
        self,
        weights: Iterable[tuple[Weight, Format | Layout]],
        staging: Allocator | None,
        loader: WeightLoader,
        may_derive: bool,
    ) -> None:
        """Lay the weights out.

        `staging` is where to allocate a staging buffer, if there is to be one.
        """
        self._loader = loader
        self._may_derive = may_derive
        self.nbytes = 0
        self._weights: list[_PackedWeight] = []
        for weight, layout in weights:
            self._weights.append(_PackedWeight(weight, layout, self.nbytes))
            self.nbytes += aligned(size_of(weight, layout))
        self.is_staged = staging is not None
        self._staging_allocator = staging
        self._staging_buffer: Span | None = None  # filled on first use

    def addresses_in(self, slot: Span) -> dict[WeightKey, Span]:
        """Return where each weight lies when this block is in `slot`."""
        return {
            (id(weight), layout): Span(slot.buffer, slot.address + offset, 0, owner=slot)
            for weight, layout, offset in self._weights
        }

    def copy_to(self, slot: Span, copy_backend: CData | None) -> None:
        """Copy the weights into a slot.

        With a `copy_backend`, the copy is only queued on its stream.
        """
        if not self._staging_allocator:
            self._write_weights(slot)
            return
        if not self._staging_buffer:
            buffer = self._staging_allocator.allocate(self.nbytes, "streamed weights")
            self._write_weights(buffer)
            self._staging_buffer = buffer  # only now, in case the writing is interrupted
        source = ffi.cast("void *", self._staging_buffer.address)
        if copy_backend:
            lib.ggml_backend_tensor_set_async(copy_backend, slot.tensor, source, 0, self.nbytes)
        else:
            lib.ggml_backend_tensor_set(slot.tensor, source, 0, self.nbytes)

    def _write_weights(self, to: Span) -> None:
        transfers = [Transfer(weight, layout, to, offset) for weight, layout, offset in self._weights]
        self._loader.write(transfers, self._may_derive, to_host=self.is_staged)


@dataclass(frozen=True)
class SlotAssignment:
    """Which block a plan streams and into which slot, and which block to prefetch meanwhile."""

    config: StreamingConfig
    block: StreamedBlock
    slot: int
    next_block: StreamedBlock  # after the last block comes the next step's first
    next_slot: int


@dataclass
class _Slot:
    span: Span
    block: StreamedBlock | None = None  # kept alive, since its copy may only be queued so far
    used: bool = False  # whether that block has run


class WeightStreamer:
    """A device's slots.

    Their addresses are fixed, so a streamed block is captured like any other.
    """

    def __init__(self, backend: CData, allocator: Allocator, has_streams: bool) -> None:
        self._backend = backend
        self._allocator = allocator
        self._ggml_device = lib.ggml_backend_get_device(backend)
        self._slots: list[_Slot] = []
        self.can_prefetch = has_streams

        # This type of buffer is pinned, where there is such a thing.
        host_buffer_type = lib.ggml_backend_dev_host_buffer_type(self._ggml_device)
        cpu = lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU)
        self.staging = Allocator(cpu, buffer_type=host_buffer_type)

        # A second backend has a second stream, for prefetching. Two events a slot order the streams.
        self._copy_backend: CData | None = None
        self._copy_done: list[CData] = []
        self._compute_done: list[CData] = []

    @property
    def nbytes(self) -> int:
        return sum(slot.span.nbytes for slot in self._slots)

    def fits(self, config: StreamingConfig) -> bool:
        """Say whether the present slots are enough for `config`, in number and in size."""
        return len(self._slots) >= config.slots and self._slots[0].span.nbytes >= config.slot_bytes

    def reserve(self, config: StreamingConfig) -> None:
        """Replace the slots by those of `config`. Plans that use the old ones must be unloaded."""
        self.release()
        self._slots = [_Slot(self._allocator.allocate(config.slot_bytes, "a block")) for _ in range(config.slots)]
        if config.slots > 1 and not self._copy_backend:
            self._copy_backend = lib.ggml_backend_dev_init(self._ggml_device, ffi.NULL)
            self._copy_done = self._event_for_each_slot()
            self._compute_done = self._event_for_each_slot()

    def release(self) -> None:
        """Free the slots."""
        self._wait_for_copies()
        self._slots = []
        LOCK.collect()

    def span(self, index: int) -> Span:
        """Return a slot's memory."""
        return self._slots[index].span

    def fetch(self, block: StreamedBlock, index: int) -> None:
        """Copy a block into a slot, unless it is there.

        With two slots, a staged block is only queued.
        """
        slot = self._slots[index]
        if slot.block is block:
            return
        if slot.block and not slot.used:  # its staging buffer must outlive its copy
            self._wait_for_copies()
        slot.block = None

        if self._copy_backend and len(self._slots) > 1 and block.is_staged:
            lib.ggml_backend_event_wait(self._copy_backend, self._compute_done[index])
            block.copy_to(slot.span, self._copy_backend)
            lib.ggml_backend_event_record(self._copy_done[index], self._copy_backend)
        else:
            self._wait_for_copies()
            lib.ggml_backend_synchronize(self._backend)
            block.copy_to(slot.span, None)
        slot.block = block
        slot.used = False

    def before_use(self, index: int) -> None:
        """Make the compute stream wait for the copy into a slot."""
        self._slots[index].used = True
        if self._copy_backend:
            lib.ggml_backend_event_wait(self._backend, self._copy_done[index])

    def after_use(self, index: int) -> None:
        """Mark the point in the compute stream after which a slot may be overwritten."""
        if self._copy_backend:
            lib.ggml_backend_event_record(self._compute_done[index], self._backend)

    def _event_for_each_slot(self) -> list[CData]:
        return [lib.ggml_backend_event_new(self._ggml_device) for _ in range(_MAX_SLOTS)]

    def _wait_for_copies(self) -> None:
        if self._copy_backend:
            lib.ggml_backend_synchronize(self._copy_backend)
