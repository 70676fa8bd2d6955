"""Finding the CUDA driver, the toolkit and cuBLAS."""

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from builder.tools import BuildError, compiler, find_program, run

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Toolkit:
    release: str
    options: dict[str, str]  # for CMake: where things are on this machine


def cards() -> list[str]:
    """The architectures of the cards present, as in ["90"]; empty without a working driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = set()
    for card in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, card)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, card)
        found.add(f"{major.value}{minor.value}")
    return sorted(found)


def find_toolkit(cache: Path) -> Toolkit:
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
    major = release.split(".")[0]

    def find(name: str, package: str) -> Path:
        for place in places:
            for folder in ("include", "lib64", "lib", "lib/x86_64-linux-gnu"):
                if (path := place / folder / name).exists():
                    return path
        wheel = f"{package}-cu12" if major == "12" else f"'{package}=={major}.*'"
        raise BuildError(f"the CUDA toolkit in {root} lacks {name}. Install it with `pip install {wheel}`.")

    cublas, cublas_lt = (find(f"lib{name}.so.{major}", "nvidia-cublas") for name in ("cublas", "cublasLt"))
    headers = {find("cublas_v2.h", "nvidia-cublas").parent, find("nvml.h", "nvidia-nvml-dev").parent}
    options = {
        "CMAKE_CUDA_COMPILER": str(root / "bin/nvcc") if (root / "bin/nvcc").exists() else nvcc,
        "CMAKE_CUDA_FLAGS": " ".join(f'-I"{folder}"' for folder in sorted(headers - {Path("/usr/include")})),
        "CUDA_cublas_LIBRARY": str(cublas),
        "CUDA_cublasLt_LIBRARY": str(cublas_lt),
        "SDRT_RUN_PATH": f"{root / 'lib64'};{cublas.parent}",
    }
    if not (root / "lib64/stubs/libcuda.so").exists():
        options["CUDA_cuda_driver_LIBRARY"] = str(_driver_stub(cache))
    return Toolkit(release, options)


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
