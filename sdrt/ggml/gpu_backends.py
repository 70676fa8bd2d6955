"""Loading ggml's other backends, each only when a device of its kind is first wanted."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from pathlib import Path

from sdrt.errors import DeviceError
from sdrt.ggml import vendors
from sdrt.ggml.library import FOLDER, CData, address_of, ffi, lib


@dataclass(frozen=True)
class GpuBackend:
    library: str
    driver: vendors.DriverNames | None = None  # without one there is no stream of ours, and so no kernel or capture
    wheel_libraries: tuple[str, ...] = ()  # what it needs, in order, for where only pip's packages have them


_NVIDIA_WHEELS = tuple(f"nvidia/*/lib/lib{name}.so.*" for name in ("cudart", "cublasLt", "cublas"))
BACKENDS = {
    "cuda": GpuBackend("libggml-cuda.so", vendors.CUDA, _NVIDIA_WHEELS),
    "rocm": GpuBackend("libggml-hip.so", vendors.HIP),
    "musa": GpuBackend("libggml-musa.so", vendors.MUSA),
    "metal": GpuBackend("libggml-metal.so"),
    "vulkan": GpuBackend("libggml-vulkan.so"),
    "rpc": GpuBackend("libggml-rpc.so"),
}


def is_built(kind: str) -> bool:
    return (FOLDER / BACKENDS[kind].library).exists()


@functools.cache
def registry(kind: str) -> CData:
    backend = BACKENDS[kind]
    if not is_built(kind):
        raise DeviceError(f"sdrt was built without {kind}. Add it with `sdrt add-backend {kind}`.")
    if kind == "cuda":  # the backend may have been linked against a stub
        vendors.open_library(vendors.CUDA)
    try:
        _open(backend)
    except OSError as error:
        raise DeviceError(f"{error}. Install the {kind} runtime that provides it, or use the CPU.") from None
    if loaded := lib.ggml_backend_load(bytes(FOLDER / backend.library)):
        return loaded
    raise DeviceError(f"ggml could not load {FOLDER / backend.library}. Check the driver, or add the backend again.")


def stream_of(kind: str, backend: CData) -> int:
    return address_of(_bridge(kind).sdrt_backend_stream(backend))


@functools.cache
def _bridge(kind: str) -> CData:
    return ffi.dlopen(str(FOLDER / f"libsdrt-{kind}.so"))


def _open(backend: GpuBackend) -> None:
    try:
        ctypes.CDLL(str(FOLDER / backend.library))
    except OSError:
        for pattern in backend.wheel_libraries:
            for path in (path for entry in sys.path for path in Path(entry).glob(pattern)):
                ctypes.CDLL(str(path))
        ctypes.CDLL(str(FOLDER / backend.library))
