"""An open device: its wrapped backend, its memory, and what its plans share."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import SettingError
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import CData, cpu_registry, ffi, lib, text
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.lock import LOCK
from sdrt.runtime.lru import Lru
from sdrt.runtime.memory import Allocator, Arena, Span
from sdrt.runtime.store import WeightStore

_MAX_THREADS = 512  # ggml's limit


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
        self._allocator = Allocator(ggml_device)
        self._arena = Arena(self._allocator)
        self._weights = WeightStore(self._allocator, is_host=driver is None)
        self._measurements: Lru[Any] = Lru(1024)
        self._measured = 0
        self._parked_captures: Lru[Any] = Lru(16)  # of plans that are gone, for equal plans to take up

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
            self._arena.release()
            self._allocator.empty_pool()
            self._parked_captures.clear()

    def _activate(self) -> None:
        if self._driver:
            self._driver.activate()

    def _upload(self, to: Span, array: NDArray[Any]) -> None:
        source = ffi.from_buffer(array.reshape(-1).view(np.uint8))
        lib.ggml_backend_tensor_set_async(self._backend, to.tensor, source, 0, to.nbytes)

    def _download(self, source: Span) -> NDArray[np.uint8]:
        raw = np.empty(source.nbytes, np.uint8)
        lib.ggml_backend_tensor_get_async(self._backend, source.tensor, ffi.from_buffer(raw), 0, source.nbytes)
        lib.ggml_backend_synchronize(self._backend)
        return raw

    def _copy(self, to: Span, source: Span) -> None:
        if self._driver:
            self._driver.copy(to.address, source.address, to.nbytes, self._stream)
        else:
            lib.ggml_backend_tensor_copy(source.tensor, to.tensor)

    def __repr__(self) -> str:
        return f"Device({self.name!r}, {self.description!r})"
