"""How many bytes sdrt may allocate on each device."""

import contextlib
import ctypes
import math
import numbers
import re
from pathlib import Path
from typing import Any

from sdrt.errors import SettingError
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device

GIB = 1 << 30
# What no measurement covers. Under a cap on a GPU that is the driver's context, its libraries' code and ggml's pool.
# Free memory has the context taken out already. On the host it is plans, tokenizers and picture files.
DRIVER_RESERVE, FREE_RESERVE, HOST_RESERVE = GIB, 384 << 20, 192 << 20
_M_MMAP_THRESHOLD = -3


class Budget:
    """Caps are in GiB; None or 0 leaves the free memory as the only limit."""

    def __init__(self, max_vram: float | None = None, max_ram: float | None = None) -> None:
        self._vram, self._ram = _in_bytes("max_vram", max_vram), _in_bytes("max_ram", max_ram)
        self._interpreter = max(0, _kibibytes("/proc/self/status", "VmRSS") - discovery.device("cpu").held_bytes())
        if max_ram:  # left to itself, glibc keeps freed blocks of up to 32 MiB
            getattr(ctypes.CDLL(None), "mallopt", max)(_M_MMAP_THRESHOLD, 1 << 20)

    def cap(self, device: Device) -> float:
        return self._ram if device.kind == "cpu" else self._vram

    def reserve(self, device: Device) -> int:
        """The part of a cap that is not for sdrt's buffers."""
        return self._interpreter + HOST_RESERVE if device.kind == "cpu" else DRIVER_RESERVE if device.driver else 0

    def room(self, device: Device, own: int = 0) -> int:
        """It includes what sdrt holds there now, which can be given back: its buffers, and `own` bytes beside them."""
        free = available_ram() if device.kind == "cpu" else device.memory()[0]
        ours = device.held_bytes(mapped=False) + own
        return int(min(free + ours - FREE_RESERVE, self.cap(device) - self.reserve(device)))


def _in_bytes(name: str, gibibytes: Any) -> float:
    if gibibytes is not None and not (isinstance(gibibytes, numbers.Real) and float(gibibytes) >= 0):
        raise SettingError(f"{name} must be a number of GiB, or 0 for no limit; got {gibibytes!r}")
    return float(gibibytes or math.inf) * GIB


def available_ram(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Within the container's limit. Cached files count as free."""
    free = _kibibytes("/proc/meminfo", "MemAvailable")
    for limit, stat, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with contextlib.suppress(OSError, KeyError, ValueError):
            counts = dict(line.split() for line in (cgroup / stat).read_text().splitlines())
            free = min(free, int((cgroup / limit).read_text()) - int(counts[used]))
    return free


def _kibibytes(path: str, name: str) -> int:
    [count] = re.findall(rf"^{name}:\s*(\d+)", Path(path).read_text(errors="replace"), re.MULTILINE)
    return int(count) << 10
