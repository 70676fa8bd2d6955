"""Choosing which of a function's blocks to stream, so that it fits a device's memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sdrt.kernels.formats import aligned
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.store import WeightKey
from sdrt.runtime.devices.streaming import StreamingConfig
from sdrt.runtime.footprint import Block, Footprint

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples, modulo 1, spread out evenly


@dataclass(frozen=True)
class Fit:
    """Which of a function's weights are resident on one device, and which are streamed."""

    resident: dict[WeightKey, int]  # the bytes of each
    footprint: Footprint
    streaming: StreamingConfig
    slot_bytes: int  # of all slots

    @property
    def streamed(self) -> int:
        """The bytes of the weights that are not resident."""
        return sum(size for key, size in self.footprint.weights.items() if key not in self.resident)

    @property
    def nbytes(self) -> int:
        """The bytes that the function needs on the device while it runs."""
        return sum(self.resident.values()) + self.slot_bytes + self.footprint.working


def resident(footprint: Footprint, device: Device) -> Fit:
    """Keep every weight on the device."""
    sizes = {key: device.allocator.rounded(size) for key, size in footprint.weights.items()}
    return Fit(sizes, footprint, StreamingConfig(), slot_bytes=0)


def streamed(footprint: Footprint, device: Device, room: int, staging_room: int) -> Fit:
    """Stream as little as lets a function fit in `room` bytes. If nothing does, take the least memory.

    `staging_room` is the host memory that staging buffers may take. From the fastest to the slowest:
    two slots with prefetching, one slot with staging buffers, one slot that is filled from the file.
    """
    if staging_room > 0 and device.streamer.can_prefetch:
        fit = _stream_fewest_blocks(footprint, device, room, slots=2, staged=True)
        if fit.nbytes <= room and fit.streamed <= staging_room:
            return fit
    fit = _stream_fewest_blocks(footprint, device, room, slots=1, staged=True)
    if fit.streamed <= staging_room:
        return fit
    return _stream_fewest_blocks(footprint, device, room, slots=1, staged=False)


def _stream_fewest_blocks(footprint: Footprint, device: Device, room: int, slots: int, staged: bool) -> Fit:
    """Stream one more block at a time until the function fits, and return the smallest fit seen."""
    all_resident = resident(footprint, device)
    resident_bytes: Counter[int] = Counter()  # by a weight's id
    for (weight_id, _), size in all_resident.resident.items():
        resident_bytes[weight_id] += size
    places = defaultdict(list)  # likewise: the number of each block that has it, and its bytes in a slot
    for number, block in enumerate(footprint.blocks):
        for (weight_id, _), size in block.weights.items():
            places[weight_id].append((number, aligned(size)))

    other_bytes = least_bytes = all_resident.nbytes
    bytes_in_slot = [0] * len(footprint.blocks)
    streamed_ids: frozenset[int] = frozenset()
    best = StreamingConfig()
    for weight_ids in streaming_order(footprint.blocks):
        if least_bytes <= room:
            break
        for weight_id in weight_ids - streamed_ids:
            other_bytes -= resident_bytes[weight_id]
            for number, size in places[weight_id]:
                bytes_in_slot[number] += size
        streamed_ids |= weight_ids
        nbytes = other_bytes + slots * device.allocator.rounded(max(bytes_in_slot))
        if nbytes < least_bytes:
            least_bytes = nbytes
            best = StreamingConfig(streamed_ids, slots, max(bytes_in_slot), staged)
    kept = {key: size for key, size in all_resident.resident.items() if key[0] not in best.weights}
    return Fit(kept, footprint, best, best.slots * device.allocator.rounded(best.slot_bytes))


class _Rank(NamedTuple):
    """Sorts the blocks that are best to stream first."""

    is_tiny: bool  # such a block would take a slot's turn and save next to nothing
    brevity: int  # a block with larger results computes longer for each weight, which hides a copy
    spacing: float  # equal blocks stay evenly spaced, so that resident ones work during a copy


def streaming_order(blocks: Sequence[Block]) -> list[frozenset[int]]:
    """List the ids of each block's weights, in an order of streaming that hides the copying."""
    distinct: dict[frozenset[int], Block] = {}
    for block in blocks:
        weight_ids = frozenset(weight_id for weight_id, _ in block.weights)
        distinct[weight_ids] = block

    largest = max((block.nbytes for block in blocks), default=0)
    ranks = {}
    for number, (weight_ids, block) in enumerate(distinct.items()):
        ranks[weight_ids] = _Rank(
            is_tiny=block.nbytes < largest // 16,
            brevity=-round(math.log2(block.result_elements)),
            spacing=number * _GOLDEN_RATIO % 1,
        )
    return sorted(ranks, key=lambda weight_ids: ranks[weight_ids])
