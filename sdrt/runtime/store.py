"""A device's copies of weights: one for each layout, made once and shared between plans."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import KernelError
from sdrt.ggml.library import ffi, lib
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.weight import Weight, release_pages, stored_bytes
from sdrt.kernels.formats import Format, Layout, aligned, same_bytes
from sdrt.runtime.memory import Allocator, Span, borrow_host

_ROW_PADDING = 512  # elements; ggml's quantised GPU products read this far past a weight's last row


class WeightStore:
    def __init__(self, allocator: Allocator, is_host: bool) -> None:
        self._allocator, self._is_host = allocator, is_host
        self._spans: dict[int, dict[Format | Layout, Span]] = {}

    @property
    def nbytes(self) -> int:
        return sum(span.nbytes for layouts in list(self._spans.values()) for span in layouts.values())

    def get(self, weight: Weight, layout: Format | Layout) -> Span:
        """The copy lasts as long as the weight does."""
        if id(weight) not in self._spans:
            self._spans[id(weight)] = {}
            weakref.finalize(weight, self._spans.pop, id(weight)).atexit = False
        layouts = self._spans[id(weight)]
        if layout not in layouts:
            layouts[layout] = self._make(weight, layout)
        return layouts[layout]

    def _make(self, weight: Weight, layout: Format | Layout) -> Span:
        as_stored = isinstance(layout, Format) and same_bytes(layout, Format(weight.dtype), weight.shape)
        raw = stored_bytes(weight) if as_stored else _arrange(weight, layout)
        if isinstance(weight, ScaledWeight) and as_stored:
            return self._with_scales(weight, raw)
        if self._is_host and as_stored and raw.ctypes.data % 4 == 0:
            return borrow_host(raw)
        padding = layout.dtype.nbytes((_ROW_PADDING,)) if layout.dtype.quantised else 0
        span = self._allocator.allocate(raw.nbytes, weight.name, padding)
        if padding:
            lib.ggml_backend_buffer_clear(span.buffer, 0)
        lib.ggml_backend_tensor_set(span.tensor, ffi.from_buffer(raw), 0, raw.nbytes)
        release_pages(weight)
        return span

    def _with_scales(self, weight: ScaledWeight, codes: NDArray[np.uint8]) -> Span:
        span = self._allocator.allocate(Format(weight.dtype).nbytes(weight.shape), weight.name)
        for offset, raw in ((0, codes), (aligned(codes.nbytes), stored_bytes(weight.scales()))):
            lib.ggml_backend_tensor_set(span.tensor, ffi.from_buffer(raw), offset, raw.nbytes)
        release_pages(weight)
        return span


def _arrange(weight: Weight, layout: Format | Layout) -> NDArray[np.uint8]:
    array: NDArray[Any]
    if isinstance(layout, Layout):
        array = layout.make(weight.numpy())
        if not isinstance(array, np.ndarray) or array.dtype != layout.dtype.numpy or not array.size:
            raise KernelError(f"the layout {layout.name!r} must make an array of {layout.dtype} from {weight}")
    else:
        array = weight.numpy().transpose(layout.axes(weight.shape)).astype(layout.dtype.numpy, order="C")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
