"""Finding devices by name."""

import functools
import logging
import re

from sdrt.errors import DeviceError
from sdrt.ggml import gpu_backends
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import CPU_VARIANT, cpu_registry, ffi, lib
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.device import Device
from sdrt.runtime.lock import LOCK
from sdrt.runtime.threads import default_threads


def device(name: str | Device | None = None) -> Device:
    """The device called "cpu" or, say, "cuda:0". By default, the first GPU if there is one, and otherwise the CPU."""
    if isinstance(name, Device):
        return name
    with LOCK:
        if name in (None, "auto"):
            name = (*_gpu_names(), "cpu")[0]
        parts = re.fullmatch(r"([a-z]+):?(\d*)", str(name).strip().lower())
        if parts and parts[1] == "cpu" and parts[2] in ("", "0"):
            return _cpu()
        if parts and parts[1] in gpu_backends.BACKENDS:
            return _gpu(parts[1], int(parts[2] or 0))
        raise DeviceError(f"there is no device {name!r}; this machine has {', '.join(['cpu', *_gpu_names()])}")


def devices() -> list[Device]:
    """Every device that works, the CPU first."""
    return [device(name) for name in ("cpu", *_gpu_names())]


@functools.cache
def _gpu_names() -> list[str]:
    names = []
    for kind in filter(gpu_backends.is_built, gpu_backends.BACKENDS):
        try:
            count = lib.ggml_backend_reg_dev_count(gpu_backends.registry(kind))
        except DeviceError as error:
            logging.getLogger("sdrt").warning("%s is not available: %s", kind, error)
        else:
            names += [f"{kind}:{index}" for index in range(count)]
    return names


@functools.cache
def _cpu() -> Device:
    backend = lib.ggml_backend_dev_init(lib.ggml_backend_reg_dev_get(cpu_registry, 0), ffi.NULL)
    cpu = Device("cpu", DeviceInfo("cpu", CPU_VARIANT, 1), backend)
    cpu.set_threads(default_threads())
    return cpu


@functools.cache
def _gpu(kind: str, index: int) -> Device:
    registry = gpu_backends.registry(kind)
    if index >= (count := lib.ggml_backend_reg_dev_count(registry)):
        raise DeviceError(f"there is no device {kind}:{index}; the driver reports {count} cards. See `sdrt devices`.")
    backend = lib.ggml_backend_dev_init(lib.ggml_backend_reg_dev_get(registry, index), ffi.NULL)
    if not backend:
        raise DeviceError(f"ggml could not open {kind}:{index}. Check the driver, or use the CPU.")
    driver = Driver(gpu_backends.BACKENDS[kind].driver, index)
    return Device(
        f"{kind}:{index}", describe_card(kind, driver), backend, driver, gpu_backends.stream_of(kind, backend)
    )


def describe_card(kind: str, driver: Driver) -> DeviceInfo:
    major, minor, processors, shared = map(driver.attribute, ("major", "minor", "processors", "shared_memory"))
    return DeviceInfo(kind, f"sm_{major}{minor}", processors, shared)
