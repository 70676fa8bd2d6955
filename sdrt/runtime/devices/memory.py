"""Buffers on a device, and the arena that all of its plans work in."""

import functools
from collections import defaultdict
from typing import Any

from numpy.typing import NDArray

from sdrt.errors import OutOfMemoryError
from sdrt.ggml.library import CData, address_of, ffi, lib, text
from sdrt.runtime.devices.lock import LOCK

POOL_LIMIT = 256 << 20


class Span:
    """Bytes inside a ggml buffer, which `owner` keeps alive."""

    def __init__(self, buffer: CData, address: int, nbytes: int, owner: object = None) -> None:
        self.buffer, self.address, self.nbytes, self.owner = buffer, address, nbytes, owner

    @functools.cached_property
    def tensor(self) -> CData:
        """The span as a row of bytes, for ggml's copy functions."""
        shape = {"type": lib.GGML_TYPE_I8, "ne": [self.nbytes, 1, 1, 1], "nb": [1, *[self.nbytes] * 3]}
        return ffi.new(
            "struct ggml_tensor *", {**shape, "buffer": self.buffer, "data": ffi.cast("void *", self.address)}
        )


def span_of(tensor: CData) -> Span:
    return Span(tensor.buffer, address_of(tensor.data), lib.ggml_nbytes(tensor))


def borrow_host(array: NDArray[Any]) -> Span:
    """A CPU buffer over an array's own memory."""
    address = array.ctypes.data
    start = address - address % 64  # ggml wants the buffer aligned, though not what is in it
    buffer = lib.ggml_backend_cpu_buffer_from_ptr(ffi.cast("void *", start), array.nbytes + address - start)
    span = Span(buffer, address, array.nbytes, array)
    LOCK.free_with(span, functools.partial(lib.ggml_backend_buffer_free, span.buffer))
    return span


class Allocator:
    """Allocates on one device. Small results are recycled, because a GPU's free waits for all its work."""

    def __init__(self, ggml_device: CData, granule: int = 0, buffer_type: CData = None) -> None:
        """The driver hands out memory of over half a `granule` in whole ones."""
        self._device, self._granule = ggml_device, granule
        self.buffer_type = buffer_type or lib.ggml_backend_dev_buffer_type(ggml_device)
        self._pool: dict[int, list[Span]] = defaultdict(list)
        self._pooled = self.allocated = self.peak = 0
        self.total = self.free_and_total()[1]

    def rounded(self, nbytes: int) -> int:
        """What an allocation takes."""
        return nbytes + -nbytes % self._granule if 0 < self._granule < 2 * nbytes else nbytes

    def free_and_total(self) -> tuple[int, int]:
        sizes = ffi.new("size_t[2]")
        lib.ggml_backend_dev_memory(self._device, sizes, sizes + 1)
        return sizes[0], sizes[1]

    def allocate(self, nbytes: int, purpose: str) -> Span:
        LOCK.collect()
        for _ in range(2):
            # The host would grant more than it has, and end the process on first use.
            if nbytes <= self.total and (buffer := lib.ggml_backend_buft_alloc_buffer(self.buffer_type, nbytes)):
                self.allocated += self.rounded(nbytes)
                self.peak = max(self.peak, self.allocated)
                span = Span(buffer, address_of(lib.ggml_backend_buffer_get_base(buffer)), nbytes)
                LOCK.free_with(span, functools.partial(self._free, buffer, nbytes))
                return span
            self.empty_pool()
        raise OutOfMemoryError(
            f"{text(lib.ggml_backend_dev_name(self._device))} cannot spare {nbytes / 2**20:,.0f} MiB for {purpose}; "
            f"it has {self.total / 2**20:,.0f} MiB in all. Use smaller sizes or a smaller weight type."
        )

    def recycled(self, nbytes: int) -> Span:
        """Memory that is safe to use in the order of the device's stream."""
        LOCK.collect()
        if self._pool.get(nbytes):
            self._pooled -= nbytes
            held = self._pool[nbytes].pop()
        else:
            held = self.allocate(nbytes, "an array")
        loan = Span(held.buffer, held.address, nbytes)
        LOCK.free_with(loan, functools.partial(self._take_back, held))
        return loan

    def empty_pool(self) -> None:
        LOCK.collect()
        self._pool.clear()
        self._pooled = 0
        LOCK.collect()

    def _free(self, buffer: CData, nbytes: int) -> None:
        self.allocated -= self.rounded(nbytes)
        lib.ggml_backend_buffer_free(buffer)

    def _take_back(self, span: Span) -> None:
        if self._pooled + span.nbytes > POOL_LIMIT:
            self._pool.clear()
            self._pooled = 0
        if span.nbytes <= POOL_LIMIT:
            self._pool[span.nbytes].append(span)
            self._pooled += span.nbytes


class Arena:
    """One buffer, as large as the largest workspace asked of it."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.span: Span | None = None
        self.generation = 0  # rises whenever addresses inside the arena stop being valid
        self.allocations = 0
        self.buffer_type = lib.sdrt_arena_new(allocator.buffer_type)
        self.measuring_type = lib.sdrt_arena_new(allocator.buffer_type)
        self.placeholder = Span(lib.ggml_backend_buft_alloc_buffer(self.measuring_type, 1 << 60), 4096, 0)

    @property
    def nbytes(self) -> int:
        return self.span.nbytes if self.span else 0

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            self.release()
            self.span = self._allocator.allocate(nbytes, "a plan's workspace")
            self.allocations += 1
            lib.sdrt_arena_set_buffer(self.buffer_type, self.span.buffer)

    def release(self) -> None:
        lib.sdrt_arena_set_buffer(self.buffer_type, ffi.NULL)
        self.span = None
        self.generation += 1
        LOCK.collect()
