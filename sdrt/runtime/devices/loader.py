"""Writing weights' copies into a device's memory.

On a GPU, several threads each take a weight, and others move its slabs: from the file into a pinned buffer, and from
there to the card on the thread's own stream. So reading overlaps copying. A weight that follows from another
(a `Derivation`) is uploaded as that other, and computed on the card.
"""

import functools
import importlib.util
import queue
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt import host, mappings
from sdrt.cancelling import raise_if_cancelled
from sdrt.errors import KernelError
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import ffi, lib
from sdrt.ggml.vendors import THREADS_OWN_STREAM
from sdrt.graph.weight import Derivation, Weight, as_bytes, release_pages, stored_bytes
from sdrt.kernels.formats import Format, Layout, aligned, same_bytes
from sdrt.kernels.match import DeviceInfo
from sdrt.kernels.triton_start import TRITON_KINDS
from sdrt.runtime.devices.memory import Allocator, Span
from sdrt.runtime.devices.packing import chunks_of, size_of

DERIVE_WEIGHT = "derive_weight"  # the kernel's name, for `disable`
SLAB_BYTES = 8 << 20
MAX_THREADS = 8
_LARGE = 1 << 18  # a weight of fewer values is not worth a thread or a kernel


class Transfer(NamedTuple):
    """A weight, and the place for its copy."""

    weight: Weight
    layout: Format | Layout
    to: Span
    offset: int = 0


class _Lane(NamedTuple):
    """One thread's buffers. Those on the card are None where no transfer needs them."""

    pinned: Span
    source: Span | None
    factors: Span | None  # of a LoRA, and a balance
    result: Span | None  # for a copy that is bound for the host


class WeightLoader:
    """One device's. Its caller holds the device lock, and its threads neither allocate nor free."""

    def __init__(self, info: DeviceInfo, driver: Driver | None, allocator: Allocator, pinned: Allocator) -> None:
        self.threads = MAX_THREADS  # the planner lowers this when the host's memory is short
        self._info = info
        self._driver = driver
        self._allocator = allocator
        self._pinned_allocator = pinned
        self._pinned: list[Span] = []

    @functools.cached_property
    def _uploaders(self) -> futures.ThreadPoolExecutor:
        assert self._driver
        return futures.ThreadPoolExecutor(MAX_THREADS, "sdrt-uploader", self._driver.activate)

    @functools.cached_property
    def can_derive(self) -> bool:
        return self._info.kind in TRITON_KINDS and bool(self._driver and importlib.util.find_spec("triton"))

    def derivation(self, weight: Weight, layout: Format | Layout) -> Derivation | None:
        """Say how this device can compute a copy, or return None if that is for the host."""
        is_large_matrix = weight.ndim == 2 and weight.size >= _LARGE and 4 * weight.shape[1] <= SLAB_BYTES
        if not is_large_matrix or isinstance(layout, Layout) or self._info.kind not in TRITON_KINDS:
            return None
        if not same_bytes(layout, Format(layout.dtype), weight.shape):
            return None
        is_converted = layout.dtype is not weight.dtype
        if is_converted and (layout.has_scales or Format(weight.dtype).has_scales):
            return None
        derivation = weight.derivation or (Derivation(weight) if is_converted else None)
        if not derivation or not self.can_derive:
            return None
        from sdrt.kernels.gpu import derive  # which imports Triton

        is_supported = derive.supports(self._info, derivation.source.dtype, layout.dtype, weight.shape[1])
        return derivation if is_supported else None

    def write(self, transfers: Sequence[Transfer], may_derive: bool, to_host: bool = False) -> None:
        """Make these copies, and wait for them. `to_host` says that their places are in staging buffers."""
        if not self._driver or all(transfer.weight.size < _LARGE for transfer in transfers):
            for transfer in transfers:
                raise_if_cancelled()
                _write_from_host(transfer, _copy)
            return

        derivations = [self.derivation(each.weight, each.layout) if may_derive else None for each in transfers]
        slabs = sum(1 + size_of(each.weight, each.layout) // SLAB_BYTES for each in transfers)
        threads = min(self.threads, host.cpu_count(), slabs)
        free_lanes: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for lane in self._lanes(threads, list(filter(None, derivations)), to_host):
            free_lanes.put(lane)

        def in_a_lane(work: Callable[..., None], *arguments: Any) -> None:
            lane = free_lanes.get()
            try:
                work(*arguments, lane)
            finally:
                free_lanes.put(lane)

        def upload_in_slabs(to: Span, offset: int, data: NDArray[Any]) -> None:
            """A streamed block has few weights, so the threads must share its largest."""
            slabs = [(offset + at, data[at : at + SLAB_BYTES]) for at in range(0, data.nbytes, SLAB_BYTES)]
            for job in futures.wait([self._uploaders.submit(in_a_lane, _upload, to, *slab) for slab in slabs]).done:
                job.result()

        def write_one(transfer: Transfer, derivation: Derivation | None) -> None:
            if derivation:
                in_a_lane(self._derive_and_wait, transfer, derivation)
            else:
                _write_from_host(transfer, _copy if to_host else upload_in_slabs)

        pool = futures.ThreadPoolExecutor(threads, "sdrt-loader", self._driver.activate)
        jobs: list[futures.Future[None]] = []
        try:
            jobs += (pool.submit(write_one, *pair) for pair in zip(transfers, derivations, strict=True))
            for job in jobs:
                raise_if_cancelled()
                job.result()
        finally:  # no thread may go on writing to memory that the caller then frees
            pool.shutdown(wait=False)
            futures.wait([job for job in jobs if not job.cancel()])

    def release(self) -> None:
        """Free the pinned buffers."""
        self._pinned = []

    def _lanes(self, count: int, derivations: Sequence[Derivation], to_host: bool) -> Iterable[_Lane]:
        while len(self._pinned) < count:
            self._pinned.append(self._pinned_allocator.allocate(SLAB_BYTES, "loading weights"))

        def on_card(nbytes: int) -> Span | None:
            return self._allocator.allocate(nbytes, "computing weights") if nbytes else None

        slab_bytes = SLAB_BYTES if derivations else 0
        factor_bytes = max(map(_factor_bytes, derivations), default=0)
        for pinned in self._pinned[:count]:
            yield _Lane(pinned, on_card(slab_bytes), on_card(factor_bytes), on_card(slab_bytes if to_host else 0))

    def _derive_and_wait(self, transfer: Transfer, derivation: Derivation, lane: _Lane) -> None:
        assert self._driver
        try:
            self._derive(transfer, derivation, lane)
        finally:
            self._driver.synchronise(THREADS_OWN_STREAM)

    def _derive(self, transfer: Transfer, derivation: Derivation, lane: _Lane) -> None:
        """Compute a copy on the card, a slab of rows at a time.

        A slab's kernel runs while the next is read. ggml copies on the same stream, so that copy waits for the kernel.
        """
        from sdrt.kernels.gpu import derive

        assert self._driver and lane.source
        weight = transfer.weight
        height, width = weight.shape
        target = transfer.layout.dtype
        has_scales = Format(target).has_scales
        has_factors = (bool(derivation.low_rank), derivation.balance is not None)
        variant = derive.Variant(derivation.source.dtype, target, derivation.group, *has_factors)
        launch = derive.launcher(self._driver, self._info, THREADS_OWN_STREAM, variant)

        rank = derivation.rank
        down, up, balance = _upload_factors(derivation, lane)

        source = stored_bytes(derivation.source).reshape(height, -1)
        row_bytes = width if has_scales else target.nbytes((width,))
        slab_rows = SLAB_BYTES // max(source.shape[1], row_bytes + 4)
        for first in range(0, height, slab_rows):
            rows = source[first : first + slab_rows]
            _upload(lane.source, 0, rows.reshape(-1), lane)
            values_offset = transfer.offset + first * row_bytes
            scales_offset = transfer.offset + aligned(weight.size) + 4 * first
            if lane.result:
                out = lane.result.address
                scales = out + len(rows) * row_bytes
            else:
                out = transfer.to.address + values_offset
                scales = transfer.to.address + scales_offset
            up_rows = up + 4 * rank * first
            launch(derive.Slab(lane.source.address, down, up_rows, balance, out, scales, len(rows), width, rank))
            if lane.result:
                _download(lane.result, 0, transfer.to.address + values_offset, len(rows) * row_bytes)
            if lane.result and has_scales:
                _download(lane.result, len(rows) * row_bytes, transfer.to.address + scales_offset, 4 * len(rows))
        release_pages(weight)


def _factor_bytes(derivation: Derivation) -> int:
    balance_bytes = 0 if derivation.balance is None else derivation.balance.nbytes
    return 4 * derivation.rank * sum(derivation.source.shape) + balance_bytes


def _upload_factors(derivation: Derivation, lane: _Lane) -> list[int]:
    """Put a LoRA's `down` and `up` on the card, and the balance. Returns their addresses, 0 for an absent one."""
    low_rank = derivation.low_rank() if derivation.low_rank else (None, None)
    addresses = []
    offset = 0
    for factor in (*low_rank, derivation.balance):
        if factor is None or not lane.factors:
            addresses.append(0)
            continue
        _upload(lane.factors, offset, as_bytes(np.asarray(factor, np.float32)), lane)
        addresses.append(lane.factors.address + offset)
        offset += 4 * factor.size
    return addresses


def _write_from_host(transfer: Transfer, write: Callable[[Span, int, NDArray[Any]], None]) -> None:
    """Make a copy's bytes on the host, and write them."""
    weight, layout, to, start = transfer
    chunks = chunks_of(weight, layout)
    if chunks[-1].end > size_of(weight, layout):
        raise KernelError(f"{layout} is larger than {weight}, so it must state its size")
    for offset, data in chunks:
        write(to, start + offset, data)
    release_pages(weight)


def _copy(to: Span, offset: int, data: NDArray[Any]) -> None:
    lib.ggml_backend_tensor_set(to.tensor, ffi.from_buffer(data), offset, data.nbytes)


def _upload(to: Span, offset: int, data: NDArray[Any], lane: _Lane) -> None:
    """Copy bytes to a span through a lane's pinned buffer, and wait for them."""
    buffer = np.frombuffer(ffi.buffer(lane.pinned.pointer, lane.pinned.nbytes), np.uint8)
    for start in range(0, data.nbytes, buffer.nbytes):
        piece = data[start : start + buffer.nbytes]
        mappings.copy(buffer[: piece.nbytes], piece)
        _copy(to, offset + start, buffer[: piece.nbytes])


def _download(source: Span, offset: int, host_address: int, nbytes: int) -> None:
    lib.ggml_backend_tensor_get(source.tensor, ffi.cast("void *", host_address), offset, nbytes)
