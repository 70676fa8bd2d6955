"""The backends that are not built for an architecture. sdrt reaches them through ggml alone."""

import os
import re
import sys
from pathlib import Path

from builder.backend import Backend
from builder.tools import BuildError, find_program

_OLDEST_VULKAN = (1, 3, 275)
_INSTALL_VULKAN = (
    "Install the Vulkan SDK and set VULKAN_SDK; or `apt install glslc libvulkan-dev spirv-headers`, and if those "
    "headers are too old, set VULKAN_SDK to a folder with newer ones in include/vulkan."
)


def vulkan() -> Backend:
    """Find Vulkan's headers and its shader compiler, and describe the build."""
    roots = [Path(root) for root in (os.environ.get("VULKAN_SDK"), "/usr/local", "/usr") if root]
    candidates = [root / "include/vulkan/vulkan_core.h" for root in roots]
    header = next((path for path in candidates if path.exists()), None)
    if not header:
        raise BuildError(f"Vulkan headers were not found. {_INSTALL_VULKAN}")
    glslc = find_program(f"{roots[0]}/bin/glslc") or find_program("glslc")
    if not glslc:
        raise BuildError(f"glslc was not found. {_INSTALL_VULKAN}")
    version = _vulkan_version(header)
    if version < _OLDEST_VULKAN:
        release = ".".join(map(str, version))
        raise BuildError(f"{header} is of Vulkan {release}, too old for ggml. {_INSTALL_VULKAN}")
    paths = {"Vulkan_INCLUDE_DIR": str(header.parents[1]), "Vulkan_GLSLC_EXECUTABLE": glslc}
    return Backend("vulkan", "ggml-vulkan", {"GGML_VULKAN": "ON"}, paths)


def _vulkan_version(header: Path) -> tuple[int, ...]:
    """Read (major, minor, patch) from vulkan_core.h."""
    text = header.read_text(errors="replace")
    match = re.search(r"VK_HEADER_VERSION_COMPLETE VK_MAKE_API_VERSION\(0, (\d+), (\d+)", text)
    major_minor = match.groups() if match else ("0", "0")
    patch = re.findall(r"#define VK_HEADER_VERSION (\d+)", text)
    return tuple(int(number) for number in (*major_minor, *patch))


def metal() -> Backend:
    if sys.platform != "darwin" or not find_program("xcrun"):
        raise BuildError("Metal needs macOS and its command line tools (`xcode-select --install`). Try vulkan here.")
    options = {"GGML_METAL": "ON", "GGML_METAL_EMBED_LIBRARY": "ON", "GGML_BLAS": "OFF"}
    return Backend("metal", "ggml-metal", options)


def rpc() -> Backend:
    return Backend("rpc", "ggml-rpc", {"GGML_RPC": "ON", "GGML_RPC_RDMA": "OFF"})
