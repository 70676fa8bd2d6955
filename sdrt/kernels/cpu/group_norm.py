"""Group norm, with SiLU where one follows."""

import struct

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.narrow import in_bf16, narrow_first
from sdrt.kernels.cpu.native import library
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_CHUNK_PIXELS = 32  # their channels stay in the cache between the sum and the sum of squares


def _formats(match: Match) -> Formats:
    floats = shared.channels_last(match["x"].shape)
    return {"x": floats, 0: narrow_first(match, floats.order)}


@kernel("cpu.group_norm", shared.GROUP_NORM, priority=10, formats=_formats)
def group_norm(match: Match) -> CFunction:
    batch, channels = match["x"].shape[:2]
    pixels = match["x"].size // (batch * channels)
    chunks = -(-pixels // _CHUNK_PIXELS)
    record_bytes = 2 * channels * 4  # each chunk has one, and each sample one more
    match.scratch(batch * (chunks + 1) * record_bytes)

    attrs = match.attrs("group_norm")
    state = struct.pack(
        "7qd",  # `struct group_norm_params` in group_norm.cpp
        batch,
        pixels,
        channels,
        attrs["groups"],
        _CHUNK_PIXELS,
        match.has("silu"),
        *in_bf16(match, 0),
        attrs["eps"],
    )
    return CFunction(library.sdrt_group_norm, state)
