"""Finding the MUSA toolkit and Moore Threads' cards."""

import os
import re
from pathlib import Path

from builder import cuda
from builder.backend import FLASH_TYPES, Backend
from builder.tools import BuildError

ARCHITECTURE_PATTERN = r"\d\d"
ARCHITECTURE_EXAMPLE = "22,31"

_OLDEST = 40000  # as MUSA_VERSION counts
_INSTALL = "Install the MUSA SDK 4 or later, and set MUSA_PATH if it is not in /usr/local/musa."


def cards() -> list[str]:
    """Return the architectures of the cards present."""
    return cuda.cards("libmusa.so.1", "mu") or cuda.cards("libmusa.so", "mu")


def backend(architectures: list[str]) -> Backend:
    """Find the MUSA toolkit, and describe a build for these architectures."""
    default = "/opt/musa" if os.path.exists("/opt/musa") else "/usr/local/musa"
    root = Path(os.environ.get("MUSA_PATH") or default)
    header = root / "include/musa.h"
    if not header.exists() or not (root / "bin/clang++").exists():
        raise BuildError(f"the MUSA toolkit was not found in {root}. {_INSTALL}")
    match = re.search(r"#define MUSA_VERSION +(\d+)", header.read_text(errors="replace"))
    version = int(match[1]) if match else 0
    release = f"{version // 10000}.{version // 100 % 100}"
    if version < _OLDEST:
        raise BuildError(f"{root} has MUSA {release}, which is too old. {_INSTALL}")
    targets = {"MUSA_ARCHITECTURES": ";".join(architectures)}
    options = {"GGML_MUSA": "ON", "GGML_MUSA_GRAPHS": "OFF", **FLASH_TYPES, **targets}
    paths = {
        "CMAKE_C_COMPILER": str(root / "bin/clang"),
        "CMAKE_CXX_COMPILER": str(root / "bin/clang++"),
        "CMAKE_MODULE_PATH": str(root / "cmake"),
        "SDRT_RUN_PATH": str(root / "lib"),
    }
    bridge = {"SDRT_GPU": "musa", **targets}
    return Backend(f"musa{release}", "ggml-musa", options, paths, bridge)
