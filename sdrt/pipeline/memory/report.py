"""What a generation's plan says about itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def size_text(nbytes: int) -> str:
    power = min(max((nbytes.bit_length() - 1) // 10, 1), 3)
    return f"{nbytes / 1024**power:.1f} {'KMG'[power - 1]}iB"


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
        rows = [("part", "device", "weights", "streamed", "peak", "kernels")]
        for x in self.parts:
            sizes = (size_text(n) if n else "-" for n in (x.resident_bytes, x.streamed_bytes, x.peak_bytes))
            rows.append((x.name, x.device, *sizes, ", ".join(x.kernels)))  # type: ignore[arg-type]
        lines = table_lines(rows)
        for device, room in self.rooms.items():
            parts = [part for part in self.parts if part.device == device]
            together = sum(x.resident_bytes for x in parts) + max(x.peak_bytes - x.resident_bytes for x in parts)
            verdict = "all parts stay" if together <= room else "parts make way for one another"
            lines.append(f"{device} has room for {size_text(max(room, 0))}: {verdict}")
        return "\n".join(lines)


def shortage(plan: MemoryPlan, fitting_type: str | None) -> str:
    part = max(plan.too_large, key=lambda x: x.peak_bytes - plan.rooms[x.device])
    cap = math.ceil((part.peak_bytes + plan.reserves[part.device]) / 2**30 * 1000) / 1000
    flag = "--max-ram" if part.device == "cpu" else "--max-vram"
    remedy = (
        f"--type {fitting_type} would fit, and runs fastest from a file that `sdrt convert` has made."
        if fitting_type
        else "No weight type would fit: use a smaller size, or another device."
    )
    return (
        f"the {part.name} needs at least {size_text(part.peak_bytes)} on {part.device} ({flag} {cap:g} in all), "
        f"and there is room for {size_text(max(plan.rooms[part.device], 0))}. {remedy}"
    )
