"""A GPU made of the CPU: sdrt's wrapper, driver table, capture and Triton kernels all run on it unchanged."""

import ctypes
import dataclasses
import importlib.util
import subprocess
from pathlib import Path

from sdrt.ggml import gpu_backends, vendors
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import FOLDER, address_of, cpu_registry, ffi, lib
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.discovery import describe_card

ROOT = Path(__file__).resolve().parents[2]
INCLUDES = [f"-I{ROOT / path}" for path in ("vendor/ggml/include", "vendor/ggml/src", "sdrt/ggml/bridge")]


def compile_library(source, folder, *flags):
    target = folder / f"{source.stem}.so"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", *INCLUDES, source, *flags, "-o", target], check=True)
    return target


def hip_headers():
    """AMD's own, which Triton's wheel carries."""
    return Path(importlib.util.find_spec("triton").origin).with_name("backends") / "amd/include"


def open_device(folder, kind="cuda"):
    names, source = gpu_backends.BACKENDS[kind].driver, "hip.cpp" if kind == "rocm" else "card.cpp"
    renamed = [f"-D{name}=mu{name[2:]}" for name in vendors.CUDA.functions.values() if kind == "musa"]
    flags = FOLDER / "libggml-base.so", f"-I{hip_headers()}", "-Wl,-Bsymbolic", *renamed
    path = compile_library(Path(__file__).with_name(source), folder, *flags)
    library = ctypes.CDLL(str(path))
    library.standin_backend.restype = library.standin_stream.restype = ctypes.c_void_p
    cpu = lib.ggml_backend_dev_init(lib.ggml_backend_reg_dev_get(cpu_registry, 0), ffi.NULL)
    setter = lib.ggml_backend_reg_get_proc_address(cpu_registry, b"ggml_backend_set_n_threads")
    ffi.cast("ggml_backend_set_n_threads_t", setter)(cpu, 1)
    backend = ffi.cast("ggml_backend_t", library.standin_backend(ctypes.c_void_p(address_of(cpu))))
    driver = Driver(dataclasses.replace(names, libraries=(str(path),)), 0)
    device = Device("standin", describe_card(kind, driver), backend, driver, library.standin_stream())
    device.library = library
    return device
