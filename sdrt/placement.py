"""Which devices each of a model's networks runs on, and in which precision."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sdrt.errors import SettingError
from sdrt.graph.dtypes import BF16, F16, F32
from sdrt.graph.module import Module
from sdrt.memory.planner import Planner, Runner
from sdrt.runtime import discovery
from sdrt.runtime.device import Device
from sdrt.runtime.jit import jit

ROLES = {"diffusion": "denoiser", "te": "text encoder", "vae": "VAE"}
Place: TypeAlias = "str | Device | Sequence[str | Device] | None"
Devices: TypeAlias = "Place | Mapping[str, Place]"
_TRACES = {"vae": 24}  # strips take one for each group norm, and several sizes are tried


def devices_by_role(devices: Devices) -> dict[str, list[Device]]:
    """Several devices for a role, as a list or joined by +, share its blocks."""
    if not isinstance(devices, Mapping):
        devices = {**dict.fromkeys(ROLES, _listed(devices)[0]), "diffusion": devices}
    if unknown := devices.keys() - set(ROLES):
        raise SettingError(f"there is no part {', '.join(sorted(unknown))} to place; the parts are {', '.join(ROLES)}")
    return {role: _listed(devices.get(role)) for role in ROLES}


def _listed(place: Place) -> list[Device]:
    names = re.split("[+&]", place) if isinstance(place, str) else place if isinstance(place, Sequence) else [place]
    return list(dict.fromkeys(map(discovery.device, names))) or [discovery.device()]


@dataclass(frozen=True)
class Compiler:
    devices: Mapping[str, Sequence[Device]]
    planner: Planner
    exact: bool  # multiply in F32 on a GPU too
    stock: bool
    disable: Sequence[str]
    capture: bool
    attention: str  # for the denoiser

    def __call__(
        self, role: str, network: Module, function: Callable[..., Any], wide: bool = False, label: str = ""
    ) -> Runner:
        devices, budget = self.devices[role], self.planner.budget
        wide = wide or any(x.dtype is BF16 or x.dtype.quantised for x in network.named_weights().values())
        if role == "vae":  # BF16 would cost the picture 10 dB, and `precise` gives F16 the range
            wide = False
        options = {
            "precision": F32 if self.exact or all(x.kind == "cpu" for x in devices) else BF16 if wide else F16,
            "precise": role != "diffusion",  # these run once for a picture
            "attention": self.attention if role == "diffusion" else "exact",
            "max_plans": _TRACES.get(role, 8),
            **{name: getattr(self, name) for name in ("stock", "disable", "capture")},
        }
        cut = jit(function, devices[0], cut=True, **options)
        cut._shares = tuple((x, max(1, int(min(budget.cap(x), x.memory()[1])) - budget.reserve(x))) for x in devices)
        whole = cut if devices[1:] else jit(function, devices[0], **options)
        return Runner(self.planner, label or ROLES[role], whole, cut, repeats=role == "diffusion" and not label)
