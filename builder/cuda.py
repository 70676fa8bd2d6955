"""Finding the CUDA driver, the toolkit and cuBLAS."""

import ctypes
import os
import re
import sys
from pathlib import Path

from builder.backend import FLASH_TYPES, Backend
from builder.tools import BuildError, compiler, find_program, run

ARCHITECTURE = r"\d{2,3}[af]?", "86,90"  # the form of a name, and an example
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def cards(library: str = "libcuda.so.1", prefix: str = "cu") -> list[str]:
    """The architectures of the cards present, as in ["90"]; empty without a working driver. MUSA's has these calls."""
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver[f"{prefix}Init"](0) or driver[f"{prefix}DeviceGetCount"](ctypes.byref(count)):
        return []
    found = set()
    for card in range(count.value):
        for value, attribute in ((major, _CAPABILITY_MAJOR), (minor, _CAPABILITY_MINOR)):
            driver[f"{prefix}DeviceGetAttribute"](ctypes.byref(value), attribute, card)
        found.add(f"{major.value}{minor.value}")
    return sorted(found)


def backend(architectures: list[str], cache: Path) -> Backend:
    home = os.environ.get("CUDA_HOME")
    nvcc = (
        find_program(f"{home}/bin/nvcc") if home else find_program("nvcc") or find_program("/usr/local/cuda/bin/nvcc")
    )
    if not nvcc:
        raise BuildError(
            "nvcc was not found. Install the CUDA Toolkit 12 or later (https://developer.nvidia.com/cuda-downloads) "
            "and put its bin folder on PATH or set CUDA_HOME; or build with --backend cpu."
        )
    release = _search(r"release (\d+\.\d+)", run([nvcc, "--version"]))
    root = Path(_search(r"#\$ TOP=(.*)", run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]))).resolve()
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
    places = [root, *wheels, Path("/usr")]
    if int(major := release.split(".")[0]) < 12:
        raise BuildError(f"{nvcc} is of CUDA {release}, which is too old. Install the CUDA Toolkit 12 or later.")

    def find(name: str, package: str) -> Path:
        for place in places:
            for folder in ("include", "lib64", "lib", "lib/x86_64-linux-gnu"):
                if (path := place / folder / name).exists():
                    return path
        wheel = f"{package}-cu12" if major == "12" else f"'{package}=={major}.*'"
        raise BuildError(f"the CUDA toolkit in {root} lacks {name}. Install it with `pip install {wheel}`.")

    cublas, cublas_lt = (find(f"lib{name}.so.{major}", "nvidia-cublas") for name in ("cublas", "cublasLt"))
    headers = {find("cublas_v2.h", "nvidia-cublas").parent, find("nvml.h", "nvidia-nvml-dev").parent}
    paths = {
        "CMAKE_CUDA_COMPILER": str(root / "bin/nvcc") if (root / "bin/nvcc").exists() else nvcc,
        "CMAKE_CUDA_FLAGS": " ".join(f'-I"{folder}"' for folder in sorted(headers - {Path("/usr/include")})),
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


def _driver_stub(cache: Path) -> Path:
    """An empty library to link against where the toolkit has none. sdrt loads the real driver first."""
    stub = cache / "driver-stub/libcuda.so"
    if not stub.exists():
        stub.parent.mkdir(parents=True, exist_ok=True)
        run([compiler("CC", "cc"), "-shared", "-x", "c", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", stub])
    return stub


def _search(pattern: str, text: str) -> str:
    if match := re.search(pattern, text):
        return match[1].strip()
    raise BuildError(f"nvcc's answer was not understood. Reinstall the CUDA Toolkit, or use --backend cpu.\n{text}")
