"""A device's copies of weights: one for each layout, made once and shared between plans."""

import mmap
import weakref
from collections.abc import Container
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import KernelError
from sdrt.ggml.library import ffi, lib
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.weight import Weight, release_pages, stored_bytes
from sdrt.kernels.formats import Format, Layout, aligned, same_bytes
from sdrt.runtime.devices.memory import Allocator, Span, borrow_host

WeightKey: TypeAlias = tuple[int, Format | Layout]  # a weight's id, and its layout

_ROW_PADDING = 512  # elements; ggml's quantised GPU products read this far past a weight's last row


class _Copy(NamedTuple):
    span: Span
    weight: weakref.ref[Weight]


class _Chunk(NamedTuple):
    """Some of the bytes of a copy."""

    offset: int
    data: NDArray[np.uint8]

    @property
    def end(self) -> int:
        return self.offset + self.data.nbytes


class WeightStore:
    """The weights that are resident on one device."""

    def __init__(self, allocator: Allocator, is_host: bool) -> None:
        self._allocator = allocator
        self._is_host = is_host
        # Oldest first. A dying weight removes its entries at any time, so loops go over a list of them.
        self._copies: dict[WeightKey, _Copy] = {}

    @property
    def nbytes(self) -> int:
        return sum(copy.span.nbytes for copy in list(self._copies.values()))

    def borrowed_bytes(self, mapped: bool) -> int:
        """Count the bytes that are used in place: in a file's pages if `mapped`, or else in arrays."""
        spans = (copy.span for copy in list(self._copies.values()))
        return sum(span.nbytes for span in spans if span.owner is not None and _is_mapped(span.owner) == mapped)

    def __contains__(self, key: WeightKey) -> bool:
        return key in self._copies

    def get(self, weight: Weight, layout: Format | Layout) -> Span:
        """Return a weight's copy, making it on first use.

        It lasts as long as the weight, unless evicted.
        """
        key = (id(weight), layout)
        if key not in self._copies:
            span = self.make_copy(weight, layout)
            reference = weakref.ref(weight, lambda _: self._copies.pop(key, None))
            self._copies[key] = _Copy(span, reference)
        return self._copies[key].span

    def evict(self, nbytes: int, kept: Container[WeightKey]) -> None:
        """Drop copies, oldest first, until they add up to `nbytes`.

        Plans that use them must be unloaded.
        """
        for key in list(self._copies):
            if nbytes <= 0:
                break
            if key in kept:
                continue
            copy = self._copies.pop(key, None)
            if copy is None:  # its weight has died meanwhile
                continue
            nbytes -= self._allocator.rounded(copy.span.nbytes)
            weight = copy.weight()
            if weight is not None:
                release_pages(weight)

    def make_copy(self, weight: Weight, layout: Format | Layout) -> Span:
        """Upload a weight. On the CPU, one that is wanted as it is stored is used in place."""
        chunks = _chunks_of(weight, layout)
        values = chunks[0].data
        is_one_array = _is_as_stored(weight, layout) and not isinstance(weight, ScaledWeight)
        if self._is_host and is_one_array and values.ctypes.data % 4 == 0:
            span = borrow_host(values)
        else:
            span = self._allocator.allocate(chunks[-1].end, weight.name)
            _write_chunks(span, 0, chunks)
        if not _is_mapped(span.owner):
            release_pages(weight)
        return span


def size_of(weight: Weight, layout: Format | Layout) -> int:
    """Compute the bytes of a weight's copy, without making it."""
    if isinstance(layout, Layout):
        count = layout.size(weight.shape) if layout.size else weight.size
        return layout.dtype.nbytes((count,))
    return layout.nbytes(weight.shape) + _padding_bytes(layout)


def write_weight(to: Span, offset: int, weight: Weight, layout: Format | Layout) -> None:
    """Write a weight's copy at an offset in a span, which has `size_of` bytes free there."""
    chunks = _chunks_of(weight, layout)
    if chunks[-1].end > size_of(weight, layout):
        raise KernelError(f"{layout} is larger than {weight}, so it must state its size")
    _write_chunks(to, offset, chunks)
    release_pages(weight)


def _write_chunks(to: Span, start: int, chunks: list[_Chunk]) -> None:
    for offset, data in chunks:
        lib.ggml_backend_tensor_set(to.tensor, ffi.from_buffer(data), start + offset, data.nbytes)


def _is_mapped(array: Any) -> bool:
    """Say whether an array is a view of a memory-mapped file."""
    while isinstance(array, np.ndarray):
        array = array.base
    exporter = getattr(array, "obj", array)  # a memoryview may stand between
    return isinstance(exporter, mmap.mmap)


def _is_as_stored(weight: Weight, layout: Format | Layout) -> bool:
    return isinstance(layout, Format) and same_bytes(layout, Format(weight.dtype), weight.shape)


def _padding_bytes(layout: Format | Layout) -> int:
    if layout.dtype.quantised and layout.dtype.ggml is not None:
        return layout.dtype.nbytes((_ROW_PADDING,))
    return 0


def _chunks_of(weight: Weight, layout: Format | Layout) -> list[_Chunk]:
    """Make the bytes of a copy: the values, then their scales or the padding, if there are any."""
    as_stored = _is_as_stored(weight, layout)
    values = stored_bytes(weight) if as_stored else _rearranged(weight, layout)
    chunks = [_Chunk(0, values)]
    if as_stored and isinstance(weight, ScaledWeight):
        chunks.append(_Chunk(aligned(values.nbytes), stored_bytes(weight.scales())))
    elif padding := _padding_bytes(layout):
        chunks.append(_Chunk(values.nbytes, np.zeros(padding, np.uint8)))
    return chunks


def _rearranged(weight: Weight, layout: Format | Layout) -> NDArray[np.uint8]:
    """Convert a weight's values to another type, order of axes or kernel's layout."""
    array: NDArray[Any]
    if isinstance(layout, Layout):
        array = layout.make(weight.numpy())
        if not isinstance(array, np.ndarray) or array.dtype != layout.dtype.numpy or not array.size:
            raise KernelError(f"the layout {layout.name!r} must make an array of {layout.dtype} from {weight}")
    else:
        # An overflow shows as an infinity in the result, and a pipeline then leaves F16.
        with np.errstate(over="ignore"):
            array = weight.numpy().transpose(layout.axes(weight.shape))
            array = array.astype(layout.dtype.numpy, order="C")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
