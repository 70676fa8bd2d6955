"""The workspace that all of a device's plans share."""

import bisect

from sdrt.ggml.library import CData, ffi, lib
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Allocator, Span

_LIKELY_LIMITS = range(2 << 20, 4 << 30, 2 << 20)  # on the bytes of one buffer


def largest_buffer(ggml_device: CData, buffer_type: CData) -> int:
    """Find the most bytes that one buffer may have.

    Vulkan's drivers allow 2 or 4 GiB, but ggml states 1. It tells the limit only by the tensors that it accepts.
    """

    def is_refused(nbytes: int) -> bool:
        layout = {"type": lib.GGML_TYPE_F32, "ne": [nbytes // 4, 1, 1, 1], "nb": [4, nbytes, nbytes, nbytes]}
        x = ffi.new("struct ggml_tensor *", layout)
        square = ffi.new("struct ggml_tensor *", {**layout, "op": lib.GGML_OP_SQR, "src": [x]})
        return not lib.ggml_backend_dev_supports_op(ggml_device, square)

    stated: int = lib.ggml_backend_buft_get_max_size(buffer_type)
    if stated > _LIKELY_LIMITS[-1]:
        return stated
    return max(stated, bisect.bisect(_LIKELY_LIMITS, False, key=is_refused) * _LIKELY_LIMITS.step)


class Arena:
    """It is as large as the largest plan needs, and is one buffer unless the device limits their size.

    Then all but the last have `chunk_bytes`, so that a larger arena holds whatever a smaller one did.
    """

    def __init__(self, allocator: Allocator, chunk_bytes: int) -> None:
        self._allocator = allocator
        self.chunk_bytes = chunk_bytes
        self.spans: list[Span] = []
        self.generation = 0  # rises whenever addresses inside the arena stop being valid
        self.allocations = 0
        # A scheduler that allocates with this buffer type gets the arena's memory.
        self.buffer_type = lib.sdrt_arena_new(allocator.buffer_type, chunk_bytes)
        # With this one it gets no memory, and only measures. Weights then point at the placeholder.
        self.measuring_type = lib.sdrt_arena_new(allocator.buffer_type, chunk_bytes)
        lib.ggml_backend_buft_alloc_buffer(self.measuring_type, 1 << 60)
        self.placeholder = Span(lib.sdrt_arena_confirm_loan(self.measuring_type), address=4096, nbytes=0)

    @property
    def nbytes(self) -> int:
        return sum(span.nbytes for span in self.spans)

    def size_for(self, chunks: list[int]) -> int:
        """Count the bytes of an arena that can lend chunks of these sizes."""
        return (len(chunks) - 1) * self.chunk_bytes + chunks[-1] if chunks else 0

    def reserve(self, nbytes: int) -> None:
        """Grow to `nbytes`, if the arena is smaller. That moves it."""
        if nbytes > self.nbytes:
            self.release()
            sizes = [min(nbytes - start, self.chunk_bytes) for start in range(0, nbytes, self.chunk_bytes)]
            self.spans = [self._allocator.allocate(size, "a plan's workspace") for size in sizes]
            self.allocations += 1
            lib.sdrt_arena_set_buffers(self.buffer_type, [span.buffer for span in self.spans], len(self.spans))

    def release(self) -> None:
        """Free the memory. Plans that worked in it schedule again on their next run."""
        lib.sdrt_arena_set_buffers(self.buffer_type, ffi.NULL, 0)
        self.spans = []
        self.generation += 1
        LOCK.collect()
