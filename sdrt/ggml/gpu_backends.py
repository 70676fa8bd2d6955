"""Loading ggml's other backends, each only when a device of its kind is first wanted."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from pathlib import Path

from sdrt.errors import DeviceError
from sdrt.ggml import vendors
from sdrt.ggml.build_facts import BuildFacts
from sdrt.ggml.library import FOLDER, CData, address_of, ffi, lib
from sdrt.host import library_file


@dataclass(frozen=True)
class GpuBackend:
    """The libraries behind one kind of device."""

    library: str
    # Without a driver there is no stream of ours, and so no kernel or capture.
    driver: vendors.DriverNames | None = None
    # Patterns of the libraries that it needs, in order and without their release, for where only pip has them.
    wheel_libraries: tuple[str, ...] = ()


_NVIDIA_WHEELS = tuple(f"nvidia/*/lib/{library_file(name)}" for name in ("cudart", "cublasLt", "cublas"))
BACKENDS = {
    "cuda": GpuBackend(library_file("ggml-cuda"), vendors.CUDA, _NVIDIA_WHEELS),
    "rocm": GpuBackend(library_file("ggml-hip"), vendors.HIP),
    "musa": GpuBackend(library_file("ggml-musa"), vendors.MUSA),
    "metal": GpuBackend(library_file("ggml-metal")),
    "vulkan": GpuBackend(library_file("ggml-vulkan")),
    "rpc": GpuBackend(library_file("ggml-rpc")),
}


def is_built(kind: str) -> bool:
    return (FOLDER / BACKENDS[kind].library).exists()


def facts(kind: str) -> BuildFacts:
    return BuildFacts.of(FOLDER / BACKENDS[kind].library)


@functools.cache
def registry(kind: str) -> CData:
    """Load a backend, and return its `ggml_backend_reg_t`, which lists its devices."""
    backend = BACKENDS[kind]
    path = FOLDER / backend.library
    if not is_built(kind):
        raise DeviceError(f"sdrt was built without {kind}. Add it with `sdrt add-backend {kind}`.")
    if kind == "cuda":  # the backend may have been linked against a stub
        vendors.open_library(vendors.CUDA)
    built = facts(kind)
    try:
        _load_with_dependencies(path, [f"{pattern}.{built.release}" for pattern in backend.wheel_libraries])
    except OSError as error:
        by_pip = " with `pip install 'sdrt[cuda]'`" if built.extra == "cuda" else ""
        missing = "your GPU's driver and Vulkan's loader" if kind == "vulkan" else f"the {kind} runtime{by_pip}"
        raise DeviceError(f"{error}. Install {missing}, or use the CPU.") from None
    loaded = lib.ggml_backend_load(bytes(path))
    if not loaded:
        raise DeviceError(f"ggml could not load {path}. Check the driver, or add the backend again.")
    return loaded


def stream_of(kind: str, backend: CData) -> int:
    """Return the address of the stream on which this `ggml_backend_t` launches its work."""
    return address_of(_stream_library(kind).sdrt_backend_stream(backend))


@functools.cache
def _stream_library(kind: str) -> CData:
    """Open bridge/stream.cu, as it was compiled for this kind."""
    return ffi.dlopen(str(FOLDER / library_file(f"sdrt-{kind}")))


def _load_with_dependencies(path: Path, wheel_libraries: list[str]) -> None:
    """Load a library. If the system lacks what it needs, load that from pip's packages first."""
    try:
        ctypes.CDLL(str(path))
    except OSError:
        for pattern in wheel_libraries:
            for folder in sys.path:
                for dependency in Path(folder).glob(pattern):
                    ctypes.CDLL(str(dependency))
        ctypes.CDLL(str(path))
