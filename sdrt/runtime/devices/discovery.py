"""Finding devices by name, and opening each of them once."""

import functools
import logging
import re

from sdrt import host
from sdrt.errors import DeviceError
from sdrt.ggml import gpu_backends
from sdrt.ggml.driver import Driver
from sdrt.ggml.library import CPU_VARIANT, CData, cpu_registry, ffi, lib
from sdrt.kernels import triton_start
from sdrt.kernels.match import DeviceInfo
from sdrt.runtime.devices import remote, untried
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.lock import LOCK

_log = logging.getLogger("sdrt")
_LOCAL_GPU_KINDS = [kind for kind in gpu_backends.BACKENDS if kind != "rpc"]
_LOCAL_NAME = re.compile(r"(?P<kind>[a-z]+):?(?P<index>\d*)")  # cpu, cuda, cuda:1 or cuda1
_REMOTE_NAME = re.compile(r"rpc:(?P<hostname>[\w.-]+):(?P<port>\d+)(?:/(?P<index>\d+))?")
_by_name: dict[str, Device] = {}  # as users have spelled them


def device(name: str | Device | None = None) -> Device:
    """Return the device called "cpu" or, say, "cuda:0".

    The default is the first GPU if there is one, and otherwise the CPU.
    """
    if isinstance(name, Device):
        return name
    if opened := _by_name.get(str(name)):
        return opened
    with LOCK:
        try:
            opened = _open_by_name(name)
        finally:
            triton_start.wait_for_import()
    return _by_name.setdefault(str(name), opened)


def devices() -> list[Device]:
    """List every device that works, the CPU first."""
    return [device(name) for name in ("cpu", *gpu_names())]


def describe_card(kind: str, driver: Driver) -> DeviceInfo:
    """Ask a card's driver for what kernels need to know about it."""
    architecture = driver.architecture()
    processors = driver.attribute("processors")
    shared_memory = driver.attribute("shared_memory")
    return DeviceInfo(kind, architecture, processors, shared_memory)


def _open_by_name(name: str | None) -> Device:
    if name in (None, "auto"):
        name = _default_name()
    stripped = str(name).strip()

    if parts := _REMOTE_NAME.fullmatch(stripped):
        return _open_remote(parts["hostname"], int(parts["port"]), int(parts["index"] or 0))
    if parts := _LOCAL_NAME.fullmatch(stripped.lower()):
        if parts["kind"] == "cpu" and parts["index"] in ("", "0"):
            return _open_cpu()
        if parts["kind"] in _LOCAL_GPU_KINDS:
            return _open_gpu(parts["kind"], int(parts["index"] or 0))
    known = ", ".join(["cpu", *gpu_names()])
    raise DeviceError(f"there is no device {name!r}; this machine has {known}")


@functools.cache
def _default_name() -> str:
    """Name the first GPU, or else the CPU. In that case, say how to use any GPU that is there."""
    if gpus := gpu_names():
        return gpus[0]
    for maker in host.gpu_makers()[:1]:
        remedy = (
            "check its driver" if gpu_backends.is_built(maker.backend) else f"run `sdrt add-backend {maker.backend}`"
        )
        _log.warning("using the CPU, though there is a GPU by %s. To use it, %s.", maker.name, remedy)
    return "cpu"


def _gpu_registry(kind: str) -> CData:
    """Load a GPU backend's registry of devices, while another thread imports Triton."""
    if kind in triton_start.TRITON_KINDS and gpu_backends.is_built(kind):
        triton_start.begin()
    return gpu_backends.registry(kind)


@functools.cache
def gpu_names() -> list[str]:
    """List the GPUs that can be opened. One that the build has no code for, or that is wrong, is passed over."""
    names: list[str] = []
    for kind in filter(gpu_backends.is_built, _LOCAL_GPU_KINDS):
        try:
            count = lib.ggml_backend_reg_dev_count(_gpu_registry(kind))
            refusals = {f"{kind}:{index}": _refusal(kind, index) for index in range(count)}
        except DeviceError as error:
            _log.warning("%s is not available: %s", kind, error)
            continue
        usable = [name for name, refusal in refusals.items() if not refusal]
        for refusal in filter(None, refusals.values()):
            _log.log(logging.DEBUG if usable else logging.WARNING, "%s", refusal)
        names += usable
    return names


def _refusal(kind: str, index: int) -> str | None:
    """Say why a card cannot be used. If ggml has no code for it, its first kernel would end the process."""
    driver_names = gpu_backends.BACKENDS[kind].driver
    if not driver_names:
        return _wrong_products(kind, index)
    architecture = Driver(driver_names, index).architecture()
    built = gpu_backends.facts(kind)
    if built.runs_on(architecture):
        return None
    wanted = architecture.removeprefix("sm_").removeprefix("mp_")
    return (
        f"{kind}:{index} is a {architecture} card, and sdrt was built for {','.join(built.architectures)}. "
        f"Build for it with `sdrt add-backend {kind} --arch {wanted}`."
    )


@functools.cache
def _wrong_products(kind: str, index: int) -> str | None:
    return untried.check_products(_open_stock(kind, index))


@functools.cache
def _open_stock(kind: str, index: int) -> Device:
    """Open a GPU on which sdrt can launch nothing, and which runs stock ggml alone."""
    name = f"{kind}:{index}"
    return Device(name, DeviceInfo(kind, kind, 0), _init_backend(_gpu_registry(kind), index, name))


@functools.cache
def _open_cpu() -> Device:
    backend = lib.ggml_backend_dev_init(lib.ggml_backend_reg_dev_get(cpu_registry, 0), ffi.NULL)
    cpu = Device("cpu", DeviceInfo("cpu", CPU_VARIANT, 1), backend)
    cpu.set_threads(host.cpu_count(physical=True))
    return cpu


@functools.cache
def _open_gpu(kind: str, index: int) -> Device:
    name = f"{kind}:{index}"
    registry = _gpu_registry(kind)
    if index < lib.ggml_backend_reg_dev_count(registry) and (refusal := _refusal(kind, index)):
        raise DeviceError(refusal)
    driver_names = gpu_backends.BACKENDS[kind].driver
    if not driver_names:
        return _open_stock(kind, index)

    backend = _init_backend(registry, index, name)
    driver = Driver(driver_names, index)
    info = describe_card(kind, driver)
    card = Device(name, info, backend, driver, gpu_backends.stream_of(kind, backend))
    untried.check_kernels_if_untried(card)
    return card


@functools.cache
def _open_remote(hostname: str, port: int, index: int) -> Device:
    name = f"rpc:{hostname}:{port}"
    if index > 0:
        name += f"/{index}"
    backend = _init_backend(remote.connect(hostname, port), index, name)
    return Device(name, DeviceInfo("rpc", "rpc", 0), backend)


def _init_backend(registry: CData, index: int, name: str) -> CData:
    count = lib.ggml_backend_reg_dev_count(registry)
    if index >= count:
        raise DeviceError(f"there is no device {name}; the driver reports {count} cards. See `sdrt devices`.")
    backend = lib.ggml_backend_dev_init(lib.ggml_backend_reg_dev_get(registry, index), ffi.NULL)
    if not backend:
        raise DeviceError(f"ggml could not open {name}. Check the driver, or use the CPU.")
    return backend
