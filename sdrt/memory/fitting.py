"""Choosing which of a function's blocks to stream."""

from dataclasses import dataclass

from sdrt.kernels.formats import aligned
from sdrt.runtime.device import Device
from sdrt.runtime.footprint import Footprint
from sdrt.runtime.store import Key
from sdrt.runtime.streaming import Streaming

_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Fit:
    """One way for a function to lie on one device."""

    resident: dict[Key, int]
    footprint: Footprint
    streaming: Streaming
    slot_bytes: int  # of all slots

    @property
    def streamed(self) -> int:
        return sum(size for key, size in self.footprint.weights.items() if key not in self.resident)

    @property
    def nbytes(self) -> int:
        return sum(self.resident.values()) + self.slot_bytes + self.footprint.working


def resident(footprint: Footprint, device: Device) -> Fit:
    sizes = {key: device._allocator.rounded(size) for key, size in footprint.weights.items()}
    return Fit(sizes, footprint, Streaming(), 0)


def streamed(footprint: Footprint, device: Device, room: int, staging_room: int) -> Fit:
    """It streams as little as lets it fit `room`; if nothing does, this is the smallest way."""
    if staging_room > 0 and device._conveyor.can_overlap:
        fit = _fewest_blocks(footprint, device, room, slots=2, staged=True)
        if fit.nbytes <= room and fit.streamed <= staging_room:
            return fit
    fit = _fewest_blocks(footprint, device, room, slots=1, staged=True)
    return fit if fit.streamed <= staging_room else _fewest_blocks(footprint, device, room, slots=1, staged=False)


def _fewest_blocks(footprint: Footprint, device: Device, room: int, slots: int, staged: bool) -> Fit:
    """Blocks join in an order that keeps them evenly spaced, so that those which stay hide the copying."""
    best = whole = resident(footprint, device)
    blocks = list(dict.fromkeys(frozenset(weight for weight, _ in block) for block in footprint.blocks))
    chosen = frozenset[int]()
    for _, block in sorted(enumerate(blocks), key=lambda pair: pair[0] * _GOLDEN % 1):
        if best.nbytes <= room:
            break
        chosen |= block
        slot = max(sum(aligned(size) for key, size in each.items() if key[0] in chosen) for each in footprint.blocks)
        staying = {key: size for key, size in whole.resident.items() if key[0] not in chosen}
        fit = Fit(staying, footprint, Streaming(chosen, slots, slot, staged), slots * device._allocator.rounded(slot))
        best = min(best, fit, key=lambda each: each.nbytes)
    return best
