"""A device's copies of weights: one for each layout, made once and shared between plans."""

import mmap
import weakref
from collections.abc import Container, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import KernelError
from sdrt.ggml.library import ffi, lib
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.weight import Weight, release_pages, stored_bytes
from sdrt.kernels.formats import Format, Layout, aligned, same_bytes
from sdrt.runtime.devices.memory import Allocator, Span, borrow_host

Key: TypeAlias = tuple[int, Format | Layout]  # a weight's id, and its layout

_ROW_PADDING = 512  # elements; ggml's quantised GPU products read this far past a weight's last row


class WeightStore:
    def __init__(self, allocator: Allocator, is_host: bool) -> None:
        self._allocator, self._is_host = allocator, is_host
        self._copies: dict[Key, tuple[Span, weakref.ref[Weight]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(span.nbytes for span, _ in list(self._copies.values()))

    def borrowed(self, mapped: bool) -> int:
        """The bytes that are used where they lie: in a file's pages, or else in an array."""
        spans = (span for span, _ in list(self._copies.values()) if span.owner is not None)
        return sum(span.nbytes for span in spans if _is_mapped(span.owner) == mapped)

    def __contains__(self, key: Key) -> bool:
        return key in self._copies

    def get(self, weight: Weight, layout: Format | Layout) -> Span:
        """The copy lasts as long as the weight does, unless it is evicted."""
        if (key := (id(weight), layout)) not in self._copies:
            self._copies[key] = self._make(weight, layout), weakref.ref(weight, lambda _: self._copies.pop(key, None))
        return self._copies[key][0]

    def evict(self, nbytes: int, kept: Container[Key]) -> None:
        """Drop copies, oldest first, until they add up to `nbytes`. Plans that use them must be unloaded."""
        for key in [key for key in list(self._copies) if key not in kept]:
            if nbytes > 0 and (copy := self._copies.pop(key, None)):
                nbytes -= self._allocator.rounded(copy[0].nbytes)
                if (weight := copy[1]()) is not None:
                    release_pages(weight)

    def _make(self, weight: Weight, layout: Format | Layout) -> Span:
        parts = list(_parts(weight, layout))
        whole = _is_as_stored(weight, layout) and not isinstance(weight, ScaledWeight)
        if self._is_host and whole and (raw := parts[0][1]).ctypes.data % 4 == 0:
            span = borrow_host(raw)
        else:
            span = self._allocator.allocate(parts[-1][0] + parts[-1][1].nbytes, weight.name)
            _write(span, 0, parts)
        if not _is_mapped(span.owner):
            release_pages(weight)
        return span


def size_of(weight: Weight, layout: Format | Layout) -> int:
    """Of a copy, without making it."""
    if isinstance(layout, Layout):
        return layout.dtype.nbytes((layout.size(weight.shape) if layout.size else weight.size,))
    return layout.nbytes(weight.shape) + _padding(layout)


def write_weight(to: Span, offset: int, weight: Weight, layout: Format | Layout) -> None:
    """Into room of `size_of` bytes."""
    parts = list(_parts(weight, layout))
    if parts[-1][0] + parts[-1][1].nbytes > size_of(weight, layout):
        raise KernelError(f"{layout} is larger than {weight}, so it must state its size")
    _write(to, offset, parts)
    release_pages(weight)


def _write(to: Span, start: int, parts: list[tuple[int, NDArray[np.uint8]]]) -> None:
    for offset, raw in parts:
        lib.ggml_backend_tensor_set(to.tensor, ffi.from_buffer(raw), start + offset, raw.nbytes)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


def _is_as_stored(weight: Weight, layout: Format | Layout) -> bool:
    return isinstance(layout, Format) and same_bytes(layout, Format(weight.dtype), weight.shape)


def _padding(layout: Format | Layout) -> int:
    return layout.dtype.nbytes((_ROW_PADDING,)) if layout.dtype.quantised and layout.dtype.ggml is not None else 0


def _parts(weight: Weight, layout: Format | Layout) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """A copy's bytes, with their offsets."""
    as_stored = _is_as_stored(weight, layout)
    yield 0, (raw := stored_bytes(weight) if as_stored else _arrange(weight, layout))
    if as_stored and isinstance(weight, ScaledWeight):
        yield aligned(raw.nbytes), stored_bytes(weight.scales())
    elif _padding(layout):
        yield raw.nbytes, np.zeros(_padding(layout), np.uint8)


def _arrange(weight: Weight, layout: Format | Layout) -> NDArray[np.uint8]:
    array: NDArray[Any]
    if isinstance(layout, Layout):
        array = layout.make(weight.numpy())
        if not isinstance(array, np.ndarray) or array.dtype != layout.dtype.numpy or not array.size:
            raise KernelError(f"the layout {layout.name!r} must make an array of {layout.dtype} from {weight}")
    else:
        with np.errstate(over="ignore"):  # an infinity shows in the result, and a pipeline then leaves F16
            array = weight.numpy().transpose(layout.axes(weight.shape)).astype(layout.dtype.numpy, order="C")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
