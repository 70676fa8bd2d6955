"""Finding ROCm and AMD's cards."""

import os
import re
from pathlib import Path

from builder.backend import FLASH_TYPES, Backend
from builder.tools import BuildError

ARCHITECTURE_PATTERN = r"gfx[0-9a-f]{3,4}"
ARCHITECTURE_EXAMPLE = "gfx1100,gfx942"

_OLDEST = (6, 3)
_INSTALL = "Install ROCm 6.3 or later with hipBLAS and rocBLAS, and set ROCM_PATH if it is not in /opt/rocm."


def cards(nodes: Path = Path("/sys/class/kfd/kfd/topology/nodes")) -> list[str]:
    """Return the architectures of the cards present, from the files of the kernel's driver."""
    versions: set[int] = set()
    for path in nodes.glob("*/properties"):
        if os.access(path, os.R_OK):
            versions.update(map(int, re.findall(r"gfx_target_version (\d+)", path.read_text())))
    versions.discard(0)  # which processors have
    return sorted(map(_architecture_name, versions))


def _architecture_name(version: int) -> str:
    """Turn the driver's number into a name, such as 90010 into gfx90a."""
    major = version // 10000
    minor = version // 100 % 100
    stepping = version % 100
    return f"gfx{major}{minor:x}{stepping:x}"


def backend(architectures: list[str], cache: Path) -> Backend:
    """Find ROCm, and describe a build for these architectures."""
    default = "/opt/rocm" if os.path.exists("/opt/rocm") else "/usr"
    root = Path(os.environ.get("ROCM_PATH") or default)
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

    targets = {"CMAKE_HIP_ARCHITECTURES": ";".join(architectures)}
    # Its own graphs are on by default, and captures do not nest.
    options = {"GGML_HIP": "ON", "GGML_HIP_GRAPHS": "OFF", **FLASH_TYPES, **targets}
    paths = {"CMAKE_PREFIX_PATH": str(root), "SDRT_RUN_PATH": str(root / "lib")}
    for clang in (root / "llvm/bin/clang++", root / "lib/llvm/bin/clang++"):
        if clang.exists():
            paths["CMAKE_HIP_COMPILER"] = str(clang)
            break
    bridge = {"SDRT_GPU": "rocm", **targets}
    return Backend(f"rocm{release}", "ggml-hip", options, paths, bridge)
