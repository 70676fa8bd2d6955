"""Which devices each of a model's networks runs on, and in which precision."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from sdrt.errors import NotFiniteError, SettingError
from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.graph.module import Module
from sdrt.pipeline.memory.planner import Planner, Runner
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device
from sdrt.runtime.jit import jit

ROLES = {"diffusion": "denoiser", "te": "text encoder", "vae": "VAE"}
Place: TypeAlias = "str | Device | Sequence[str | Device] | None"
Devices: TypeAlias = "Place | Mapping[str, Place]"
_TRACES = {"vae": 24}  # strips take one for each group norm, and several sizes are tried
T = TypeVar("T")
_log = logging.getLogger("sdrt")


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
    """What a family makes its networks runnable with."""

    devices: Mapping[str, Sequence[Device]]
    planner: Planner
    exact: bool  # multiply in F32 on a GPU too
    stock: bool
    disable: Sequence[str]
    capture: bool
    attention: str  # for the denoiser
    runners: list[Runner] = field(default_factory=list)  # in the order in which the family made them
    _in_f16: dict[str, list[Runner]] = field(default_factory=dict)  # by role

    def __call__(
        self, role: str, network: Module, function: Callable[..., Any], wide: bool = False, label: str = ""
    ) -> Runner:
        devices, budget = self.devices[role], self.planner.budget
        types = {weight.dtype for weight in network.named_weights().values()}
        precision = self._precision(role, types, wide)
        options = {
            "precision": precision,
            "precise": role != "diffusion",  # these run once for a picture
            "attention": self.attention if role == "diffusion" else "exact",
            "max_plans": _TRACES.get(role, 8),
            **{name: getattr(self, name) for name in ("stock", "disable", "capture")},
        }
        cut = jit(function, devices[0], cut=True, **options)
        cut.shares = tuple((x, max(1, int(min(budget.cap(x), x.memory()[1])) - budget.reserve(x))) for x in devices)
        whole = cut if devices[1:] else jit(function, devices[0], **options)
        repeats = role == "diffusion" and not label
        runner = Runner(self.planner, label or ROLES[role], whole, cut, repeats, any(x.quantised for x in types))
        self.runners.append(runner)
        if precision is F16:
            self._in_f16.setdefault(role, []).append(runner)
        return runner

    def widening(self, work: Callable[[], T], plan_again: Callable[[], object]) -> T:
        """Do `work`. If a part that multiplies in F16 overflows, it goes over to BF16, and `work` is redone."""
        while True:
            try:
                return work()
            except NotFiniteError as error:
                if not (runners := self._in_f16.pop(error.role, None)):
                    raise
                _log.info("the %s overflows F16, so it runs in BF16 from here on", ROLES[error.role])
            for runner in runners:
                runner.set_options(replace(runner.whole.options, precision=BF16))
            plan_again()

    def _precision(self, role: str, weight_types: set[DType], wide: bool) -> DType:
        """The type to multiply in. `wide` says that the network is known to overflow F16."""
        if self.exact or all(device.kind == "cpu" for device in self.devices[role]):
            return F32
        if role == "vae":  # BF16 would cost the picture 10 dB, and `precise` gives F16 the range
            return F16
        has_wide_weights = any(dtype is BF16 or dtype.quantised for dtype in weight_types)
        return BF16 if wide or has_wide_weights else F16
