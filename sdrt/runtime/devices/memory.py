"""Buffers on a device."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from sdrt import host
from sdrt.errors import GgmlError, OutOfMemoryError
from sdrt.ggml.library import CData, address_of, ffi, lib, text
from sdrt.runtime.devices.lock import LOCK

POOL_LIMIT = 256 << 20  # the most bytes of freed arrays that a device keeps for reuse
_HOST_BUFFER_ALIGNMENT = 64
_VOID_POINTER = ffi.typeof("void *")


class Span:
    """A range of bytes inside a ggml buffer, which `owner` keeps alive."""

    def __init__(self, buffer: CData, address: int, nbytes: int, owner: object = None) -> None:
        self.buffer = buffer
        self.address = address
        self.nbytes = nbytes
        self.owner = owner

    @property
    def pointer(self) -> CData:
        return ffi.cast(_VOID_POINTER, self.address)

    @functools.cached_property
    def tensor(self) -> CData:
        """The span as a ggml tensor of one row of bytes, for ggml's copy functions."""
        fields = {
            "type": lib.GGML_TYPE_I8,
            "ne": [self.nbytes, 1, 1, 1],
            "nb": [1, self.nbytes, self.nbytes, self.nbytes],
            "buffer": self.buffer,
            "data": self.pointer,
        }
        return ffi.new("struct ggml_tensor *", fields)


class _Loan(Span):
    """A pooled buffer, which goes back when this is gone. `weakref.finalize` would slow a small call down."""

    def __init__(self, allocation: Span, give_back: Callable[[], None]) -> None:
        super().__init__(allocation.buffer, allocation.address, allocation.nbytes)
        self._give_back = give_back

    def __del__(self) -> None:
        if not sys.is_finalizing():
            LOCK.free_when_idle(self._give_back)


def span_of(tensor: CData) -> Span:
    """Return the memory of an allocated ggml tensor."""
    return Span(tensor.buffer, address_of(tensor.data), lib.ggml_nbytes(tensor))


def borrow_host(array: NDArray[Any]) -> Span:
    """Wrap an array's own memory in a CPU buffer, without copying it."""
    address = array.ctypes.data
    # ggml wants the buffer aligned, though not what is in it, so the buffer starts a little earlier.
    misalignment = address % _HOST_BUFFER_ALIGNMENT
    start = ffi.cast("void *", address - misalignment)
    buffer = lib.ggml_backend_cpu_buffer_from_ptr(start, misalignment + array.nbytes)
    span = Span(buffer, address, array.nbytes, owner=array)
    LOCK.free_with(span, functools.partial(lib.ggml_backend_buffer_free, buffer))
    return span


class Allocator:
    """Allocates on one device.

    Small results are pooled, because a GPU's free waits for all its work.
    """

    def __init__(self, ggml_device: CData, granularity: int = 0, buffer_type: CData = None) -> None:
        """`granularity` is the driver's: it rounds requests of over half that up to whole multiples."""
        self._ggml_device = ggml_device
        self._granularity = granularity
        self.buffer_type = buffer_type or lib.ggml_backend_dev_buffer_type(ggml_device)
        self._pool: dict[int, list[Span]] = defaultdict(list)  # by size
        self._pooled_bytes = 0
        # By id, since Vulkan gives all buffers one address.
        # Held by its loan alone, a buffer in a garbage cycle would be freed and then pooled.
        self._lent: dict[int, Span] = {}
        self.allocated = 0  # bytes, the pool's included
        self.peak = 0
        self.card: CData = None  # a GPU's backend, which must be working for a buffer to be freed
        _, self.total = self.free_and_total()

    def rounded(self, nbytes: int) -> int:
        """Return the bytes that an allocation of this size really takes."""
        if 0 < self._granularity < 2 * nbytes:
            padding = -nbytes % self._granularity
            return nbytes + padding
        return nbytes

    def free_and_total(self) -> tuple[int, int]:
        """Ask the device for its free and total bytes."""
        free = ffi.new("size_t *")
        total = ffi.new("size_t *")
        lib.ggml_backend_dev_memory(self._ggml_device, free, total)
        return free[0], total[0]

    def allocate(self, nbytes: int, purpose: str) -> Span:
        """Allocate a buffer that is freed with the span. `purpose` is for the error message."""
        LOCK.collect()
        for _attempt in range(2):  # the second with an empty pool
            if span := self._try_to_allocate(nbytes):
                return span
            self.empty_pool()
        name = text(lib.ggml_backend_dev_name(self._ggml_device))
        raise OutOfMemoryError(
            f"{name} cannot spare {nbytes / 2**20:,.0f} MiB for {purpose}; "
            f"it has {self.total / 2**20:,.0f} MiB in all. Use smaller sizes or a smaller weight type."
        )

    def allocate_pooled(self, nbytes: int) -> Span:
        """Take a buffer from the pool, or else allocate one. It goes back to the pool with the span.

        Queued work may still use it, so it is safe only in the order of the device's stream.
        """
        LOCK.collect()
        if self._pool.get(nbytes):
            self._pooled_bytes -= nbytes
            allocation = self._pool[nbytes].pop()
        else:
            allocation = self.allocate(nbytes, "an array")
        self._lent[id(allocation)] = allocation
        return _Loan(allocation, functools.partial(self._return_to_pool, id(allocation)))

    def empty_pool(self) -> None:
        """Free the pooled buffers."""
        LOCK.collect()  # which returns buffers to the pool
        self._pool.clear()
        self._pooled_bytes = 0
        LOCK.collect()  # which frees them

    def _try_to_allocate(self, nbytes: int) -> Span | None:
        if nbytes > self.total:  # the host would grant it, and end the process on first use
            return None
        buffer = lib.ggml_backend_buft_alloc_buffer(self.buffer_type, nbytes)
        if not buffer:
            return None
        self.allocated += self.rounded(nbytes)
        self.peak = max(self.peak, self.allocated)
        span = Span(buffer, address_of(lib.ggml_backend_buffer_get_base(buffer)), nbytes)
        if self.buffer_type == lib.ggml_backend_cpu_buffer_type():
            host.prefer_huge_pages(span.address, nbytes)
        LOCK.free_with(span, functools.partial(self._free, buffer, nbytes))
        return span

    def _free(self, buffer: CData, nbytes: int) -> None:
        self.allocated -= self.rounded(nbytes)
        try:
            if self.card:
                lib.ggml_backend_synchronize(self.card)  # which freeing would do anyway
        except GgmlError:
            return  # on a card that has failed, ggml's free would end the process
        lib.ggml_backend_buffer_free(buffer)

    def _return_to_pool(self, key: int) -> None:
        span = self._lent.pop(key)
        if self._pooled_bytes + span.nbytes > POOL_LIMIT:
            self._pool.clear()
            self._pooled_bytes = 0
        if span.nbytes <= POOL_LIMIT:
            self._pool[span.nbytes].append(span)
            self._pooled_bytes += span.nbytes
