"""An open device: its wrapped backend, its memory, and what its plans share."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from sdrt import host
from sdrt.errors import SettingError
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import CData, cpu_registry, ffi, lib, text
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.devices import forks
from sdrt.runtime.devices.arena import Arena, largest_buffer
from sdrt.runtime.devices.loader import WeightLoader
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Allocator, Span
from sdrt.runtime.devices.store import WeightKey, WeightStore
from sdrt.runtime.devices.streaming import WeightStreamer

_MAX_THREADS = 512  # ggml's limit
_GPU_ALLOCATION_GRANULARITY = 2 << 20
_MANY_COPIES = 8
_SMALL_COPY_BYTES = 1 << 15


@dataclass(frozen=True)
class DeviceStats:
    """Bytes held now, and counts since the device was opened.

    Runs are counted in ggml's splits: a plan that stays on one device has one.
    """

    workspace_bytes: int
    weight_bytes: int
    measurements: int
    workspace_allocations: int
    eager_runs: int
    captures: int
    replays: int


class Device:
    """The CPU, a GPU or a device of an RPC server. Get one from `sdrt.device`."""

    def __init__(
        self, name: str, info: DeviceInfo, backend: CData, driver: Driver | None = None, stream: int = 0
    ) -> None:
        ggml_device = lib.ggml_backend_get_device(backend)
        self.name = name
        self.info = info
        self.description = text(lib.ggml_backend_dev_description(ggml_device)).strip()
        self.driver = driver
        self.stream = stream
        self._is_host = info.kind == "cpu"  # which queues no work
        self.is_kernel_sound: Callable[[Any], bool] | None = None  # set on cards that are untried

        # The bridge's wrapper runs kernels between ggml's own nodes, captures them, and counts runs.
        self._unwrapped_backend = backend
        self.counters = ffi.new("sdrt_counters *")
        capture_calls = driver.capture_calls if driver else ffi.NULL
        self.backend = lib.sdrt_wrap(backend, ffi.cast("void *", stream), capture_calls, self.counters)

        self.allocator = Allocator(ggml_device, _GPU_ALLOCATION_GRANULARITY if driver else 0)
        self.allocator.card = backend if driver else None
        self.arena = Arena(self.allocator, largest_buffer(ggml_device, self.allocator.buffer_type))
        self.streamer = WeightStreamer(self.backend, self.allocator, has_streams=driver is not None)
        self.loader = WeightLoader(info, driver, self.allocator, self.streamer.staging)
        self.weights = WeightStore(self.allocator, self.loader, is_host=self._is_host)

        self.plans: weakref.WeakSet[Any] = weakref.WeakSet()
        # Both caches outlive plans, and are keyed by a program's signature, so equal plans share them.
        self.measurements: LRUCache[bytes, Any] = LRUCache(maxsize=1024)
        self.spare_captures: LRUCache[bytes, Any] = LRUCache(maxsize=16)  # of plans that are gone
        self.measurement_count = 0

        if not self._is_host:
            forks.tie_to_process(self)

    @property
    def kind(self) -> str:
        return self.info.kind

    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes."""
        with LOCK:
            return self.allocator.free_and_total()

    def stats(self) -> DeviceStats:
        """Report what the device holds, and how often it has measured, run, captured and replayed."""
        return DeviceStats(
            workspace_bytes=self.arena.nbytes,
            weight_bytes=self.weights.nbytes,
            measurements=self.measurement_count,
            workspace_allocations=self.arena.allocations,
            eager_runs=self.counters.eager,
            captures=self.counters.captured,
            replays=self.counters.replayed,
        )

    def set_threads(self, count: int) -> None:
        """Set the number of threads that the CPU computes with."""
        if self.kind != "cpu" or not isinstance(count, int) or not 1 <= count <= _MAX_THREADS:
            raise SettingError(
                f"threads must be from 1 to {_MAX_THREADS} and for the CPU, got {count!r} for {self.name}"
            )
        with LOCK:
            address = lib.ggml_backend_reg_get_proc_address(cpu_registry, b"ggml_backend_set_n_threads")
            set_n_threads = ffi.cast("ggml_backend_set_n_threads_t", address)
            set_n_threads(self._unwrapped_backend, count)
            self.info = dataclasses.replace(self.info, processors=count)

    def synchronize(self) -> None:
        """Wait for the work that is queued."""
        with LOCK:
            lib.ggml_backend_synchronize(self.backend)

    def release(self) -> None:
        """Give back the workspace and spare buffers.

        Plans and their measurements stay, and allocate again on use.
        """
        with LOCK:
            self.synchronize()
            self.unload_plans()
            self.arena.release()
            self.loader.release()
            self.streamer.release()
            self.allocator.empty_pool()
            self.spare_captures.clear()

    def held_bytes(self, mapped: bool = True) -> int:
        """Count the bytes in buffers and weights.

        `mapped` includes weights that are a file's pages.
        """
        nbytes = self.allocator.allocated + self.weights.borrowed_bytes(mapped=False)
        if mapped:
            nbytes += self.weights.borrowed_bytes(mapped=True)
        return nbytes

    def unload_plans(self) -> None:
        """Make every plan on this device let go of its memory until its next run."""
        for plan in list(self.plans):
            plan.unload()

    def make_room(self, room: int, weights: Mapping[WeightKey, int], working: int, workspace: int, slots: int) -> None:
        """Free the least that lets a function run within `room` bytes.

        weights: the size of each weight that it keeps resident.
        working: the bytes of its results and its workspace.
        workspace: the bytes of its workspace alone.
        slots: the bytes of its streaming slots.
        """
        missing_weights = sum(size for key, size in weights.items() if key not in self.weights)
        needed = working + slots + missing_weights

        def excess() -> int:
            reusable = min(self.arena.nbytes, workspace) + min(self.streamer.nbytes, slots)
            return self.held_bytes() + needed - reusable - room

        if excess() > 0:
            self.allocator.empty_pool()
        if excess() > 0:
            self.release()
            self.weights.evict(excess(), kept=weights)
            LOCK.collect()
            if self._is_host:
                host.trim_heap()

    def activate(self) -> None:
        """Make this the calling thread's current device, as cudaSetDevice does."""
        if not self._is_host:
            forks.refuse_inherited([self])
        if self.driver:
            self.driver.activate()

    def upload(self, to: Span, array: NDArray[Any]) -> None:
        """Copy a contiguous array from the host to the device. It may change as soon as this returns."""
        source = ffi.from_buffer(array.astype(np.int32) if array.dtype.kind == "b" else array)
        if self._is_host:
            ffi.memmove(to.pointer, source, to.nbytes)
            return
        lib.ggml_backend_tensor_set_async(self.backend, to.tensor, source, 0, to.nbytes)
        if not self.driver:  # a driver has taken the values by now; other backends may read them later
            lib.ggml_backend_synchronize(self.backend)

    def download(self, source: Span) -> NDArray[np.uint8]:
        """Copy from the device to the host, once the queued work is done."""
        raw = np.empty(source.nbytes, np.uint8)
        lib.ggml_backend_tensor_get_async(self.backend, source.tensor, ffi.from_buffer(raw), 0, source.nbytes)
        lib.ggml_backend_synchronize(self.backend)
        return raw

    def fill_with_zeros(self, allocation: Span) -> None:
        """Clear the whole of a buffer, once the queued work is done."""
        lib.ggml_backend_synchronize(self.backend)
        lib.ggml_backend_buffer_clear(allocation.buffer, 0)

    def copy(self, to: Span, source: Span) -> None:
        """Copy within the device, after the work that is queued."""
        if self._is_host:
            ffi.memmove(to.pointer, source.pointer, to.nbytes)
        elif self.driver:
            self.driver.copy(to.address, source.address, to.nbytes, self.stream)
        else:
            lib.ggml_backend_synchronize(self.backend)
            lib.ggml_backend_tensor_copy(source.tensor, to.tensor)

    def copy_all(self, pairs: Sequence[tuple[Span, Span]]) -> None:
        """Do as `copy` does for each pair. None may write where another reads or writes."""
        are_small = len(pairs) >= _MANY_COPIES and all(to.nbytes <= _SMALL_COPY_BYTES for to, _ in pairs)
        if not (are_small and self.driver and self.kind == "cuda" and self.loader.can_derive):
            for to, source in pairs:
                self.copy(to, source)
            return
        from sdrt.kernels.gpu import copies  # which imports Triton

        rows = np.array([(to.address, source.address, to.nbytes) for to, source in pairs], np.int64)
        table = self.allocator.allocate_pooled(rows.nbytes)
        self.upload(table, rows)
        copies.launch(self.driver, self.info, self.stream, table.address, len(rows))

    def __repr__(self) -> str:
        return f"Device({self.name!r}, {self.description!r})"
