"""Flash attention with both products in BF16."""

import struct

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import attention
from sdrt.kernels.cpu.narrow import in_bf16, narrow_first, supports_bf16
from sdrt.kernels.cpu.native import tile_library
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_OPERANDS = ("q", "k", "v", 0)
_WIDEST_HEAD = 768  # `max_tiles` tiles of channels


def _supports(match: Match) -> bool:
    fits = max(match["q"].shape[-1], match["v"].shape[-1]) <= _WIDEST_HEAD
    needed = {f"heads of at most {_WIDEST_HEAD}": fits, "a positive scale": match.attrs()["scale"] > 0}
    return supports_bf16(match) and match.needs(needed)


def _formats(match: Match) -> Formats:
    return dict.fromkeys(_OPERANDS, narrow_first(match, shared.TOKENS_BEFORE_HEADS, None))


@kernel("cpu.tile_attention", "attention", priority=30, supports=_supports, formats=_formats)
def tile_attention(match: Match) -> CFunction:
    state = attention.state(match) + struct.pack("4q", *in_bf16(match, *_OPERANDS))  # `struct tile_attention_params`
    match.scratch(tile_library().sdrt_tile_attention_workspace(state, match.device.processors))
    return CFunction(tile_library().sdrt_tile_attention, state)
