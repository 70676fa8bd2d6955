"""Attention with an online softmax, so that the scores never reach memory."""

import triton
import triton.language as tl

from sdrt.graph.dtypes import F32
from sdrt.kernels.formats import Format
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import either, multiply_add
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch

_TOKENS_BEFORE_HEADS = (0, 2, 1, 3)  # as a linear layer writes them
_MAX_HEAD_SIZE = 256


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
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
    GROUP: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BD: tl.constexpr,
    BE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program has BM queries of one head. D is the head size of q and k, and E that of v."""
    COMPUTE: tl.constexpr = q.dtype.element_ty
    tiles = tl.cdiv(queries, BM)
    first, pair = tl.program_id(0) % tiles * BM, tl.program_id(0) // tiles
    batch, head, rows = pair // heads, pair % heads, first + tl.arange(0, BM)
    d, e = tl.arange(0, BD), tl.arange(0, BE)
    q += batch * q_batch + head * q_head + rows[:, None] * q_token + d[None, :]
    k += batch * k_batch + head // GROUP * k_head + d[:, None]
    v += batch * v_batch + head // GROUP * v_head + e[None, :]
    query = tl.load(q, (rows < queries)[:, None] & (d < D)[None, :], 0.0)

    top = tl.full((BM,), -float("inf"), tl.float32)
    weight = tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, BE), tl.float32)
    end = tl.minimum(keys, first + BM) if CAUSAL else keys
    for start in range(0, end, BN):
        at = start + tl.arange(0, BN)
        key = tl.load(k + at[None, :] * k_token, (at < keys)[None, :] & (d < D)[:, None], 0.0)
        scores = multiply_add(query, key, tl.zeros((BM, BN), tl.float32), COMPUTE) * (scale * 1.4426950408889634)
        visible = (at < keys)[None, :]
        if mask is not None:
            where = batch * mask_batch + head * mask_head + rows[:, None] * mask_token + at[None, :] * mask_key
            added = tl.load(mask + where, visible & (rows < queries)[:, None], 0.0)
            scores += tl.maximum(added, -1e38) * 1.4426950408889634  # masks hold the most negative float too
        if CAUSAL:
            visible &= at[None, :] <= rows[:, None]
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        weight, top = weight * fade + tl.sum(p, 1), new_top
        value = tl.load(v + at[:, None] * v_token, (at < keys)[:, None] & (e < E)[None, :], 0.0)
        total = multiply_add(p, value, total * fade[:, None], COMPUTE)

    out += batch * out_batch + head * out_head + rows[:, None] * out_token + e[None, :]
    result = (total / weight[:, None]).to(out.dtype.element_ty)
    tl.store(out, result, (rows < queries)[:, None] & (e < E)[None, :])


def _formats(match: Match) -> Formats:
    compute = match.product_type("q", "k", "v")
    inputs = either([compute], _TOKENS_BEFORE_HEADS, None)
    return {
        "q": inputs,
        "k": inputs,
        "v": inputs,
        "mask": Format(F32),
        0: either([compute, F32], _TOKENS_BEFORE_HEADS, None),
    }


def _supports(match: Match) -> bool:
    sizes = match["q"].shape[-1], match["v"].shape[-1]
    return max(sizes) <= _MAX_HEAD_SIZE // (2 if match.product_type("q", "k", "v") is F32 else 1)


@common.gpu_kernel("attention", "attention", supports=_supports, formats=_formats)
def attention(match: Match) -> TritonLaunch:
    (batch, heads, queries, size), (_, shared, keys, value_size) = match["q"].shape, match["v"].shape
    shapes: dict[str | int, tuple[int, ...]] = {
        **{name: match[name].shape for name in "qkv"},
        0: match.outputs[0].shape,
    }
    strides = [stride for key, shape in shapes.items() for stride in match.format(key).strides(shape)[:3]]
    mask = (1,) * 4 if match.inputs["mask"] is None else match["mask"].shape
    strides += [stride * (length > 1) for stride, length in zip(Format().strides(mask), mask, strict=True)]
    padded = common.power_of_two(size), common.power_of_two(value_size)
    arguments = (
        *map(match.pointer, ("q", "k", "v", "mask")),
        match.pointer(0),
        *(match.attrs()["scale"], heads, queries, keys, *strides),
        *(heads // shared, size, value_size, *padded, match.attrs()["causal"]),
    )

    def programs(rows: int) -> int:
        return batch * heads * -(-queries // rows)

    def launch(tile: tuple[int, int, int, int]) -> TritonLaunch:
        rows, columns, warps, stages = tile
        return TritonLaunch(
            match, attend, [programs(rows)], *arguments, rows, columns, num_warps=warps, num_stages=stages
        )

    tiles = [(32, 32, 4, 2), (16, 32, 4, 1), (16, 16, 4, 1)]
    if match.format("q").dtype is not F32:
        large = [(128, 64, 8, 3), (64, 64, 4, 3)] if max(padded) <= 128 else [(64, 32, 8, 2)]
        tiles = [*(tile for tile in large if programs(tile[0]) >= match.device.processors), (16, 64, 4, 2), *tiles[1:]]
    return common.first_that_fits(tiles, launch)
