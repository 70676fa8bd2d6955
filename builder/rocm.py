"""Finding ROCm and AMD's cards."""

import os
import re
from pathlib import Path

from builder.backend import FLASH_TYPES, Backend
from builder.tools import BuildError

ARCHITECTURE = r"gfx[0-9a-f]{3,4}", "gfx1100,gfx942"
_OLDEST = (6, 3)
_INSTALL = "Install ROCm 6.3 or later with hipBLAS and rocBLAS, and set ROCM_PATH if it is not in /opt/rocm."


def cards(nodes: Path = Path("/sys/class/kfd/kfd/topology/nodes")) -> list[str]:
    """The kernel's driver gives each as a number, such as 90010 for gfx90a. Processors have 0."""
    texts = (path.read_text() for path in nodes.glob("*/properties") if os.access(path, os.R_OK))
    versions = {int(found) for text in texts for found in re.findall(r"gfx_target_version (\d+)", text)}
    return sorted(f"gfx{n // 10000}{n // 100 % 100:x}{n % 100:x}" for n in versions if n)


def backend(architectures: list[str], cache: Path) -> Backend:
    default = "/opt/rocm" if os.path.exists("/opt/rocm") else "/usr"
    root = Path(os.environ.get("ROCM_PATH") or default)
    if not (header := root / "include/hip/hip_version.h").exists():
        raise BuildError(f"HIP was not found in {root}. {_INSTALL}")
    release = tuple(map(int, re.findall(r"#define HIP_VERSION_M(?:AJ|IN)OR +(\d+)", header.read_text())))
    if release < _OLDEST:
        raise BuildError(f"{root} has HIP {'.'.join(map(str, release))}, which is too old for ggml. {_INSTALL}")
    if missing := [name for name in ("hipblas", "rocblas") if not (root / "include" / name).exists()]:
        raise BuildError(f"{root} lacks {' and '.join(missing)}. {_INSTALL}")
    compilers = [path for name in ("llvm/bin", "lib/llvm/bin") if (path := root / name / "clang++").exists()]
    targets = {"CMAKE_HIP_ARCHITECTURES": ";".join(architectures)}
    # Its own graphs are on by default, and captures do not nest.
    options = {"GGML_HIP": "ON", "GGML_HIP_GRAPHS": "OFF", **FLASH_TYPES, **targets}
    paths = {"CMAKE_PREFIX_PATH": str(root), "SDRT_RUN_PATH": str(root / "lib")}
    paths |= {"CMAKE_HIP_COMPILER": str(compilers[0])} if compilers else {}
    return Backend("rocm{}.{}".format(*release), "ggml-hip", options, paths, {"SDRT_GPU": "rocm", **targets})
