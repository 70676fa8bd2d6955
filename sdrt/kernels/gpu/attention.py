"""Attention with an online softmax, so that the scores never reach memory."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sdrt.graph.dtypes import F32
from sdrt.kernels.gpu import common, cudnn, tiles
from sdrt.kernels.gpu.common import either, multiply_add
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.registry import Formats
from sdrt.kernels.shared_patterns import TOKENS_BEFORE_HEADS, mask_strides, shape_of, token_strides
from sdrt.kernels.triton_launch import TritonLaunch, wave_size
from sdrt.kernels.tuner import Candidate, Race, size_class

_MAX_HEAD_SIZE = 512
_MAX_VALUES = 256  # of a head that one program sums; the scores of a wider one are computed for each share
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _step(
    state: tl.tuple,
    query: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    sizes: tl.tuple,
    scale: tl.tensor,
    slope: tl.tensor,
    k_inside: tl.tensor,
    v_inside: tl.tensor,
    CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    EDGE: tl.constexpr,
    BN: tl.constexpr,
) -> Any:
    """Takes in BN more keys. At an EDGE some may be past the end, or hidden. Scores are in powers of two."""
    top, weight, total = state
    keys, k_token, v_token, mask_key = sizes
    at = start + tl.arange(0, BN)
    key = tl.load(k + at[None, :] * k_token, k_inside & (at < keys)[None, :] if EDGE else k_inside, 0.0)
    scores = multiply_add(query, key, tl.zeros((rows.shape[0], BN), tl.float32), query.dtype)
    if EDGE or CAP is not None or mask is not None:
        scores = scores * scale if CAP is None else CAP * tiles.tanh(scores * (scale / CAP), False)
        if mask is None:
            scores *= _LOG2_E
        else:  # it may hold the most negative float, or infinity
            bias = tl.load(mask + at[None, :] * mask_key, (at < keys)[None, :], 0.0)
            # Clamping last keeps the product from fusing with the subtraction below, where it would not cancel.
            scores = tl.maximum((scores + slope * bias) * _LOG2_E, -1e38, tl.PropagateNan.ALL)
            scores = tl.where(bias == -float("inf"), bias, scores)
        if EDGE:
            scores = tl.where(
                (at < keys)[None, :] & (at[None, :] <= rows[:, None] if CAUSAL else True), scores, -float("inf")
            )
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new_top[:, None])
    else:
        new_top = tl.maximum(top, tl.max(scores, 1) * (scale * _LOG2_E))
        p = tl.exp2(scores * (scale * _LOG2_E) - new_top[:, None])
    fade = tl.exp2(top - new_top)
    value = tl.load(v + at[:, None] * v_token, v_inside & (at < keys)[:, None] if EDGE else v_inside, 0.0)
    return new_top, weight * fade + tl.sum(p, 1), multiply_add(p, value, total * fade[:, None], query.dtype)


@triton.jit(do_not_specialize=["heads", "queries", "keys", "share"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    logs: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    share: tl.tensor,
    q_batch: tl.tensor,
    q_head: tl.tensor,
    q_token: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_token: tl.tensor,
    v_batch: tl.tensor,
    v_head: tl.tensor,
    v_token: tl.tensor,
    out_batch: tl.tensor,
    out_head: tl.tensor,
    out_token: tl.tensor,
    mask_batch: tl.tensor,
    mask_head: tl.tensor,
    mask_token: tl.tensor,
    mask_key: tl.tensor,
    out_size: tl.tensor,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BD: tl.constexpr,
    BE: tl.constexpr,
    CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program has BM queries of one head, BE channels of its values, and a `share` of the keys.

    D is the head size of q and k, and E that of v. With `logs`, each share writes a result of its own, and there the
    logarithm of its weight. A query that sees no key has no weight, and gives zeros.
    """
    count = tl.cdiv(queries, BM)
    first, pair, part = tl.program_id(0) % count * BM, tl.program_id(0) // count, tl.program_id(2)
    batch, head, rows = pair // heads, pair % heads, first + tl.arange(0, BM)
    d, e, kept = tl.arange(0, BD), tl.program_id(1) * BE + tl.arange(0, BE), tl.minimum(rows, queries - 1)
    q += batch * q_batch + head * q_head + kept[:, None] * q_token + d[None, :]
    k += batch * k_batch + head // GROUP * k_head + d[:, None]
    v += batch * v_batch + head // GROUP * v_head + e[None, :]
    if mask is not None:
        mask += batch * mask_batch + head * mask_head + kept[:, None] * mask_token
    k_inside = tl.full((BD, 1), True, tl.int1) if D == BD else (d < D)[:, None]
    v_inside = tl.full((1, BE), True, tl.int1) if E % BE == 0 else (e < E)[None, :]
    query, slope = tl.load(q, (d < D)[None, :], 0.0), 1.0 if slopes is None else tl.load(slopes + head)

    top, weight = tl.full((BM,), -3e38, tl.float32), tl.zeros((BM,), tl.float32)
    if sinks is not None:
        top = tl.where(part == 0, tl.maximum(top, tl.load(sinks + head) * _LOG2_E), top)
        weight += tl.where(part == 0, 1.0, 0.0)
    state, sizes = (top, weight, tl.zeros((BM, BE), tl.float32)), (keys, k_token, v_token, mask_key)
    begin = part * share
    end = tl.minimum(begin + share, tl.minimum(keys, first + BM) if CAUSAL else keys)
    edge = tl.maximum((tl.minimum(end, first) if CAUSAL else end) // BN * BN, begin)
    for start in range(begin, edge, BN):
        state = _step(
            state, query, k, v, mask, rows, start, sizes, scale, slope, k_inside, v_inside, CAP, CAUSAL, False, BN
        )
    for start in tl.range(edge, end, BN, num_stages=1):
        state = _step(
            state, query, k, v, mask, rows, start, sizes, scale, slope, k_inside, v_inside, CAP, CAUSAL, True, BN
        )

    top, weight, total = state
    starts = part * out_size + batch * out_batch + head * out_head + rows * out_token
    result = (total / tl.where(weight == 0, 1.0, weight)[:, None]).to(out.dtype.element_ty)
    tl.store(out + starts[:, None] + e[None, :], result, (rows < queries)[:, None] & v_inside)
    if logs is not None:
        tl.store(logs + starts // E, top + tl.log2(weight), rows < queries)


@triton.jit(do_not_specialize=["count"])
def combine(
    parts: tl.tensor,
    logs: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    E: tl.constexpr,
    BE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A program has one query of one head."""
    places, e = tl.arange(0, PARTS) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, BE)
    present = tl.arange(0, PARTS) < count
    sizes = tl.load(logs + places, present, -float("inf"))
    weights = tl.exp2(sizes - tl.maximum(tl.max(sizes), -3e38))
    values = tl.load(parts + places[:, None] * E + e[None, :], present[:, None] & (e < E)[None, :], 0.0)
    weight = tl.sum(weights)
    result = tl.sum(values * weights[:, None], 0) / tl.where(weight == 0, 1.0, weight)
    tl.store(out + tl.program_id(0) * E + e, result.to(out.dtype.element_ty), e < E)


def formats(match: Match) -> Formats:
    compute = match.product_type("q", "k", "v")
    return {
        **dict.fromkeys("qkv", either([compute], TOKENS_BEFORE_HEADS, None)),
        0: either([compute, F32], TOKENS_BEFORE_HEADS, None),
    }


class _Tile(NamedTuple):
    BM: int
    BN: int
    num_warps: int
    num_stages: int


# By the threads of a wave. The first is for heads of up to 128.
_AMD_TILES = {
    32: [_Tile(128, 32, 8, 1), _Tile(64, 32, 4, 1), _Tile(32, 16, 2, 1)],
    64: [_Tile(128, 64, 4, 1), _Tile(64, 32, 4, 1), _Tile(32, 16, 2, 1)],
}


class _Attention:
    def __init__(self, match: Match) -> None:
        self.match, self.attrs = match, match.attrs()
        (self.batch, self.heads, self.queries, self.size), (_, self.shared, self.keys, self.value_size) = (
            match[x].shape for x in "qv"
        )
        self.padded = common.power_of_two(self.size), min(common.power_of_two(self.value_size), _MAX_VALUES)

    def programs(self, tile: _Tile) -> int:
        return self.batch * self.heads * triton.cdiv(self.queries, tile.BM)

    def by_triton(self, tile: _Tile, splits: int = 1, parts: Any = None, logs: Any = None) -> list[TritonLaunch]:
        match, out = self.match, self.match.outputs[0]
        share = triton.cdiv(self.keys, splits * tile.BN) * tile.BN
        grid = self.programs(tile), triton.cdiv(self.value_size, self.padded[1]), triton.cdiv(self.keys, share)
        arguments = (
            *(*map(match.pointer, ("q", "k", "v", "mask", "slopes", "sinks")), parts or match.pointer(0), logs),
            *(self.attrs["scale"], self.heads, self.queries, self.keys, share, *token_strides(match, "q", "k", "v", 0)),
            *(*mask_strides(match), out.size, self.heads // self.shared, self.size, self.value_size, *self.padded),
            *(self.attrs.get("cap"), self.attrs["causal"]),
        )
        steps = [TritonLaunch(match, attend, grid, *arguments, **tile._asdict())]
        if parts:
            sizes = (grid[2], self.value_size, triton.next_power_of_2(self.value_size), triton.next_power_of_2(grid[2]))
            steps.append(
                TritonLaunch(match, combine, [out.size // self.value_size], parts, logs, match.pointer(0), *sizes)
            )
        return steps

    def by_cudnn(self, workspace: Any) -> list[cudnn.Run]:
        operands = [
            (
                self.match.pointer(x),
                cudnn.Operand(shape_of(self.match, x), (*token_strides(self.match, x), 1), self.match.format(x).dtype),
            )
            for x in ("q", "k", "v", 0)
        ]
        return [cudnn.Run(cudnn.attention, operands, workspace, self.attrs["scale"], self.attrs["causal"])]

    def tiles(self) -> list[_Tile]:
        device, value_bytes = self.match.device, self.match.format("q").dtype.block_bytes
        if value_bytes == 4:
            large = []
        elif device.kind == "rocm":
            large = _AMD_TILES[wave_size(device.architecture)][self.padded[0] > 128 :]
        elif self.padded[0] > 128:
            large = [_Tile(64, 64, 8, 2), _Tile(64, 32, 8, 2)]
        else:
            large = [_Tile(128, 128, 8, 3), _Tile(128, 64, 8, 3), _Tile(64, 64, 4, 3)]
        busy = [tile for tile in large if self.programs(tile) >= device.processors / 2 and tile.BN < 2 * self.keys]
        small = [_Tile(16, 64, 4, 2), _Tile(32, 32, 4, 2), _Tile(16, 32, 4, 1), _Tile(16, 16, 4, 1)]

        def fits(tile: _Tile) -> bool:
            held = tile.BM * self.padded[0] + tile.num_stages * tile.BN * sum(self.padded)
            return held * value_bytes * (3 if value_bytes == 4 else 1) <= device.shared_memory

        return [*filter(fits, busy)] or [*filter(fits, small)][:2] or small[-1:]

    def candidates(self) -> Iterator[Candidate]:
        match, tiles = self.match, self.tiles()
        plain = (
            not any(match.inputs[name] is not None for name in ("mask", "slopes", "sinks")) and "cap" not in self.attrs
        )
        splits = min(match.device.processors // self.programs(tiles[0]), self.keys // 256, 64)
        if splits > 1 and not self.attrs["causal"]:
            size = 4 * splits * match.outputs[0].size
            rooms = match.scratch(size), match.scratch(size // self.value_size)
            yield Candidate("keys in parts", functools.partial(self.by_triton, tiles[0], splits, *rooms))
        for tile in tiles:
            yield Candidate("{}x{}/{}w{}s".format(*tile), functools.partial(self.by_triton, tile))
        suits = self.size == self.value_size <= 256 and self.size % 8 == 0 and min(self.queries, self.keys) >= 256
        if (
            plain
            and suits
            and match.format(0).dtype is match.format("q").dtype is not F32
            and cudnn.available(match.device)
        ):
            yield Candidate("cuDNN", functools.partial(self.by_cudnn, match.scratch(cudnn.WORKSPACE)))


def _supports(match: Match) -> bool:
    sizes = match["q"].shape[-1], match["v"].shape[-1]
    fits = max(sizes) <= _MAX_HEAD_SIZE // (4 if match.product_type("q", "k", "v") is F32 else 1)
    return fits and match.attrs()["scale"] > 0


_PATTERN = Pattern("attention", "q", "k", "v", "mask", "slopes", "sinks", takes=["cap"])


@common.gpu_kernel("attention", _PATTERN, supports=_supports, formats=formats)
def attention(match: Match) -> Race:
    a = _Attention(match)
    sizes = (*map(size_class, (a.batch * a.heads, a.queries, a.keys)), a.size, a.value_size, a.attrs["causal"])
    return Race(match, ("attention", *sizes), list(a.candidates()))
