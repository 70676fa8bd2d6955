"""Asking the CUDA driver for its cards, and describing a build for them."""

import ctypes
import os
from pathlib import Path

from builder import cuda_toolkit
from builder.backend import FLASH_TYPES, Backend
from builder.cuda_toolkit import Toolkit
from builder.tools import BuildError, compiler, run

ARCHITECTURE_PATTERN = r"\d{2,3}[af]?"
ARCHITECTURE_EXAMPLE = "86,90"

# The driver's numbers for these attributes of a card.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_OLDEST_TOOLKIT = 12
_OLDEST_WITH_SDRT_KERNELS = 80
_OLDEST_IN_CUDA_13 = 75


def cards(library: str = "libcuda.so.1", prefix: str = "cu") -> list[str]:
    """Return the architectures of the cards present, as in ["90"], or none without a working driver.

    MUSA's driver has the same calls, under another prefix.
    """
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return []
    count = ctypes.c_int()
    if driver[f"{prefix}Init"](0) or driver[f"{prefix}DeviceGetCount"](ctypes.byref(count)):
        return []

    def attribute(number: int, card: int) -> int:
        value = ctypes.c_int()
        driver[f"{prefix}DeviceGetAttribute"](ctypes.byref(value), number, card)
        return value.value

    architectures = set()
    for card in range(count.value):
        major = attribute(_CAPABILITY_MAJOR, card)
        minor = attribute(_CAPABILITY_MINOR, card)
        architectures.add(f"{major}{minor}")
    return sorted(architectures)


def driver_major() -> int | None:
    """Return the newest major release of CUDA that the driver runs, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def has_sdrt_kernels(architectures: list[str]) -> bool:
    return min(map(_number, architectures)) >= _OLDEST_WITH_SDRT_KERNELS


def backend(architectures: list[str], cache: Path, pip_toolkit: bool = False) -> Backend:
    """Find or fetch a CUDA toolkit, and describe a build for these architectures."""
    toolkit = _toolkit_for(architectures, cache, pip_toolkit)
    cublas = toolkit.find_file(f"libcublas.so.{toolkit.major}", "nvidia-cublas")
    cublas_lt = toolkit.find_file(f"libcublasLt.so.{toolkit.major}", "nvidia-cublas")
    cublas_header = toolkit.find_file("cublas_v2.h", "nvidia-cublas")
    nvml_header = toolkit.find_file("nvml.h", "nvidia-nvml-dev")
    include_folders = {cublas_header.parent, nvml_header.parent} - {Path("/usr/include")}
    paths = {
        "CMAKE_CUDA_COMPILER": toolkit.nvcc,
        "CUDAToolkit_ROOT": str(toolkit.root),  # ggml looks for the libraries before it looks at the compiler
        "CMAKE_CUDA_FLAGS": " ".join(f'-I"{folder}"' for folder in sorted(include_folders)),
        "CUDA_cublas_LIBRARY": str(cublas),
        "CUDA_cublasLt_LIBRARY": str(cublas_lt),
    }
    if not (toolkit.root / "lib64/stubs/libcuda.so").exists():
        paths["CUDA_cuda_driver_LIBRARY"] = str(_driver_stub(cache))
    options = {
        "GGML_CUDA": "ON",
        "GGML_CUDA_GRAPHS": "OFF",  # sdrt captures, and captures do not nest
        "GGML_CUDA_NCCL": "OFF",
        **FLASH_TYPES,
        "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{name}-real" for name in architectures),
    }
    bridge = {"SDRT_GPU": "cuda", "CMAKE_CUDA_ARCHITECTURES": architectures[0]}
    if toolkit.is_fetched:  # the build then uses the extra's libraries, and is cached apart from one that does not
        options["SDRT_RUN_PATH"] = bridge["SDRT_RUN_PATH"] = "$ORIGIN/../../nvidia/cu13/lib"
    else:
        paths["SDRT_RUN_PATH"] = f"{toolkit.root / 'lib64'};{cublas.parent}"
    extra = "cuda12" if toolkit.major == 12 else "cuda"
    return Backend(f"cuda{toolkit.release}", "ggml-cuda", options, paths, bridge, extra=extra)


def _toolkit_for(architectures: list[str], cache: Path, pip_toolkit: bool) -> Toolkit:
    """Take the installed toolkit if it suits the cards and their driver, and otherwise NVIDIA's wheels."""
    numbers = [_number(name) for name in architectures]
    # A build for other cards than these is for another machine, with another driver.
    newest_major = driver_major() if set(architectures) <= set(cards()) else None

    def flaw(toolkit: Toolkit) -> str | None:
        if toolkit.major < _OLDEST_TOOLKIT:
            return f"is too old. Install the CUDA Toolkit {_OLDEST_TOOLKIT} or later"
        if newest_major and toolkit.major > newest_major:
            return f"is too new for a driver of CUDA {newest_major}. Update the driver"
        if unknown := set(numbers) - set(map(int, toolkit.architectures())):
            return f"cannot compile for sm_{min(unknown)}. Install a CUDA Toolkit that can"
        return None

    toolkit = None if pip_toolkit else cuda_toolkit.installed()
    if not toolkit or (flaw(toolkit) and not os.environ.get("CUDA_HOME")):
        # These are known before the download.
        or_cuda_12 = "install the CUDA Toolkit 12 (https://developer.nvidia.com/cuda-toolkit-archive)"
        if min(numbers) < _OLDEST_IN_CUDA_13:
            raise BuildError(f"CUDA 13 has dropped sm_{min(numbers)}, so {or_cuda_12}.")
        if newest_major and newest_major < 13:
            raise BuildError(f"NVIDIA's driver is of CUDA {newest_major}. Update it to 580 or later, or {or_cuda_12}.")
        toolkit = cuda_toolkit.fetched(cache)
    if reason := flaw(toolkit):
        raise BuildError(f"{toolkit.nvcc}, of CUDA {toolkit.release}, {reason}.")
    return toolkit


def _number(architecture: str) -> int:
    return int(architecture.rstrip("af"))


def _driver_stub(cache: Path) -> Path:
    """Build an empty library to link against where the toolkit has none.

    sdrt loads the real driver first.
    """
    stub = cache / "driver-stub/libcuda.so"
    if not stub.exists():
        stub.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-shared", "-x", "c", os.devnull, "-Wl,-soname,libcuda.so.1"]
        run([compiler("CC", "cc"), *flags, "-o", stub])
    return stub
