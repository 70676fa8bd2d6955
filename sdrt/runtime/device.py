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
from sdrt.runtime import forks
from sdrt.runtime.lock import LOCK
from sdrt.runtime.lru import Lru
from sdrt.runtime.memory import Allocator, Arena, Span
from sdrt.runtime.store import Key, WeightStore
from sdrt.runtime.streaming import Conveyor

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
        self._driver, self._stream, self._inner = driver, stream, backend
        self._counters = ffi.new("sdrt_counters *")
        calls = driver.capture_calls if driver else ffi.NULL
        self._backend = lib.sdrt_wrap(backend, ffi.cast("void *", stream), calls, self._counters)
        self._allocator = Allocator(ggml_device, _GRANULE if driver else 0)
        self._arena = Arena(self._allocator)
        self._weights = WeightStore(self._allocator, is_host=info.kind == "cpu")
        self._conveyor = Conveyor(self._backend, self._allocator, has_streams=driver is not None)
        self._plans: weakref.WeakSet[Any] = weakref.WeakSet()
        self._measurements: Lru[Any] = Lru(1024)
        self._measured = 0
        self._vet: Callable[[Any], bool] | None = None  # whether a kernel is sound here, where that is not known
        self._parked_captures: Lru[Any] = Lru(16)  # of plans that are gone, for equal plans to take up
        if info.kind != "cpu":
            forks.tie_to_process(self)

    @property
    def kind(self) -> str:
        return self.info.kind

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        with LOCK:
            return self._allocator.free_and_total()

    def stats(self) -> DeviceStats:
        counts = self._counters.eager, self._counters.captured, self._counters.replayed
        return DeviceStats(self._arena.nbytes, self._weights.nbytes, self._measured, self._arena.allocations, *counts)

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
            lib.ggml_backend_synchronize(self._backend)

    def release(self) -> None:
        """Give back the workspace and spare buffers. Plans and their measurements stay, and allocate again on use."""
        with LOCK:
            self.synchronize()
            self._unload_plans()
            self._arena.release()
            self._conveyor.release()
            self._allocator.empty_pool()
            self._parked_captures.clear()

    def _held(self, mapped: bool = True) -> int:
        """In buffers and weights; `mapped` counts those that are a file's pages."""
        return self._allocator.allocated + self._weights.borrowed(False) + mapped * self._weights.borrowed(True)

    def _unload_plans(self) -> None:
        for plan in list(self._plans):
            plan.unload()

    def _make_room(self, room: int, weights: Mapping[Key, int], working: int, workspace: int, slots: int) -> None:
        """Free the least that lets these `weights`, `working` bytes (the `workspace` among them) and `slots` fit."""
        wanted = working + slots + sum(size for key, size in weights.items() if key not in self._weights)

        def excess() -> int:
            return self._held() + wanted - min(self._arena.nbytes, workspace) - min(self._conveyor.nbytes, slots) - room

        if excess() > 0:
            self._allocator.empty_pool()
        if excess() > 0:
            self.release()
            self._weights.evict(excess(), weights)
            LOCK.collect()
            if self.kind == "cpu":
                getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc would keep what was freed

    def _activate(self) -> None:
        forks.refuse_inherited([self])
        if self._driver:
            self._driver.activate()

    def _upload(self, to: Span, array: NDArray[Any]) -> None:
        source = ffi.from_buffer(array.reshape(-1).view(np.uint8))
        lib.ggml_backend_tensor_set_async(self._backend, to.tensor, source, 0, to.nbytes)
        if not self._driver:  # a driver has taken the values by now; other backends may read them later
            lib.ggml_backend_synchronize(self._backend)

    def _download(self, source: Span) -> NDArray[np.uint8]:
        raw = np.empty(source.nbytes, np.uint8)
        lib.ggml_backend_tensor_get_async(self._backend, source.tensor, ffi.from_buffer(raw), 0, source.nbytes)
        lib.ggml_backend_synchronize(self._backend)
        return raw

    def _copy(self, to: Span, source: Span) -> None:
        if self._driver:
            self._driver.copy(to.address, source.address, to.nbytes, self._stream)
        else:
            lib.ggml_backend_synchronize(self._backend)
            lib.ggml_backend_tensor_copy(source.tensor, to.tensor)

    def __repr__(self) -> str:
        return f"Device({self.name!r}, {self.description!r})"
