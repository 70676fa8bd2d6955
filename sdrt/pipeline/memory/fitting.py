"""Choosing which of a function's blocks to stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sdrt.kernels.formats import aligned
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.store import Key
from sdrt.runtime.devices.streaming import Streaming
from sdrt.runtime.footprint import Block, Footprint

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
    sizes = {key: device.allocator.rounded(size) for key, size in footprint.weights.items()}
    return Fit(sizes, footprint, Streaming(), 0)


def streamed(footprint: Footprint, device: Device, room: int, staging_room: int) -> Fit:
    """It streams as little as lets it fit `room`; if nothing does, this is the smallest way."""
    if staging_room > 0 and device.streamer.can_overlap:
        fit = _fewest_blocks(footprint, device, room, slots=2, staged=True)
        if fit.nbytes <= room and fit.streamed <= staging_room:
            return fit
    fit = _fewest_blocks(footprint, device, room, slots=1, staged=True)
    return fit if fit.streamed <= staging_room else _fewest_blocks(footprint, device, room, slots=1, staged=False)


def _fewest_blocks(footprint: Footprint, device: Device, room: int, slots: int, staged: bool) -> Fit:
    best = whole = resident(footprint, device)
    chosen = frozenset[int]()
    for block in _in_order_of_streaming(footprint.blocks):
        if best.nbytes <= room:
            break
        chosen |= block
        slot = max(sum(aligned(size) for key, size in x.weights.items() if key[0] in chosen) for x in footprint.blocks)
        staying = {key: size for key, size in whole.resident.items() if key[0] not in chosen}
        fit = Fit(staying, footprint, Streaming(chosen, slots, slot, staged), slots * device.allocator.rounded(slot))
        best = min(best, fit, key=lambda each: each.nbytes)
    return best


def _in_order_of_streaming(blocks: Sequence[Block]) -> list[frozenset[int]]:
    """Their weights, in an order that hides the copying.

    Blocks with larger results compute longer for each weight, and go first. Equal ones stay evenly spaced, so that
    those which remain work during a copy. Tiny ones go last: they would take a slot's turn and save next to nothing.
    """
    distinct = {frozenset(weight for weight, _ in block.weights): block for block in blocks}
    tiny = max((block.nbytes for block in blocks), default=0) // 16
    ranks = {
        weights: (block.nbytes < tiny, -round(math.log2(block.values)), number * _GOLDEN % 1)
        for number, (weights, block) in enumerate(distinct.items())
    }
    return sorted(ranks, key=ranks.__getitem__)
