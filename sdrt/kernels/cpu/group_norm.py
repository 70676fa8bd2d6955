"""Group norm, with SiLU where one follows."""

import struct

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.match import Match
from sdrt.kernels.registry import kernel

_CHUNK_PIXELS = 32  # their channels stay in the cache between the sum and the sum of squares


@kernel(
    "cpu.group_norm",
    shared.GROUP_NORM,
    priority=10,
    formats=lambda match: dict.fromkeys(["x", 0], shared.channels_last(match["x"].shape)),
)
def group_norm(match: Match) -> CFunction:
    batch, channels = match["x"].shape[:2]
    pixels = match["x"].size // (batch * channels)
    chunks = -(-pixels // _CHUNK_PIXELS)
    record_bytes = 2 * channels * 4  # each chunk has one, and each sample one more
    match.scratch(batch * (chunks + 1) * record_bytes)

    attrs = match.attrs("group_norm")
    state = struct.pack(
        "6qd",  # `struct group_norm_params` in group_norm.cpp
        batch,
        pixels,
        channels,
        attrs["groups"],
        _CHUNK_PIXELS,
        match.has("silu"),
        attrs["eps"],
    )
    return CFunction(library.sdrt_group_norm, state)
