"""Which device each of a model's networks runs on, and in which precision."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sdrt.errors import SettingError
from sdrt.graph.dtypes import BF16, F16, F32
from sdrt.graph.module import Module
from sdrt.runtime import discovery
from sdrt.runtime.device import Device
from sdrt.runtime.jit import jit

ROLES = ("diffusion", "te", "vae")
Devices: TypeAlias = "str | Device | Mapping[str, str | Device | None] | None"


def devices_by_role(devices: Devices) -> dict[str, Device]:
    if not isinstance(devices, Mapping):
        devices = dict.fromkeys(ROLES, devices)
    if unknown := devices.keys() - set(ROLES):
        raise SettingError(f"there is no part {', '.join(sorted(unknown))} to place; the parts are {', '.join(ROLES)}")
    return {role: discovery.device(devices.get(role)) for role in ROLES}


@dataclass(frozen=True)
class Compiler:
    devices: Mapping[str, Device]
    exact: bool  # multiply in F32 on a GPU too
    stock: bool
    disable: Sequence[str]
    capture: bool
    attention: str  # for the denoiser

    def __call__(
        self, role: str, network: Module, function: Callable[..., Any], wide: bool = False
    ) -> Callable[..., Any]:
        wide = wide or any(x.dtype is BF16 or x.dtype.quantised for x in network.named_weights().values())
        precision = F32 if self.exact or self.devices[role].kind == "cpu" else BF16 if wide else F16
        switches = {"stock": self.stock, "disable": self.disable, "capture": self.capture}
        switches["attention"] = self.attention if role == "diffusion" else "exact"
        return jit(function, self.devices[role], precision=precision, **switches)
