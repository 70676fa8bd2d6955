"""The GPU driver's calls, in one table, and what each vendor names them."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass

from sdrt.errors import DeviceError

SIGNATURES = {
    "initialise": "unsigned",
    "error_text": "int, const char **",
    "get_device": "int *, int",
    "get_attribute": "int *, int, int",
    "get_properties": "void *, int",
    # a card is made current either by its context or by its number
    "retain_context": "void **, int",
    "set_context": "void *",
    "set_device": "int",
    # load
    "load_module": "void **, const void *",
    "get_function": "void **, void *, const char *",
    "set_function_attribute": "void *, int, int",
    # launch: function, grid, block, shared bytes, stream, arguments, extra
    "launch": "void *, " + "unsigned, " * 7 + "void *, void **, void **",
    # capture
    "begin_capture": "void *, int",
    "end_capture": "void *, void **",
    "instantiate": "void **, void *, unsigned long long",
    "launch_graph": "void *, void *",
    "destroy_graph": "void *",
    "destroy_executable": "void *",
    # copy: to, from, bytes, stream
    "copy": "uintptr_t, uintptr_t, size_t, void *",
    "download": "void *, uintptr_t, size_t, void *",
    "fill": "uintptr_t, unsigned char, size_t, void *",
    "synchronise": "void *",
}
RELAXED_CAPTURE, DYNAMIC_SHARED_MEMORY = 2, 8  # a mode and a function's attribute, on which all agree
HIP_PROPERTIES_BYTES, HIP_ARCHITECTURE_OFFSET = 1472, 1160  # of hipDeviceProp_tR0600, and its gcnArchName


@dataclass(frozen=True)
class DriverNames:
    """One vendor's entries of SIGNATURES, and its numbers for the attributes that we ask for."""

    libraries: tuple[str, ...]
    functions: dict[str, str]
    attributes: dict[str, int]
    architecture: str  # the prefix of its compute capabilities, unless the properties name it
    pool_stays: bool = False  # ggml's pool never frees a block there, so captures may point into it


_AFTER_CU = {
    "initialise": "Init",
    "error_text": "GetErrorString",
    "get_device": "DeviceGet",
    "get_attribute": "DeviceGetAttribute",
    "retain_context": "DevicePrimaryCtxRetain",
    "set_context": "CtxSetCurrent",
    "load_module": "ModuleLoadData",
    "get_function": "ModuleGetFunction",
    "set_function_attribute": "FuncSetAttribute",
    "launch": "LaunchKernel",
    "begin_capture": "StreamBeginCapture_v2",
    "end_capture": "StreamEndCapture",
    "instantiate": "GraphInstantiateWithFlags",
    "launch_graph": "GraphLaunch",
    "destroy_graph": "GraphDestroy",
    "destroy_executable": "GraphExecDestroy",
    "copy": "MemcpyDtoDAsync_v2",
    "download": "MemcpyDtoHAsync_v2",
    "fill": "MemsetD8Async",
    "synchronise": "StreamSynchronize",
}
_ATTRIBUTES = {"major": 75, "minor": 76, "processors": 16, "shared_memory": 97}
_NOT_IN_HIP = ("retain_context", "set_context", "set_function_attribute")
_AFTER_HIP = {role: name.removesuffix("_v2") for role, name in _AFTER_CU.items() if role not in _NOT_IN_HIP} | {
    "error_text": "DrvGetErrorString",
    "get_properties": "GetDevicePropertiesR0600",
    "set_device": "SetDevice",
    "launch": "ModuleLaunchKernel",
}

CUDA = DriverNames(("libcuda.so.1",), {role: f"cu{x}" for role, x in _AFTER_CU.items()}, _ATTRIBUTES, "sm_", True)
MUSA = DriverNames(
    ("libmusa.so.1", "libmusa.so"), {role: f"mu{x}" for role, x in _AFTER_CU.items()}, _ATTRIBUTES, "mp_"
)
HIP = DriverNames(
    ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"),
    {role: f"hip{name}" for role, name in _AFTER_HIP.items()},
    {"processors": 63, "shared_memory": 74},
    "gfx",
)


def loaded_first(names: Sequence[str], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL | None:
    """Of several releases of a library, the one that ggml's backend has loaded, or else the first that opens."""
    for only_if_loaded in (os.RTLD_NOLOAD, 0):
        for name in names:
            with contextlib.suppress(OSError):
                return ctypes.CDLL(name, mode | only_if_loaded)
    return None


def open_library(names: DriverNames) -> ctypes.CDLL:
    if not (library := loaded_first(names.libraries, ctypes.RTLD_GLOBAL)):
        raise DeviceError(f"{names.libraries[0]} was not found. Install the GPU driver, or use the CPU.")
    return library
