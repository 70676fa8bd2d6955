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
    roots = [Path(root) for root in (os.environ.get("VULKAN_SDK"), "/usr/local", "/usr") if root]
    headers = [path for root in roots if (path := root / "include/vulkan/vulkan_core.h").exists()]
    glslc = find_program(f"{roots[0]}/bin/glslc") or find_program("glslc")
    if not headers or not glslc:
        raise BuildError(f"{'glslc was' if headers else 'Vulkan headers were'} not found. {_INSTALL_VULKAN}")
    text = headers[0].read_text(errors="replace")
    release = re.findall(r"VK_HEADER_VERSION_COMPLETE VK_MAKE_API_VERSION\(0, (\d+), (\d+)", text) or [(0, 0)]
    version = (*map(int, release[0]), *map(int, re.findall(r"#define VK_HEADER_VERSION (\d+)", text)))
    if version < _OLDEST_VULKAN:
        raise BuildError(
            f"{headers[0]} is of Vulkan {'.'.join(map(str, version))}, too old for ggml. {_INSTALL_VULKAN}"
        )
    paths = {"Vulkan_INCLUDE_DIR": str(headers[0].parents[1]), "Vulkan_GLSLC_EXECUTABLE": glslc}
    return Backend("vulkan", "ggml-vulkan", {"GGML_VULKAN": "ON"}, paths)


def metal() -> Backend:
    if sys.platform != "darwin" or not find_program("xcrun"):
        raise BuildError("Metal needs macOS and its command line tools (`xcode-select --install`). Try vulkan here.")
    return Backend("metal", "ggml-metal", {"GGML_METAL": "ON", "GGML_METAL_EMBED_LIBRARY": "ON", "GGML_BLAS": "OFF"})


def rpc() -> Backend:
    return Backend("rpc", "ggml-rpc", {"GGML_RPC": "ON", "GGML_RPC_RDMA": "OFF"})
