"""The GPU driver's calls, in one table, and what each vendor names them."""

import contextlib
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from sdrt import host
from sdrt.errors import DeviceError

# The parameters of each call, by its role. Every call returns a status.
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
    # describe a matrix to TMA: the descriptor, its type, rank, address, sizes, strides, the tile, its steps,
    # interleaving, swizzle, L2 promotion, fill
    "encode_tensor_map": "void *, int, unsigned, uintptr_t, uint64_t *, uint64_t *, unsigned *, unsigned *"
    + ", int" * 4,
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
# All vendors agree on the numbers of this capture mode and of this attribute of a function.
RELAXED_CAPTURE = 2
DYNAMIC_SHARED_MEMORY = 8
THREADS_OWN_STREAM = 2  # cudaStreamPerThread and hipStreamPerThread

TENSOR_MAP_BYTES = 128
TENSOR_MAP_TYPES = {1: 0, 2: 1}  # by the bytes of a value: unsigned integers, as TMA only copies them
TENSOR_MAP_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the bytes of a tile's row
L2_PROMOTION_128_BYTES = 2

HIP_PROPERTIES_BYTES = 1472  # the size of hipDeviceProp_tR0600
HIP_ARCHITECTURE_OFFSET = 1160  # of its gcnArchName


@dataclass(frozen=True)
class DriverNames:
    """One vendor's names for the calls in SIGNATURES, and its numbers for a card's attributes."""

    libraries: tuple[str, ...]
    functions: dict[str, str]
    attributes: dict[str, int]
    architecture: str  # the prefix of its compute capabilities, unless the properties name it


# CUDA's names without their prefix `cu`. MUSA has the same ones after `mu`.
_CUDA_NAMES = {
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
_CUDA_ATTRIBUTES = {"major": 75, "minor": 76, "processors": 16, "shared_memory": 97}

# HIP's names are CUDA's without `_v2`, but for these.
_NOT_IN_HIP = ("retain_context", "set_context", "set_function_attribute")
_HIP_NAMES = {
    **{role: name.removesuffix("_v2") for role, name in _CUDA_NAMES.items() if role not in _NOT_IN_HIP},
    "error_text": "DrvGetErrorString",
    "get_properties": "GetDevicePropertiesR0600",
    "set_device": "SetDevice",
    "launch": "ModuleLaunchKernel",
}

CUDA = DriverNames(
    libraries=("libcuda.so.1",),
    functions={
        **{role: f"cu{name}" for role, name in _CUDA_NAMES.items()},
        "encode_tensor_map": "cuTensorMapEncodeTiled",
    },
    attributes={**_CUDA_ATTRIBUTES, "virtual_memory": 102},
    architecture="sm_",
)
MUSA = DriverNames(
    libraries=("libmusa.so.1", "libmusa.so"),
    functions={role: f"mu{name}" for role, name in _CUDA_NAMES.items()},
    attributes=_CUDA_ATTRIBUTES,
    architecture="mp_",
)
HIP = DriverNames(
    libraries=("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"),
    functions={role: f"hip{name}" for role, name in _HIP_NAMES.items()},
    attributes={"processors": 63, "shared_memory": 74},
    architecture="gfx",
)


def loaded_first(names: Sequence[str], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL | None:
    """Open one of several releases of a library.

    It is the one that ggml's backend has loaded, or else the first that opens.
    """
    for only_if_loaded in (host.ONLY_IF_LOADED, 0):
        for name in names:
            with contextlib.suppress(OSError):
                return ctypes.CDLL(name, mode | only_if_loaded)
    return None


def open_library(names: DriverNames) -> ctypes.CDLL:
    """Open a vendor's driver, with its symbols visible to the libraries loaded after it."""
    library = loaded_first(names.libraries, ctypes.RTLD_GLOBAL)
    if not library:
        raise DeviceError(f"{names.libraries[0]} was not found. Install the GPU driver, or use the CPU.")
    return library
