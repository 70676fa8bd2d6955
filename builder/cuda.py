"""Finding the CUDA driver, the toolkit and cuBLAS."""

import ctypes
import os
import re
import sys
from pathlib import Path

from builder.backend import FLASH_TYPES, Backend
from builder.tools import BuildError, compiler, find_program, run

ARCHITECTURE_PATTERN = r"\d{2,3}[af]?"
ARCHITECTURE_EXAMPLE = "86,90"

# The driver's numbers for these attributes of a card.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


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


def backend(architectures: list[str], cache: Path) -> Backend:
    """Find the CUDA toolkit, and describe a build for these architectures."""
    nvcc = _find_nvcc()
    release = _parse(r"release (\d+\.\d+)", run([nvcc, "--version"]))
    dry_run = run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull])
    root = Path(_parse(r"#\$ TOP=(.*)", dry_run)).resolve()
    major = int(release.split(".")[0])
    if major < 12:
        raise BuildError(f"{nvcc} is of CUDA {release}, which is too old. Install the CUDA Toolkit 12 or later.")

    cublas = _find_file(f"libcublas.so.{major}", "nvidia-cublas", root, major)
    cublas_lt = _find_file(f"libcublasLt.so.{major}", "nvidia-cublas", root, major)
    cublas_header = _find_file("cublas_v2.h", "nvidia-cublas", root, major)
    nvml_header = _find_file("nvml.h", "nvidia-nvml-dev", root, major)
    include_folders = {cublas_header.parent, nvml_header.parent} - {Path("/usr/include")}
    paths = {
        "CMAKE_CUDA_COMPILER": str(root / "bin/nvcc") if (root / "bin/nvcc").exists() else nvcc,
        "CMAKE_CUDA_FLAGS": " ".join(f'-I"{folder}"' for folder in sorted(include_folders)),
        "CUDA_cublas_LIBRARY": str(cublas),
        "CUDA_cublasLt_LIBRARY": str(cublas_lt),
        "SDRT_RUN_PATH": f"{root / 'lib64'};{cublas.parent}",
    }
    if not (root / "lib64/stubs/libcuda.so").exists():
        paths["CUDA_cuda_driver_LIBRARY"] = str(_driver_stub(cache))
    options = {
        "GGML_CUDA": "ON",
        "GGML_CUDA_GRAPHS": "OFF",  # sdrt captures, and captures do not nest
        "GGML_CUDA_NCCL": "OFF",
        **FLASH_TYPES,
        "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{name}-real" for name in architectures),
    }
    bridge = {"SDRT_GPU": "cuda", "CMAKE_CUDA_ARCHITECTURES": architectures[0]}
    return Backend(f"cuda{release}", "ggml-cuda", options, paths, bridge)


def _find_nvcc() -> str:
    if home := os.environ.get("CUDA_HOME"):
        nvcc = find_program(f"{home}/bin/nvcc")
    else:
        nvcc = find_program("nvcc") or find_program("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        raise BuildError(
            "nvcc was not found. Install the CUDA Toolkit 12 or later "
            "(https://developer.nvidia.com/cuda-downloads) "
            "and put its bin folder on PATH or set CUDA_HOME; or build with --backend cpu."
        )
    return nvcc


def _find_file(name: str, package: str, root: Path, major: int) -> Path:
    """Find a header or library in the toolkit, in NVIDIA's pip packages or in /usr.

    `package` is the pip package that has it, and `major` the toolkit's release.
    """
    wheels = []
    for entry in sys.path:
        wheels += sorted(Path(entry).glob("nvidia/*"))
    for prefix in (root, *wheels, Path("/usr")):
        for folder in ("include", "lib64", "lib", "lib/x86_64-linux-gnu"):
            path = prefix / folder / name
            if path.exists():
                return path
    requirement = f"{package}-cu12" if major == 12 else f"'{package}=={major}.*'"
    raise BuildError(f"the CUDA toolkit in {root} lacks {name}. Install it with `pip install {requirement}`.")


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


def _parse(pattern: str, text: str) -> str:
    """Return the group of `pattern` in nvcc's output."""
    if match := re.search(pattern, text):
        return match[1].strip()
    raise BuildError(f"nvcc's answer was not understood. Reinstall the CUDA Toolkit, or use --backend cpu.\n{text}")
