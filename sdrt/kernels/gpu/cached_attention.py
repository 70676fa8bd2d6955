"""Attention over a cache whose length is known only at run time.

The grid is fixed, so a capture serves every length: each split of the keys finds its own share of the rows in use.
"""

import functools

import triton
import triton.language as tl

from sdrt.kernels.gpu import attention_kernels, common
from sdrt.kernels.gpu.attention import AttentionConfig, combining_launch
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate

_MAX_HEAD_SIZE = 256
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["tokens", "capacity"])
def attend_to_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    length: tl.tensor,
    out: tl.tensor,
    log_sum_exp: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program has BLOCK_M of the queries (grid axis 0) that share one head of keys (axis 1), and one split (axis 2).

    The last split has the new tokens. With `log_sum_exp`, it has only those, and each split writes its own result.
    """
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    queries = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_query = queries < tokens * HEADS_PER_KV
    token = tl.minimum(queries // HEADS_PER_KV, tokens - 1)
    rows = (token * KV_HEADS + kv_head) * HEADS_PER_KV + queries % HEADS_PER_KV
    d, e = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_E)
    d_mask, e_mask = (d < D)[:, None], (e < E)[None, :]
    query = tl.load(q + rows[:, None] * D + d[None, :], (d < D)[None, :], 0.0)
    key_offsets, value_offsets = kv_head * D + d[:, None], kv_head * E + e[None, :]
    strides = (KV_HEADS * D, KV_HEADS * E, 0)

    in_use = tl.minimum(tl.maximum(tl.load(length), 0), capacity)
    share = tl.cdiv(in_use, tl.maximum(splits - 1, 1) * BLOCK_N) * BLOCK_N
    state = (
        tl.full((BLOCK_M,), -3e38, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_E), tl.float32),
    )
    for start in range(split * share, tl.minimum(split * share + share, in_use), BLOCK_N):
        state = attention_kernels.softmax_step(
            state, query, keys + key_offsets, values + value_offsets, None, token, start, in_use, strides, scale, 1.0,
            d_mask, e_mask, CAP=None, CAUSAL=False, EDGE=True, D=D, BLOCK_N=BLOCK_N,
        )  # fmt: skip
    for start in tl.range(0, tl.where(split == splits - 1, tl.max(token) + 1, 0), BLOCK_N, num_stages=1):
        state = attention_kernels.softmax_step(
            state, query, k + key_offsets, v + value_offsets, None, token, start, tokens, strides, scale, 1.0,
            d_mask, e_mask, CAP=None, CAUSAL=True, EDGE=True, D=D, BLOCK_N=BLOCK_N,
        )  # fmt: skip

    rows += split * tokens * KV_HEADS * HEADS_PER_KV
    attention_kernels.store_result(state, out, log_sum_exp, rows * E, e, is_query, e_mask, E)


def _supports(match: Match) -> bool:
    head_size = max(match["q"].shape[-1], match["v"].shape[-1])
    return match.needs({f"heads of at most {_MAX_HEAD_SIZE}": head_size <= _MAX_HEAD_SIZE})


def _formats(match: Match) -> Formats:
    """Read the cache in its own type: converting it would read all its rows."""
    return {name: common.formats_of([match[name].dtype]) for name in ("keys", "values")}


def _launches(
    match: Match, config: AttentionConfig, grid: tuple[int, int, int], parts: Pointer | None, sums: Pointer | None
) -> list[TritonLaunch]:
    tokens, heads, head_size = match["q"].shape
    capacity, kv_heads, value_size = match["values"].shape
    attending = TritonLaunch(
        match,
        attend_to_cache,
        grid,
        *(match.pointer(name) for name in match.inputs),
        out=parts or match.pointer(0),
        log_sum_exp=sums,
        scale=match.attrs()["scale"],
        tokens=tokens,
        capacity=capacity,
        KV_HEADS=kv_heads,
        HEADS_PER_KV=heads // kv_heads,
        D=head_size,
        E=value_size,
        BLOCK_D=common.padded_size(head_size),
        BLOCK_E=common.padded_size(value_size),
        **config.launch_options(),
    )
    return [attending, combining_launch(match, parts, sums, grid[2])] if parts else [attending]


@common.gpu_kernel("cached_attention", "sdrt.cached_attention", supports=_supports, formats=_formats)
def cached_attention(match: Match) -> Autotuner:
    """Prepare the one variant, with as many splits as fill the card."""
    tokens, heads, head_size = match["q"].shape
    capacity, kv_heads, value_size = match["values"].shape
    config = AttentionConfig(16, 32 if max(head_size, value_size) <= 128 else 16, num_warps=4, num_stages=1)
    blocks = triton.cdiv(tokens * heads // kv_heads, config.block_m)
    splits_to_fill_card = 2 * match.device.processors // (blocks * kv_heads)
    splits = max(min(splits_to_fill_card, 1 + capacity // config.block_n, _MAX_SPLITS), 1)
    parts = sums = None
    if splits > 1:
        parts, sums = match.scratch(4 * splits * match.outputs[0].size), match.scratch(4 * splits * tokens * heads)
    make = functools.partial(_launches, match, config, (blocks, kv_heads, splits), parts, sums)
    return Autotuner(match, ("cached attention", head_size), [Candidate(str(config), make)])
