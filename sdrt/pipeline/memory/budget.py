"""How many bytes sdrt may allocate on each device."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from sdrt.errors import SettingError
from sdrt.host import available_ram, resident_bytes, set_mmap_threshold
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device

MIB = 1 << 20
GIB = 1 << 30

# Reserves for what no measurement covers.
DRIVER_RESERVE = GIB  # of a GPU's cap: the driver's context, its libraries' code and ggml's pool
FREE_RESERVE = 384 * MIB  # of free memory, which has the context taken out already
HOST_RESERVE = 192 * MIB  # of the host's cap: plans, tokenizers and picture files


class Budget:
    """The limits on memory: the user's caps, and what is free.

    Caps are in GiB. None or 0 leaves the free memory as the only limit. A GPU's may be given by device, and a negative
    one is how much of the free memory to spare.
    """

    def __init__(self, max_vram: float | Mapping[str, float] | None = None, max_ram: float | None = None) -> None:
        by_device = max_vram if isinstance(max_vram, Mapping) else {}
        self._by_device = {
            discovery.device(name): _cap_in_bytes("max_vram", x, -math.inf) for name, x in by_device.items()
        }
        self.max_vram_bytes = math.inf if by_device else _cap_in_bytes("max_vram", max_vram, -math.inf)
        self.max_ram_bytes = _cap_in_bytes("max_ram", max_ram)
        # What Python and its libraries take, beside sdrt's buffers.
        self._interpreter_bytes = max(0, resident_bytes() - discovery.device("cpu").held_bytes())
        if max_ram:
            set_mmap_threshold(MIB)

    def cap(self, device: Device) -> float:
        """Return the user's cap for a device in bytes, or infinity."""
        given = self._given(device)
        return given if given > 0 else math.inf

    def _given(self, device: Device) -> float:
        return self.max_ram_bytes if device.kind == "cpu" else self._by_device.get(device, self.max_vram_bytes)

    def reserve(self, device: Device) -> int:
        """Return the part of a cap that is not for sdrt's buffers."""
        if device.kind == "cpu":
            return self._interpreter_bytes + HOST_RESERVE
        return DRIVER_RESERVE if device.driver else 0

    def room(self, device: Device, own: int = 0) -> int:
        """Return the bytes that sdrt may hold on a device.

        That includes what it holds there now and can give back: its buffers, and `own` bytes more.
        """
        if device.kind == "cpu":
            free = available_ram()
        else:
            free, _ = device.memory()
        if device.kind == "metal":  # whose memory is the host's
            free = min(free, available_ram())
        reclaimable = device.held_bytes(mapped=False) + own
        within_free_memory = free + reclaimable - FREE_RESERVE + min(self._given(device), 0)
        within_cap = self.cap(device) - self.reserve(device)
        return int(min(within_free_memory, within_cap))


def _cap_in_bytes(name: str, gibibytes: Any, above: float = -1e-9) -> float:
    if gibibytes is None:
        return math.inf
    is_valid = isinstance(gibibytes, numbers.Real) and float(gibibytes) > above
    if not is_valid:
        raise SettingError(f"{name} must be a number of GiB, or 0 for no limit; got {gibibytes!r}")
    return float(gibibytes) * GIB if gibibytes else math.inf
