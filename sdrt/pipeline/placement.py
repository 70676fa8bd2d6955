"""Which devices each of a model's networks runs on, and in which precision."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from sdrt.errors import SettingError
from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.graph.module import Module
from sdrt.kernels.cpu.native import tile_unit
from sdrt.pipeline.memory.planner import Planner, Runner
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device
from sdrt.runtime.jit import jit

ROLES = {"diffusion": "denoiser", "te": "text encoder", "vae": "VAE"}
Place: TypeAlias = str | Device | Sequence[str | Device] | None
Devices: TypeAlias = Place | Mapping[str, Place]
# A step cache takes four traces for each branch and pass. Strips take one for each group norm, at several sizes,
# and a video VAE's three for each stage of each strip.
_TRACES = {"diffusion": 16, "te": 8, "vae": 112}


def devices_by_role(devices: Devices) -> dict[str, list[Device]]:
    """Open the devices of each role. Several for one role, as a list or joined by +, share its blocks."""
    if not isinstance(devices, Mapping):
        first = _listed(devices)[0]
        devices = {"diffusion": devices, "te": first, "vae": first}
    if unknown := devices.keys() - set(ROLES):
        raise SettingError(f"there is no part {', '.join(sorted(unknown))} to place; the parts are {', '.join(ROLES)}")
    return {role: _listed(devices.get(role)) for role in ROLES}


def _listed(place: Place) -> list[Device]:
    if isinstance(place, str):
        place = re.split("[+&]", place)
    names = place if isinstance(place, Sequence) else [place]
    return list(dict.fromkeys(map(discovery.device, names))) or [discovery.device()]


def cpu_precision(weight_types: Iterable[DType]) -> DType:
    """Choose the type that the CPU multiplies a network in. F32 weights stay exact."""
    is_narrow = any(dtype in (F16, BF16) or dtype.quantised for dtype in weight_types)
    return BF16 if is_narrow and tile_unit() else F32


@dataclass(frozen=True)
class KernelOptions:
    """As for `sdrt.jit`."""

    stock: bool = False
    disable: Sequence[str] = ()
    capture: bool = True
    attention: str = "exact"  # for the denoiser
    convolution: str = "exact"  # for the denoiser and the VAE, where the CPU multiplies them in BF16


@dataclass(frozen=True)
class Compiler:
    """What a family makes its networks runnable with."""

    devices: Mapping[str, Sequence[Device]]  # by role
    planner: Planner
    options: KernelOptions
    exact: bool = False  # multiply in F32, whatever the weights
    owner: str = ""  # starts each label, as in "refiner's "
    runners: list[Runner] = field(default_factory=list)  # in the order in which the families made them

    def __call__(
        self, role: str, network: Module, function: Callable[..., Any], wide: bool = False, label: str = ""
    ) -> Runner:
        """Make a function of one network runnable. `wide` says that the network is known to overflow F16."""
        devices = self.devices[role]
        weight_types = {weight.dtype for weight in network.named_weights().values()}
        precision = self._precision(role, weight_types, wide)
        is_on_tiles = precision is BF16 and any(device.kind == "cpu" for device in devices) and tile_unit()
        options = {
            **vars(self.options),
            "precision": precision,
            "precise": role != "diffusion",  # these run once for a picture
            "attention": self.options.attention if role == "diffusion" else "exact",
            "convolution": self.options.convolution if is_on_tiles and role != "te" else "exact",
            "fold": False,  # folded weights would be held on the host, outside the memory plan
            "max_plans": _TRACES[role],
        }
        cut = jit(function, devices[0], cut=True, **options)
        cut.device_split = tuple((device, self._capacity(device)) for device in devices)
        whole = cut if len(devices) > 1 else jit(function, devices[0], **options)
        runner = Runner(
            self.planner,
            whole,
            cut,
            device=devices[0],
            role=role,
            label=self.owner + (label or ROLES[role]),
            repeats=role == "diffusion" and (not label or label.endswith(ROLES[role])),
            quantised=any(dtype.quantised for dtype in weight_types),
        )
        self.runners.append(runner)
        return runner

    def widen(self, role: str) -> bool:
        """Move a role's networks from F16 to BF16, and say whether any were in F16. Plan their memory again then."""
        in_f16 = [runner for runner in self.runners if runner.role == role and runner.whole.options.precision is F16]
        for runner in in_f16:
            runner.set_options(replace(runner.whole.options, precision=BF16))
        if in_f16:
            logging.getLogger("sdrt").info("the %s overflows F16, so it runs in BF16 from here on", ROLES[role])
        return bool(in_f16)

    def _capacity(self, device: Device) -> int:
        """Count the bytes that a device could give, by which blocks are shared out."""
        budget = self.planner.budget
        _, total = device.memory()
        return max(1, int(min(budget.cap(device), total)) - budget.reserve(device))

    def _precision(self, role: str, weight_types: set[DType], wide: bool) -> DType:
        """Choose the type to multiply in."""
        if self.exact:
            return F32
        if all(device.kind == "cpu" for device in self.devices[role]):
            return cpu_precision(weight_types)
        if role == "vae":  # BF16 would cost the picture 7 to 11 dB, and `precise` gives F16 the range
            return F16
        has_wide_weights = any(dtype is BF16 or dtype.quantised for dtype in weight_types)
        return BF16 if wide or has_wide_weights else F16
