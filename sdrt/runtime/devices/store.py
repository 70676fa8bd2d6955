"""A device's copies of weights: one for each layout, made once and shared between plans."""

import weakref
from collections.abc import Container, Iterable
from typing import NamedTuple, TypeAlias

from sdrt.cancelling import raise_if_cancelled
from sdrt.ggml.library import ffi, lib
from sdrt.graph.scaled import ScaledWeight
from sdrt.graph.weight import Weight, release_pages
from sdrt.kernels.formats import Format, Layout
from sdrt.mappings import mapping_of
from sdrt.runtime.devices.loader import Transfer, WeightLoader
from sdrt.runtime.devices.memory import Allocator, Span, borrow_host
from sdrt.runtime.devices.packing import chunks_of, is_as_stored, size_of

WeightKey: TypeAlias = tuple[int, Format | Layout]  # a weight's id, and its layout


class _Copy(NamedTuple):
    span: Span
    weight: weakref.ref[Weight]


class WeightStore:
    """The weights that are resident on one device."""

    def __init__(self, allocator: Allocator, loader: WeightLoader, is_host: bool) -> None:
        self._loader = loader
        self._allocator = allocator
        self._is_host = is_host
        # Oldest first. A dying weight removes its entries at any time, so loops go over a list of them.
        self._copies: dict[WeightKey, _Copy] = {}

    @property
    def nbytes(self) -> int:
        return sum(copy.span.nbytes for copy in list(self._copies.values()))

    def borrowed_bytes(self, mapped: bool) -> int:
        """Count the bytes that are used in place: in a file's pages if `mapped`, or else in arrays."""
        if not self._is_host:
            return 0
        spans = (copy.span for copy in list(self._copies.values()) if copy.span.owner is not None)
        return sum(span.nbytes for span in spans if (mapping_of(span.owner) is not None) == mapped)

    def __contains__(self, key: WeightKey) -> bool:
        return key in self._copies

    def load(self, wanted: Iterable[tuple[Weight, Format | Layout]], may_derive: bool = False) -> None:
        """Make the copies that are missing. Each lasts as long as its weight, unless evicted.

        `may_derive` lets the device compute those that follow from other weights.
        """
        missing = {(id(weight), layout): (weight, layout) for weight, layout in wanted}
        transfers = []
        for key, (weight, layout) in missing.items():
            if key in self._copies:
                continue
            raise_if_cancelled()
            if self._is_host or (isinstance(layout, Layout) and not layout.size):
                self._add(weight, layout, self._made_and_measured(weight, layout))
            else:
                span = self._allocator.allocate(size_of(weight, layout), weight.name)
                transfers.append(Transfer(weight, layout, span))
        self._loader.write(transfers, may_derive)
        for transfer in transfers:
            self._add(transfer.weight, transfer.layout, transfer.to)

    def get(self, weight: Weight, layout: Format | Layout) -> Span:
        """Return a copy that `load` has made."""
        return self._copies[id(weight), layout].span

    def _add(self, weight: Weight, layout: Format | Layout, span: Span) -> None:
        key = (id(weight), layout)
        reference = weakref.ref(weight, lambda _: self._copies.pop(key, None))
        self._copies[key] = _Copy(span, reference)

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

    def _made_and_measured(self, weight: Weight, layout: Format | Layout) -> Span:
        """Make a copy before its memory: its size may be unknown, and on the CPU it may be used in place."""
        chunks = chunks_of(weight, layout)
        values = chunks[0].data
        is_one_array = is_as_stored(weight, layout) and not isinstance(weight, ScaledWeight)
        if self._is_host and is_one_array and values.ctypes.data % 4 == 0:
            span = borrow_host(values)
        else:
            span = self._allocator.allocate(chunks[-1].end, weight.name)
            for offset, data in chunks:
                lib.ggml_backend_tensor_set(span.tensor, ffi.from_buffer(data), offset, data.nbytes)
        if mapping_of(span.owner) is None:
            release_pages(weight)
        return span
