"""Finding ROCm and AMD's cards."""

import contextlib
import os
import re
import sys
from pathlib import Path

from builder.backend import FLASH_TYPES, Backend
from builder.tools import BuildError, cmake, find_program, run

# ggml tells older generations by their exact names, so their generic targets would get the wrong code.
ARCHITECTURE_PATTERN = r"gfx[0-9a-f]{3,4}(:(xnack|sramecc)[+-])*|gfx1[12]-generic"
ARCHITECTURE_EXAMPLE = "gfx1100,gfx942"
# The GPUs inside processors.
INTEGRATED = {f"gfx{number}" for number in "902 909 90c 1033 1035 1036 1037 1103 1150 1151 1152 1153".split()}  # noqa: SIM905
NODES = Path("/sys/class/kfd/kfd/topology/nodes")

_OLDEST = (6, 3)
_INSTALL = "Install ROCm 6.3 or later with hipBLAS and rocBLAS, and set ROCM_PATH if it is not in /opt/rocm."


def cards() -> list[str]:
    """Return the architectures that HIP will ask code for. An integrated GPU counts only if it is alone."""
    present = _from_the_driver() or _from_rocminfo()
    override = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
    if present and override:
        return [_architecture_name(*map(int, override.groups()))]
    return sorted(present - INTEGRATED or present)


def _from_the_driver() -> set[str]:
    versions: set[int] = set()
    for path in NODES.glob("*/properties"):
        with contextlib.suppress(OSError):  # a container is refused those of the cards that it was not given
            versions.update(map(int, re.findall(r"gfx_target_version (\d+)", path.read_text())))
    versions.discard(0)  # which processors have
    return {_architecture_name(version // 10000, version // 100 % 100, version % 100) for version in versions}


def _from_rocminfo() -> set[str]:
    """Ask ROCm itself. Under WSL, the kernel has no driver of AMD's."""
    rocminfo = find_program(f"{_root()}/bin/rocminfo")
    with contextlib.suppress(BuildError):  # it fails where there is no card
        return set(re.findall(r"Name: +(gfx\w+)", run([rocminfo]))) if rocminfo else set()
    return set()


def _architecture_name(major: int, minor: int, stepping: int) -> str:
    """Turn a version into a name, such as 9.0.10 into gfx90a."""
    return f"gfx{major}{minor:x}{stepping:x}"


def _root() -> Path:
    default = "/opt/rocm" if os.path.exists("/opt/rocm") else "/usr"
    return Path(os.environ.get("ROCM_PATH") or default)


def backend(architectures: list[str]) -> Backend:
    """Find ROCm, and describe a build for these architectures."""
    root = _root()
    header = root / "include/hip/hip_version.h"
    if not header.exists():
        raise BuildError(f"HIP was not found in {root}. {_INSTALL}")
    numbers = re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) +(\d+)", header.read_text())
    version = tuple(map(int, numbers))
    release = ".".join(map(str, version))
    if version < _OLDEST:
        raise BuildError(f"{root} has HIP {release}, which is too old for ggml. {_INSTALL}")
    missing = [name for name in ("hipblas", "rocblas") if not (root / "include" / name).exists()]
    if missing:
        raise BuildError(f"{root} lacks {' and '.join(missing)}. {_INSTALL}")
    clang = _compiler(root)
    _check_cmake(root)
    _check_rocblas(root, architectures)

    targets = {"CMAKE_HIP_ARCHITECTURES": ";".join(architectures)}
    # Its own graphs are on by default, and captures do not nest.
    options = {"GGML_HIP": "ON", "GGML_HIP_GRAPHS": "OFF", **FLASH_TYPES, **targets}
    paths = {"CMAKE_PREFIX_PATH": str(root), "CMAKE_HIP_COMPILER": clang, "SDRT_RUN_PATH": str(root / "lib")}
    bridge = {"SDRT_GPU": "rocm", **targets}
    return Backend(f"rocm{release}", "ggml-hip", options, paths, bridge, extra="rocm")


def _compiler(root: Path) -> str:
    """Find the Clang that this ROCm was made with."""
    hipconfig = find_program(f"{root}/bin/hipconfig")
    clang = hipconfig and find_program(f"{run([hipconfig, '--hipclangpath']).strip()}/clang++")
    if not clang:
        raise BuildError(f"{root} lacks HIP's compiler. Install the package hipcc.")
    return clang


def _check_cmake(root: Path) -> None:
    """Refuse a CMake that has no HIP, or that cannot find it in a distribution's own folders."""
    oldest = (3, 21) if (root / "lib/cmake/hip-lang").exists() else (3, 28)
    major, minor = re.findall(r"\d+", run([cmake(), "--version"]))[:2]
    if (int(major), int(minor)) < oldest:
        raise BuildError(
            f"this ROCm needs CMake {oldest[0]}.{oldest[1]} or later, and {cmake()} is {major}.{minor}. "
            "Install a newer one with `pip install --upgrade cmake`."
        )


def _check_rocblas(root: Path, architectures: list[str]) -> None:
    """Refuse a card of this machine that rocBLAS has no kernels for, since its first product would abort."""
    if folder := os.environ.get("ROCBLAS_TENSILE_LIBPATH"):
        files = list(Path(folder).glob("*"))
    else:  # in AMD's layout, or a distribution's
        files = [*root.glob("lib*/rocblas/**/Tensile*"), *root.glob("lib/*-linux-gnu/rocblas/**/Tensile*")]
    served = {name for file in files for name in re.findall(r"gfx[0-9a-f]{3,4}", file.name)}
    lacking = {name.partition(":")[0] for name in architectures if "generic" not in name} - served
    if not lacking:
        return
    message = (
        f"the rocBLAS in {root} has no kernels for {', '.join(sorted(lacking))}, only for "
        f"{', '.join(sorted(served)) or 'no card'}. Install a ROCm that has, or set HSA_OVERRIDE_GFX_VERSION to a card "
        "of the same generation, as in 10.3.0 for gfx1030."
    )
    if lacking & set(cards()):
        raise BuildError(message)
    print(f"This build is for another machine: {message}", file=sys.stderr)
