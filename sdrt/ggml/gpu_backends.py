"""Loading ggml's GPU backends, each only when a device of its kind is first wanted."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from pathlib import Path

from sdrt.errors import DeviceError
from sdrt.ggml.driver import CUDA, DriverNames
from sdrt.ggml.library import FOLDER, CData, address_of, ffi, lib


@dataclass(frozen=True)
class GpuBackend:
    library: str
    bridge: str
    driver: DriverNames
    wheel_libraries: tuple[str, ...]  # what it needs, in order, for where only pip's packages have them


BACKENDS = {
    "cuda": GpuBackend(
        "libggml-cuda.so",
        "libsdrt-cuda.so",
        CUDA,
        tuple(f"nvidia/*/lib/lib{name}.so.*" for name in ("cudart", "cublasLt", "cublas")),
    ),
}


def is_built(kind: str) -> bool:
    return (FOLDER / BACKENDS[kind].library).exists()


@functools.cache
def registry(kind: str) -> CData:
    backend = BACKENDS[kind]
    if not is_built(kind):
        raise DeviceError(f"sdrt was built without {kind}. Add it with `python build_ggml.py --backend {kind}`.")
    try:
        ctypes.CDLL(backend.driver.library, ctypes.RTLD_GLOBAL)  # the backend may have been linked against a stub
    except OSError:
        raise DeviceError(f"{backend.driver.library} was not found. Install the GPU driver, or use the CPU.") from None
    try:
        _open(backend)
    except OSError as error:
        raise DeviceError(f"{error}. Install the {kind} runtime that provides it, or use the CPU.") from None
    if loaded := lib.ggml_backend_load(bytes(FOLDER / backend.library)):
        return loaded
    raise DeviceError(f"ggml could not load {FOLDER / backend.library}. Run `python build_ggml.py` again.")


def stream_of(kind: str, backend: CData) -> int:
    return address_of(_bridge(kind).sdrt_backend_stream(backend))


@functools.cache
def _bridge(kind: str) -> CData:
    return ffi.dlopen(str(FOLDER / BACKENDS[kind].bridge))


def _open(backend: GpuBackend) -> None:
    try:
        ctypes.CDLL(str(FOLDER / backend.library))
    except OSError:
        for pattern in backend.wheel_libraries:
            for path in (path for entry in sys.path for path in Path(entry).glob(pattern)):
                ctypes.CDLL(str(path))
        ctypes.CDLL(str(FOLDER / backend.library))
