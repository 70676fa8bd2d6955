"""An open device: its wrapped backend, its memory, and what its plans share."""

import ctypes
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import SettingError
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import CData, cpu_registry, ffi, lib, text
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.devices import forks
from sdrt.runtime.devices.lock import LOCK
from sdrt.runtime.devices.memory import Allocator, Arena, Span
from sdrt.runtime.devices.store import Key, WeightStore
from sdrt.runtime.devices.streaming import WeightStreamer
from sdrt.runtime.lru import Lru

_MAX_THREADS = 512  # ggml's limit
_GRANULE = 2 << 20


@dataclass(frozen=True)
class DeviceStats:
    """Bytes held now, and counts since the device was opened. Runs count splits: a plan on one device has one."""

    workspace_bytes: int
    weight_bytes: int
    measurements: int
    workspace_allocations: int
    eager_runs: int
    captures: int
    replays: int


class Device:
    """Get one from `sdrt.device`."""

    def __init__(
        self, name: str, info: DeviceInfo, backend: CData, driver: Driver | None = None, stream: int = 0
    ) -> None:
        self.name, self.info = name, info
        ggml_device = lib.ggml_backend_get_device(backend)
        self.description = text(lib.ggml_backend_dev_description(ggml_device)).strip()
        self.driver, self.stream, self._inner = driver, stream, backend
        self.counters = ffi.new("sdrt_counters *")
        calls = driver.capture_calls if driver else ffi.NULL
        self.backend = lib.sdrt_wrap(backend, ffi.cast("void *", stream), calls, self.counters)
        self.allocator = Allocator(ggml_device, _GRANULE if driver else 0)
        self.arena = Arena(self.allocator)
        self.weights = WeightStore(self.allocator, is_host=info.kind == "cpu")
        self.streamer = WeightStreamer(self.backend, self.allocator, has_streams=driver is not None)
        self.plans: weakref.WeakSet[Any] = weakref.WeakSet()
        self.measurements: Lru[Any] = Lru(1024)
        self.measurement_count = 0
        self.is_kernel_sound: Callable[[Any], bool] | None = None  # for cards that are untried
        self.spare_captures: Lru[Any] = Lru(16)  # of plans that are gone, for equal plans to take up
        if info.kind != "cpu":
            forks.tie_to_process(self)

    @property
    def kind(self) -> str:
        return self.info.kind

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        with LOCK:
            return self.allocator.free_and_total()

    def stats(self) -> DeviceStats:
        counts = self.counters.eager, self.counters.captured, self.counters.replayed
        return DeviceStats(
            self.arena.nbytes, self.weights.nbytes, self.measurement_count, self.arena.allocations, *counts
        )

    def set_threads(self, count: int) -> None:
        """The number of threads that the CPU computes with."""
        if self.kind != "cpu" or not isinstance(count, int) or not 1 <= count <= _MAX_THREADS:
            raise SettingError(
                f"threads must be from 1 to {_MAX_THREADS} and for the CPU, got {count!r} for {self.name}"
            )
        with LOCK:
            setter = lib.ggml_backend_reg_get_proc_address(cpu_registry, b"ggml_backend_set_n_threads")
            ffi.cast("ggml_backend_set_n_threads_t", setter)(self._inner, count)
            self.info = dataclasses.replace(self.info, processors=count)

    def synchronize(self) -> None:
        """Wait for the work that is queued."""
        with LOCK:
            lib.ggml_backend_synchronize(self.backend)

    def release(self) -> None:
        """Give back the workspace and spare buffers. Plans and their measurements stay, and allocate again on use."""
        with LOCK:
            self.synchronize()
            self.unload_plans()
            self.arena.release()
            self.streamer.release()
            self.allocator.empty_pool()
            self.spare_captures.clear()

    def held_bytes(self, mapped: bool = True) -> int:
        """In buffers and weights; `mapped` counts those that are a file's pages."""
        return self.allocator.allocated + self.weights.borrowed(False) + mapped * self.weights.borrowed(True)

    def unload_plans(self) -> None:
        for plan in list(self.plans):
            plan.unload()

    def make_room(self, room: int, weights: Mapping[Key, int], working: int, workspace: int, slots: int) -> None:
        """Free the least that lets these `weights`, `working` bytes (the `workspace` among them) and `slots` fit."""
        wanted = working + slots + sum(size for key, size in weights.items() if key not in self.weights)

        def excess() -> int:
            return (
                self.held_bytes() + wanted - min(self.arena.nbytes, workspace) - min(self.streamer.nbytes, slots) - room
            )

        if excess() > 0:
            self.allocator.empty_pool()
        if excess() > 0:
            self.release()
            self.weights.evict(excess(), weights)
            LOCK.collect()
            if self.kind == "cpu":
                getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc would keep what was freed

    def activate(self) -> None:
        forks.refuse_inherited([self])
        if self.driver:
            self.driver.activate()

    def upload(self, to: Span, array: NDArray[Any]) -> None:
        source = ffi.from_buffer(array.reshape(-1).view(np.uint8))
        lib.ggml_backend_tensor_set_async(self.backend, to.tensor, source, 0, to.nbytes)
        if not self.driver:  # a driver has taken the values by now; other backends may read them later
            lib.ggml_backend_synchronize(self.backend)

    def download(self, source: Span) -> NDArray[np.uint8]:
        raw = np.empty(source.nbytes, np.uint8)
        lib.ggml_backend_tensor_get_async(self.backend, source.tensor, ffi.from_buffer(raw), 0, source.nbytes)
        lib.ggml_backend_synchronize(self.backend)
        return raw

    def copy(self, to: Span, source: Span) -> None:
        if self.driver:
            self.driver.copy(to.address, source.address, to.nbytes, self.stream)
        else:
            lib.ggml_backend_synchronize(self.backend)
            lib.ggml_backend_tensor_copy(source.tensor, to.tensor)

    def __repr__(self) -> str:
        return f"Device({self.name!r}, {self.description!r})"
