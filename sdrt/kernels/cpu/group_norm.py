"""Group norm, with SiLU where one follows."""

import struct

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.match import Match
from sdrt.kernels.registry import kernel

_CHUNK = 32  # pixels; their channels stay in the cache between the sum and the sum of squares


@kernel(
    "cpu.group_norm",
    shared.GROUP_NORM,
    priority=10,
    formats=lambda match: dict.fromkeys(["x", 0], shared.channels_last(match["x"].shape)),
)
def group_norm(match: Match) -> CFunction:
    batch, channels = match["x"].shape[:2]
    pixels, attrs = match["x"].size // (batch * channels), match.attrs("group_norm")
    match.scratch(batch * (-(-pixels // _CHUNK) + 1) * 2 * channels * 4)
    state = struct.pack("6qd", batch, pixels, channels, attrs["groups"], _CHUNK, match.has("silu"), attrs["eps"])
    return CFunction(library.sdrt_group_norm, state)
