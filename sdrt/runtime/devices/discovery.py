"""Finding devices by name."""

import functools
import importlib
import logging
import re

from sdrt import host
from sdrt.errors import DeviceError
from sdrt.ggml import gpu_backends
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import CPU_VARIANT, CData, cpu_registry, ffi, lib
from sdrt.kernels import triton_start
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.devices import remote as rpc
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK

_LOCAL = [kind for kind in gpu_backends.BACKENDS if kind != "rpc"]
_TRIED = ("sm_90",)  # the cards that our kernels have run on


def device(name: str | Device | None = None) -> Device:
    """The device called "cpu" or, say, "cuda:0". By default, the first GPU if there is one, and otherwise the CPU."""
    if isinstance(name, Device):
        return name
    with LOCK:
        try:
            return _named(name)
        finally:
            triton_start.wait_for_import()


def devices() -> list[Device]:
    """Every device that works, the CPU first."""
    return [device(name) for name in ("cpu", *_gpu_names())]


def _named(name: str | None) -> Device:
    if name in (None, "auto"):
        name = (*_gpu_names(), "cpu")[0]
    if remote := re.fullmatch(r"rpc:([\w.-]+):(\d+)(?:/(\d+))?", str(name).strip()):
        return _remote(remote[1], int(remote[2]), int(remote[3] or 0))
    parts = re.fullmatch(r"([a-z]+):?(\d*)", str(name).strip().lower())
    if parts and parts[1] == "cpu" and parts[2] in ("", "0"):
        return _cpu()
    if parts and parts[1] in _LOCAL:
        return _gpu(parts[1], int(parts[2] or 0))
    raise DeviceError(f"there is no device {name!r}; this machine has {', '.join(['cpu', *_gpu_names()])}")


def _registry(kind: str) -> CData:
    if kind in triton_start.TRITON_KINDS and gpu_backends.is_built(kind):
        triton_start.begin()
    return gpu_backends.registry(kind)


@functools.cache
def _gpu_names() -> list[str]:
    names = []
    for kind in filter(gpu_backends.is_built, _LOCAL):
        try:
            count = lib.ggml_backend_reg_dev_count(_registry(kind))
        except DeviceError as error:
            logging.getLogger("sdrt").warning("%s is not available: %s", kind, error)
        else:
            names += [f"{kind}:{index}" for index in range(count)]
    return names


@functools.cache
def _cpu() -> Device:
    backend = lib.ggml_backend_dev_init(lib.ggml_backend_reg_dev_get(cpu_registry, 0), ffi.NULL)
    cpu = Device("cpu", DeviceInfo("cpu", CPU_VARIANT, 1), backend)
    cpu.set_threads(host.cpu_count(physical=True))
    return cpu


@functools.cache
def _gpu(kind: str, index: int) -> Device:
    name, names = f"{kind}:{index}", gpu_backends.BACKENDS[kind].driver
    backend = _backend(_registry(kind), index, name)
    if not names:
        return Device(name, DeviceInfo(kind, kind, 0), backend)
    driver = Driver(names, index)
    card = Device(name, describe_card(kind, driver), backend, driver, gpu_backends.stream_of(kind, backend))
    if card.info.architecture not in _TRIED:  # the self-test stands on the runtime, so it is found by name
        card.is_kernel_sound = lambda kernel: importlib.import_module("sdrt.diagnostics.selftest.vetting").is_sound(
            card, kernel
        )
    return card


@functools.cache
def _remote(hostname: str, port: int, index: int) -> Device:
    name = f"rpc:{hostname}:{port}" + f"/{index}" * (index > 0)
    return Device(name, DeviceInfo("rpc", "rpc", 0), _backend(rpc.server(hostname, port), index, name))


def _backend(registry: CData, index: int, name: str) -> CData:
    if index >= (count := lib.ggml_backend_reg_dev_count(registry)):
        raise DeviceError(f"there is no device {name}; the driver reports {count} cards. See `sdrt devices`.")
    if not (backend := lib.ggml_backend_dev_init(lib.ggml_backend_reg_dev_get(registry, index), ffi.NULL)):
        raise DeviceError(f"ggml could not open {name}. Check the driver, or use the CPU.")
    return backend


def describe_card(kind: str, driver: Driver) -> DeviceInfo:
    return DeviceInfo(kind, driver.architecture(), driver.attribute("processors"), driver.attribute("shared_memory"))
