"""Flash attention, for any head size, with grouped queries and masks."""

import struct

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.formats import Format
from sdrt.kernels.match import Match
from sdrt.kernels.registry import kernel

_PARAMS = "24qd"  # `struct attention_params` in attention.h
_EITHER_ORDER = [Format("f32", shared.TOKENS_BEFORE_HEADS), Format()]


def state(match: Match) -> bytes:
    batch, heads, queries, head_size = match["q"].shape
    _, kv_heads, keys, value_size = match["v"].shape
    attrs = match.attrs()
    return struct.pack(
        _PARAMS,
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        head_size,
        value_size,
        attrs["causal"],
        *shared.token_strides(match, "q", "k", "v", 0),
        *shared.mask_strides(match),
        attrs["scale"],
    )


@kernel("cpu.attention", "attention", priority=10, formats=dict.fromkeys(["q", "k", "v", 0], _EITHER_ORDER))
def attention(match: Match) -> CFunction:
    params = state(match)
    match.scratch(library.sdrt_attention_workspace(params, match.device.processors))
    return CFunction(library.sdrt_attention, params)


@kernel("cpu.cached_attention", "sdrt.cached_attention", priority=10)
def cached_attention(match: Match) -> CFunction:
    queries, heads, head_size = match["q"].shape
    capacity, kv_heads, value_size = match["values"].shape
    sizes = (1, heads, kv_heads, queries, capacity + queries, head_size, value_size, True)
    shapes = [tensor.shape for tensor in (match["q"], match["k"], match["v"], match.outputs[0])]
    strides = [stride for _, count, size in shapes for stride in (0, size, count * size)]
    params = struct.pack(_PARAMS, *sizes, *strides, 0, 0, 0, 0, match.attrs()["scale"])  # with no mask
    match.scratch(library.sdrt_attention_workspace(params, match.device.processors))
    return CFunction(library.sdrt_cached_attention, params)
