"""Diffusion inference from Python on ggml.

The public API is the names in `__all__`, among them the modules `ops`, `nn`, `extend` and `ggml`.
All else is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sdrt.runtime.devices import untried as _untried

__version__ = "0.1.0"

# Names are imported on first use, so that `import sdrt` loads neither NumPy nor ggml.
_MODULES = ("extend", "ggml", "nn", "ops")
_NAMES_BY_MODULE = {
    "pipeline.conversion": "convert",
    "cancelling": "cancel_on",
    "errors": "CancelledError DTypeError DeviceError GgmlError GraphError KernelError ModelError OutOfMemoryError "
    "SdrtError SettingError ShapeError",
    "graph.blocks": "block",
    "graph.ops.custom": "define_op",
    "graph.tensor": "Tensor",
    "graph.weight": "Weight",
    "kernels.call": "CFunction Call include_folder",
    "kernels.formats": "CHANNELS_LAST INT8_ROWS Format Layout",
    "kernels.match": "Match",
    "kernels.pattern": "Pattern",
    "kernels.registry": "Kernel kernel numpy_kernel registered_kernels",
    "kernels.triton_launch": "TritonLaunch",
    "pipeline.loading": "download load",
    "pipeline.upscaling": "UpscalePipeline load_upscaler",
    "pictures.video": "Video",
    "pictures.writing": "save",
    "pipeline.pipeline": "Pipeline",
    "runtime.devices.array": "DeviceArray to_device",
    "runtime.devices.device": "Device",
    "runtime.devices.discovery": "device devices",
    "runtime.jit": "jit",
    "diagnostics.selftest.yours": "check_kernel",
    "runtime.state": "KVCache State",
    "weights.files": "load_weights",
    "weights.gguf_writer": "save_weights",
    "weights.retype": "quantise",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = [*_MODULES, *_HOMES]  # noqa: PLE0604

if TYPE_CHECKING:
    from sdrt import extend as extend, ggml as ggml, nn as nn, ops as ops
    from sdrt.pipeline.conversion import convert as convert
    from sdrt.cancelling import cancel_on as cancel_on
    from sdrt.errors import (
        CancelledError as CancelledError,
        DTypeError as DTypeError,
        DeviceError as DeviceError,
        GgmlError as GgmlError,
        GraphError as GraphError,
        KernelError as KernelError,
        ModelError as ModelError,
        OutOfMemoryError as OutOfMemoryError,
        SdrtError as SdrtError,
        SettingError as SettingError,
        ShapeError as ShapeError,
    )
    from sdrt.graph.blocks import block as block
    from sdrt.graph.ops.custom import define_op as define_op
    from sdrt.graph.tensor import Tensor as Tensor
    from sdrt.graph.weight import Weight as Weight
    from sdrt.kernels.call import CFunction as CFunction, Call as Call, include_folder as include_folder
    from sdrt.kernels.formats import (
        CHANNELS_LAST as CHANNELS_LAST,
        INT8_ROWS as INT8_ROWS,
        Format as Format,
        Layout as Layout,
    )
    from sdrt.kernels.match import Match as Match
    from sdrt.kernels.pattern import Pattern as Pattern
    from sdrt.kernels.registry import (
        Kernel as Kernel,
        kernel as kernel,
        numpy_kernel as numpy_kernel,
        registered_kernels as registered_kernels,
    )
    from sdrt.kernels.triton_launch import TritonLaunch as TritonLaunch
    from sdrt.pipeline.loading import download as download, load as load
    from sdrt.pipeline.upscaling import UpscalePipeline as UpscalePipeline, load_upscaler as load_upscaler
    from sdrt.pictures.video import Video as Video
    from sdrt.pictures.writing import save as save
    from sdrt.pipeline.pipeline import Pipeline as Pipeline
    from sdrt.runtime.devices.array import DeviceArray as DeviceArray, to_device as to_device
    from sdrt.runtime.devices.device import Device as Device
    from sdrt.runtime.devices.discovery import device as device, devices as devices
    from sdrt.runtime.jit import jit as jit
    from sdrt.diagnostics.selftest.yours import check_kernel as check_kernel
    from sdrt.runtime.state import KVCache as KVCache
    from sdrt.runtime.state import State as State
    from sdrt.weights.files import load_weights as load_weights
    from sdrt.weights.gguf_writer import save_weights as save_weights
    from sdrt.weights.retype import quantise as quantise


def _is_kernel_sound(device: "Device", kernel: "Kernel") -> bool:
    """Check a kernel on an untried card. The self-test is imported only if such a card is used."""
    from sdrt.diagnostics.selftest import vetting

    return vetting.is_sound(device, kernel)


def _check_products(device: "Device") -> str | None:
    from sdrt.diagnostics import drivers

    return drivers.check_products(device)


_untried.set_checks(_is_kernel_sound, _check_products)


def _import_on_first_use(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"sdrt.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'sdrt' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"sdrt.{_HOMES[name]}"), name)
    return globals()[name]


if not TYPE_CHECKING:  # to which this would make any misspelt name valid
    __getattr__ = _import_on_first_use


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
