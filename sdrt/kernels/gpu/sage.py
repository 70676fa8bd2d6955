"""SageAttention (Zhang and others, 2024 and 2025): q and k in INT8, and from mode 2 on, p and v in FP8.

It is lossy, and runs only when asked for. The keys' mean over tokens, which softmax ignores, is taken out first.
Each query has a scale. Keys share one for each tile, as a scale for each key would cost more than INT8 saves.
"""

import functools
from typing import Any

import triton
import triton.language as tl

from sdrt.graph.dtypes import F16, F32
from sdrt.kernels.gpu import attention, common, matrices
from sdrt.kernels.match import Match
from sdrt.kernels.shared_patterns import token_strides
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate, Race, size_class

_BLOCK = 128  # tokens that are quantised together; the copies are padded to a multiple
_CHUNKS = 16  # of the tokens, for statistics
_LARGEST_VALUE = {"sage1": 1024.0, "sage2": 448.0, "sage2++": 2.25}  # 448 * 2.25 * 64 keys fits in F16
_TILES = {  # queries, keys, warps and stages
    "sage1": [(64, 64, 4, 3), (128, 128, 8, 3)],
    "sage2": [(64, 128, 4, 3), (64, 64, 4, 3)],
    "sage2++": [(64, 64, 4, 3), (128, 64, 8, 3)],
}
_DESCRIPTOR_BYTES = 2 * 128  # for each program


@triton.jit(do_not_specialize=["heads", "keys"])
def measure(
    k: tl.tensor,
    v: tl.tensor,
    facts: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_token: tl.tensor,
    v_batch: tl.tensor,
    v_head: tl.tensor,
    v_token: tl.tensor,
    D: tl.constexpr,
) -> None:
    """For one chunk of one head, each channel's sum of k and largest |v|."""
    pair, d = tl.program_id(0), tl.arange(0, D)
    k += pair // heads * k_batch + pair % heads * k_head + d[None, :]
    v += pair // heads * v_batch + pair % heads * v_head + d[None, :]
    sums, largest = tl.zeros((32, D), tl.float32), tl.zeros((32, D), tl.float32)
    for start in range(tl.program_id(1) * 32, keys, 32 * tl.num_programs(1)):
        at = (start + tl.arange(0, 32))[:, None]
        sums += tl.load(k + at * k_token, at < keys, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(tl.load(v + at * v_token, at < keys, 0.0).to(tl.float32)))
    facts += (pair * tl.num_programs(1) + tl.program_id(1)) * 2 * D + d
    tl.store(facts, tl.sum(sums, 0))
    tl.store(facts + D, tl.max(largest, 0))


@triton.jit
def _to_int8(x: tl.tensor, GROUP: tl.constexpr) -> Any:
    """The codes, and for each row the scale of its GROUP of rows."""
    sizes = tl.reshape(tl.max(tl.abs(x), 1), (x.shape[0] // GROUP, GROUP))
    scales = tl.reshape(tl.broadcast_to(tl.max(sizes, 1, keep_dims=True), sizes.shape), (x.shape[0],)) / 127 + 1e-30
    return (x * (1 / scales)[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), scales


@triton.jit
def _channel_facts(facts: tl.tensor, pair: tl.tensor, D: tl.constexpr, CHUNKS: tl.constexpr) -> Any:
    at = facts + (pair * CHUNKS + tl.arange(0, CHUNKS))[:, None] * 2 * D + tl.arange(0, D)[None, :]
    return tl.sum(tl.load(at), 0), tl.max(tl.load(at + D), 0) + 1e-30


@triton.jit
def _in_operand_order(x: tl.tensor) -> Any:
    """Of 16 columns, a thread gets two pairs from a product and gives a run of four to an 8-bit one.

    With the keys stored in the inverse order, each thread's weights stay in its registers between the two.
    """
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _place_of(token: tl.tensor) -> Any:
    """Where a key is stored, so that `_in_operand_order` brings its score back to the token's own column."""
    return token & -15 | (token & 2) << 2 | (token & 12) >> 1


@triton.jit(do_not_specialize=["heads", "keys"])
def quantise(
    k: tl.tensor,
    v: tl.tensor,
    facts: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    padded: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_token: tl.tensor,
    v_batch: tl.tensor,
    v_head: tl.tensor,
    v_token: tl.tensor,
    D: tl.constexpr,
    LARGEST: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """v is written with tokens innermost, which is how FP8 instructions read it."""
    pair, tokens, d = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)[None, :]
    sums, largest = _channel_facts(facts, pair, D, CHUNKS)
    at, inside = tokens[:, None], (tokens < keys)[:, None]
    key = tl.load(k + pair // heads * k_batch + pair % heads * k_head + at * k_token + d, inside).to(tl.float32)
    codes, scales = _to_int8(tl.where(inside, key - (sums / keys)[None, :], 0.0), GROUP)
    place = at if v_codes.dtype.element_ty == tl.float16 else _place_of(at)
    tl.store(k_codes + (pair * padded + place) * D + d, codes)
    tl.store(k_scales + pair * padded + tokens, scales)
    value = tl.load(v + pair // heads * v_batch + pair % heads * v_head + at * v_token + d, inside, 0.0).to(tl.float32)
    tl.store(
        v_codes + (pair * D + d) * padded + at, (value * (LARGEST / largest)[None, :]).to(v_codes.dtype.element_ty)
    )


@triton.jit
def _step(
    state: tl.tuple,
    query: tl.tensor,
    row_scales: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    v: tl.tensor,
    start: tl.tensor,
    keys: tl.tensor,
    padded: tl.tensor,
    NARROW_SUMS: tl.constexpr,
    EDGE: tl.constexpr,
    TMA: tl.constexpr,
    BN: tl.constexpr,
) -> Any:
    top, weight, total = state
    key = matrices.fetch(k, start, 0, padded, query.shape[1], BN, query.shape[1], TMA, True, None)
    value = matrices.fetch(v, 0, start, query.shape[1], padded, query.shape[1], BN, TMA, True, None).T
    scores, row_scales = tl.dot(query, key.T, out_dtype=tl.int32), row_scales * tl.load(k_scales + start)
    if value.dtype != tl.float16:
        scores = _in_operand_order(scores)
    if EDGE:
        scores = tl.where((start + tl.arange(0, BN) < keys)[None, :], scores, -(2**30))
    new_top = tl.maximum(top, tl.max(scores, 1).to(tl.float32) * row_scales)
    p = tl.exp2(scores.to(tl.float32) * row_scales[:, None] - (new_top - 8.8)[:, None])  # up to 446, for FP8's range
    if EDGE:
        p = tl.where((start + tl.arange(0, BN) < keys)[None, :], p, 0.0)
    fade = tl.exp2(top - new_top)
    if NARROW_SUMS:
        total = total * fade[:, None] + tl.dot(p.to(value.dtype), value, out_dtype=tl.float16).to(tl.float32)
    else:
        total = tl.dot(p.to(value.dtype), value, total * fade[:, None])
    return new_top, weight * fade + tl.sum(p, 1), total


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def attend(
    q: tl.tensor,
    facts: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    padded: tl.tensor,
    q_batch: tl.tensor,
    q_head: tl.tensor,
    q_token: tl.tensor,
    out_batch: tl.tensor,
    out_head: tl.tensor,
    out_token: tl.tensor,
    SHARING: tl.constexpr,
    NARROW_SUMS: tl.constexpr,
    D: tl.constexpr,
    LARGEST: tl.constexpr,
    CHUNKS: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program has BM queries of one head, and quantises them itself."""
    count = tl.cdiv(queries, BM)
    rows, pair, d = tl.program_id(0) % count * BM + tl.arange(0, BM), tl.program_id(0) // count, tl.arange(0, D)
    batch, head, shared, inside = pair // heads, pair % heads, pair // SHARING, (rows < queries)[:, None]
    wide = tl.load(q + batch * q_batch + head * q_head + rows[:, None] * q_token + d[None, :], inside, 0.0)
    query, row_scales = _to_int8(wide.to(tl.float32), 1)
    row_scales *= scale * 1.4426950408889634
    k, k_scales, v = k + shared * padded * D, k_scales + shared * padded, v + shared * padded * D
    k, v = matrices.opened(k, padded, D, BN, D, TMA), matrices.opened(v, D, padded, D, BN, TMA)
    state = (tl.full((BM,), -3e38, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32))
    for start in range(0, keys // BN * BN, BN):
        state = _step(state, query, row_scales, k, k_scales, v, start, keys, padded, NARROW_SUMS, False, TMA, BN)
    if keys % BN:
        state = _step(
            state, query, row_scales, k, k_scales, v, keys // BN * BN, keys, padded, NARROW_SUMS, True, TMA, BN
        )
    _, weight, total = state
    result = total * (_channel_facts(facts, shared, D, CHUNKS)[1] / LARGEST)[None, :] / weight[:, None]
    out += batch * out_batch + head * out_head + rows[:, None] * out_token + d[None, :]
    tl.store(out, result.to(out.dtype.element_ty), inside)


def _mode(match: Match) -> str:
    """`sage` is the best that the card has. F16 sums pay except on sm_90."""
    best = (
        "sage1"
        if common.capability(match.device) < 89
        else "sage2"
        if common.capability(match.device) == 90
        else "sage2++"
    )
    return best if match.attention == "sage" else match.attention


def _supports(match: Match) -> bool:
    has_mode = _mode(match) == "sage1" or (_mode(match) in _LARGEST_VALUE and common.capability(match.device) >= 89)
    plain = match.inputs["mask"] is None and not match.attrs()["causal"]
    return (
        has_mode and plain and match["q"].shape[-1] == match["v"].shape[-1] in (64, 128) and match.attrs()["scale"] > 0
    )


@common.gpu_kernel(
    "sage_attention", "attention", kinds=["cuda"], priority=20, supports=_supports, formats=attention.formats
)
def sage(match: Match) -> Race:
    (batch, heads, queries, size), (_, shared, keys, _), mode = match["q"].shape, match["k"].shape, _mode(match)
    pairs, padded, value_type = (
        batch * shared,
        triton.cdiv(keys, _BLOCK) * _BLOCK,
        F16 if mode == "sage1" else "f8_e4m3",
    )
    facts = match.scratch(pairs * _CHUNKS * 2 * size * 4)
    copies = (
        match.scratch(pairs * padded * size, "i8"),
        match.scratch(pairs * padded * 4, F32),
        match.scratch(pairs * padded * size * (1 + (mode == "sage1")), value_type),
    )
    copy_engine = common.capability(match.device) == 90
    descriptors = match.scratch(_DESCRIPTOR_BYTES * batch * heads * triton.cdiv(queries, 64))
    sources, strides = (match.pointer("k"), match.pointer("v"), facts), token_strides(match, "k", "v")
    constants, sizes = (size, _LARGEST_VALUE[mode], _CHUNKS), (shared, keys, padded, *strides)
    operands = (match.pointer("q"), facts, *copies, match.pointer(0), match.attrs()["scale"])
    layout = (heads, queries, keys, padded, *token_strides(match, "q", 0), heads // shared, mode == "sage2++")

    def launches(height: int, width: int, warps: int, stages: int) -> list[TritonLaunch]:
        grids = (pairs, _CHUNKS), (pairs, padded // _BLOCK), (batch * heads * triton.cdiv(queries, height),)
        group = _BLOCK if mode == "sage1" else width
        return [
            TritonLaunch(match, measure, grids[0], *sources, shared, keys, *strides, size),
            TritonLaunch(match, quantise, grids[1], *sources, *copies, *sizes, *constants, group, _BLOCK, num_warps=8),
            TritonLaunch(
                match,
                attend,
                grids[2],
                *operands,
                *layout,
                *constants,
                copy_engine,
                height,
                width,
                num_warps=warps,
                num_stages=stages,
                scratch=descriptors,
            ),
        ]

    candidates = [Candidate("{}x{}/{}w{}s".format(*tile), functools.partial(launches, *tile)) for tile in _TILES[mode]]
    return Race(match, (mode, *map(size_class, (batch * heads, queries, keys)), size), candidates, tolerance=0.1)
