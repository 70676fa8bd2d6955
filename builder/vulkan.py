"""Describing the build of ggml's Vulkan backend, with an installed SDK or a fetched one."""

import os
import re
from pathlib import Path

from builder import conda_forge
from builder.backend import Backend
from builder.target import Target
from builder.tools import BuildError, find_program, run

_OLDEST_RELEASE = (1, 3, 275)
_HEADER = "include/vulkan/vulkan_core.h"
_SYSTEM_ROOTS = [Path("/usr/local"), Path("/usr")]
_FETCHED_RELEASE = "1.4.341"
# The optimiser, spirv-tools, must know each extension that the compiler, glslang, does.
_PACKAGES = ["shaderc=2026.2", "glslang=16.3", "spirv-tools=2026.2", "spirv-headers=1.4"]
_PACKAGES += [f"libvulkan-{part}={_FETCHED_RELEASE}" for part in ("headers", "loader")]


def backend(target: Target, cache: Path) -> Backend:
    sdk = _sdk(target, cache)
    paths = {
        "CMAKE_PREFIX_PATH": str(sdk),
        "Vulkan_INCLUDE_DIR": str(sdk / "include"),
        "Vulkan_GLSLC_EXECUTABLE": str(_glslc(sdk)),
    }
    if target.system == "Windows":
        paths["Vulkan_LIBRARY"] = str(_import_library(sdk, target, cache))
    return Backend("vulkan", "ggml-vulkan", {"GGML_VULKAN": "ON"}, paths)


def _sdk(target: Target, cache: Path) -> Path:
    """Return the SDK that VULKAN_SDK names, or else the system's if it will do, or else a fetched one."""
    if named := os.environ.get("VULKAN_SDK"):
        if fault := _fault(Path(named)):
            raise BuildError(f"{named} {fault}. Install the Vulkan SDK and set VULKAN_SDK, or unset it to fetch one.")
        return Path(named)
    for root in [] if target.prefix else _SYSTEM_ROOTS:  # whose C headers are not a cross compiler's
        if (root / "include/spirv").exists() and not _fault(root):
            return root
    return conda_forge.install(cache / f"toolkits/vulkan-{_FETCHED_RELEASE}", _PACKAGES)


def _glslc(sdk: Path) -> str | None:
    return find_program(f"{sdk}/bin/glslc") or find_program("glslc")


def _fault(sdk: Path) -> str | None:
    """Say why an SDK will not do."""
    if not (sdk / _HEADER).exists():
        return f"has no {_HEADER}"
    if not _glslc(sdk):
        return "has no bin/glslc"
    text = (sdk / _HEADER).read_text(errors="replace")
    major_minor = re.findall(r"VK_HEADER_VERSION_COMPLETE VK_MAKE_API_VERSION\(0, (\d+), (\d+)", text) or [("0", "0")]
    release = (*major_minor[0], *re.findall(r"#define VK_HEADER_VERSION (\d+)", text))
    if tuple(map(int, release)) < _OLDEST_RELEASE:
        return f"is of Vulkan {'.'.join(release)}, too old for ggml"
    return None


def _import_library(sdk: Path, target: Target, cache: Path) -> Path:
    """Make the library that links to vulkan-1.dll, which comes with the driver of any GPU for Windows."""
    functions = re.findall(r"VKAPI_CALL (vk\w+)", (sdk / _HEADER).read_text(errors="replace"))
    cache.mkdir(parents=True, exist_ok=True)
    definition, library = cache / "vulkan-1.def", cache / "libvulkan-1.a"
    definition.write_text("\n".join(["LIBRARY vulkan-1.dll", "EXPORTS", *functions, ""]))
    run([f"{target.prefix}dlltool", "--input-def", definition, "--output-lib", library])
    return library
