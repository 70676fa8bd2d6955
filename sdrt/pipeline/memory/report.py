"""What a generation's memory plan says about itself."""

import math
from dataclasses import dataclass

from sdrt.printing import size_text, table_lines


@dataclass(frozen=True)
class PartPlan:
    """One function of one network, on one device."""

    name: str
    device: str
    resident_bytes: int
    streamed_bytes: int
    peak_bytes: int  # while it runs, leaving out what other parts may keep there
    kernels: tuple[str, ...]


@dataclass(frozen=True)
class MemoryPlan:
    parts: tuple[PartPlan, ...]
    rooms: dict[str, int]  # the bytes that sdrt may allocate on each device
    reserves: dict[str, int]  # what a cap must allow beyond those

    @property
    def too_large(self) -> tuple[PartPlan, ...]:
        return tuple(part for part in self.parts if part.peak_bytes > self.rooms[part.device])

    def __str__(self) -> str:
        rows = [["part", "device", "weights", "streamed", "peak", "kernels"]]
        for part in self.parts:
            sizes = [part.resident_bytes, part.streamed_bytes, part.peak_bytes]
            cells = [size_text(size) if size else "-" for size in sizes]
            rows.append([part.name, part.device, *cells, ", ".join(part.kernels)])
        return "\n".join([*table_lines(rows), *map(self._verdict, self.rooms)])

    def _verdict(self, device: str) -> str:
        parts = [part for part in self.parts if part.device == device]
        weights = sum(part.resident_bytes for part in parts)
        working = max(part.peak_bytes - part.resident_bytes for part in parts)
        room = self.rooms[device]
        verdict = "all parts stay" if weights + working <= room else "parts make way for one another"
        return f"{device} has room for {size_text(max(room, 0))}: {verdict}"


def shortage(plan: MemoryPlan, remedy: str) -> str:
    """Say which part does not fit, and which cap it would need."""
    part = max(plan.too_large, key=lambda part: part.peak_bytes - plan.rooms[part.device])
    cap = math.ceil((part.peak_bytes + plan.reserves[part.device]) / 2**30 * 1000) / 1000
    flag = "--max-ram" if part.device == "cpu" else "--max-vram"
    return (
        f"the {part.name} needs at least {size_text(part.peak_bytes)} on {part.device} ({flag} {cap:g} in all), "
        f"and there is room for {size_text(max(plan.rooms[part.device], 0))}. {remedy}"
    )
