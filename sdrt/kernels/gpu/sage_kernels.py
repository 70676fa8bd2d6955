"""The Triton kernels of SageAttention, in the order that they run: `kv_statistics`, `quantise_kv` and `attend`.

D is the head size. The quantised copies of k and v are padded to `padded_keys` tokens.
"""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu import mainloop
from sdrt.kernels.gpu.common import LOG2_E, ROUNDING_OFFSET


@triton.jit(do_not_specialize=["heads", "keys"])
def kv_statistics(
    k: tl.tensor,
    v: tl.tensor,
    stats: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    k_batch_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Write each channel's sum of k and largest |v|, over one chunk of one head's tokens.

    The grid is (samples * heads, chunks), and the chunks take 32 tokens each in turn. `stats` is
    (*grid, 2, D).
    """
    batch_head = tl.program_id(0)
    d = tl.arange(0, D)
    k += batch_head // heads * k_batch_stride + batch_head % heads * k_head_stride + d[None, :]
    v += batch_head // heads * v_batch_stride + batch_head % heads * v_head_stride + d[None, :]
    k_sum = tl.zeros((32, D), tl.float32)
    v_max = tl.zeros((32, D), tl.float32)
    for start in range(tl.program_id(1) * 32, keys, 32 * tl.num_programs(1)):
        tokens = (start + tl.arange(0, 32))[:, None]
        k_sum += tl.load(k + tokens * k_token_stride, tokens < keys, 0.0).to(tl.float32)
        value = tl.load(v + tokens * v_token_stride, tokens < keys, 0.0).to(tl.float32)
        v_max = tl.maximum(v_max, tl.abs(value))
    stats += (batch_head * tl.num_programs(1) + tl.program_id(1)) * 2 * D + d
    tl.store(stats, tl.sum(k_sum, 0))
    tl.store(stats + D, tl.max(v_max, 0))


@triton.jit
def _load_statistics(
    stats: tl.tensor,
    batch_head: tl.tensor,
    D: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> Any:
    """Merge a head's chunks into each channel's sum of k and largest |v|."""
    ptrs = stats + (batch_head * CHUNKS + tl.arange(0, CHUNKS))[:, None] * 2 * D + tl.arange(0, D)[None, :]
    k_sum = tl.sum(tl.load(ptrs), 0)
    v_max = tl.max(tl.load(ptrs + D), 0) + 1e-30
    return k_sum, v_max


@triton.jit
def _to_int8(x: tl.tensor, GROUP: tl.constexpr) -> Any:
    """Quantise a tile with one scale for each GROUP of rows.

    Returns the codes, and each row's scale.
    """
    ROWS: tl.constexpr = x.shape[0]
    row_max = tl.reshape(tl.max(tl.abs(x), 1), (ROWS // GROUP, GROUP))
    group_max = tl.broadcast_to(tl.max(row_max, 1, keep_dims=True), row_max.shape)
    scales = tl.reshape(group_max, (ROWS,)) / 127 + 1e-30
    scaled = x * (1 / scales)[:, None]
    codes = (scaled + ROUNDING_OFFSET).to(tl.int32, bitcast=True).to(tl.int8)
    return codes, scales


@triton.jit
def _to_operand_order(x: tl.tensor) -> Any:
    """Reorder each 16 columns: a thread gets two pairs of them from a product, and gives a run of four to an 8-bit one.

    With the keys stored in the inverse order, each thread's weights stay in its registers between
    the two products.
    """
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _stored_position(token: tl.tensor) -> Any:
    """Say where to store a key, so that `_to_operand_order` brings its score back to the token's own column."""
    return (token & -15) | ((token & 2) << 2) | ((token & 12) >> 1)


@triton.jit(do_not_specialize=["heads", "keys"])
def quantise_kv(
    k: tl.tensor,
    v: tl.tensor,
    stats: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    padded_keys: tl.tensor,
    k_batch_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    D: tl.constexpr,
    MAX_V_CODE: tl.constexpr,
    CHUNKS: tl.constexpr,
    KEYS_PER_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write k less its mean in INT8, and v in F16 or FP8 with each channel scaled to reach MAX_V_CODE.

    The grid is (samples * heads, blocks of tokens). v is written with tokens innermost, which is
    how FP8 instructions read it.
    """
    batch_head = tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    d = tl.arange(0, D)[None, :]
    k_sum, v_max = _load_statistics(stats, batch_head, D, CHUNKS)
    rows = tokens[:, None]
    mask = (tokens < keys)[:, None]

    k_head = k + batch_head // heads * k_batch_stride + batch_head % heads * k_head_stride
    key = tl.load(k_head + rows * k_token_stride + d, mask).to(tl.float32)
    centred = tl.where(mask, key - (k_sum / keys)[None, :], 0.0)
    codes, scales = _to_int8(centred, KEYS_PER_SCALE)
    positions = rows if v_codes.dtype.element_ty == tl.float16 else _stored_position(rows)
    tl.store(k_codes + (batch_head * padded_keys + positions) * D + d, codes)
    tl.store(k_scales + batch_head * padded_keys + tokens, scales)

    v_head = v + batch_head // heads * v_batch_stride + batch_head % heads * v_head_stride
    value = tl.load(v_head + rows * v_token_stride + d, mask, 0.0).to(tl.float32)
    v_ptrs = v_codes + (batch_head * D + d) * padded_keys + rows
    scaled = value * (MAX_V_CODE / v_max)[None, :]
    tl.store(v_ptrs, scaled.to(v_codes.dtype.element_ty))


@triton.jit
def _softmax_step(
    state: tl.tuple,
    query: tl.tensor,
    q_scales: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    v: tl.tensor,
    start: tl.tensor,
    keys: tl.tensor,
    padded_keys: tl.tensor,
    F16_SUMS: tl.constexpr,
    EDGE: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Any:
    """Take the BLOCK_N keys from `start` into the running maximum, sum and result of each query.

    At the EDGE some keys are past the end. Scores are in base 2, for exp2.
    """
    D: tl.constexpr = query.shape[1]
    row_max, row_sum, acc = state
    key = mainloop.load_tile(k, start, 0, padded_keys, D, BLOCK_N, D, TMA, EVEN_K=True, KIND=None)
    value = mainloop.load_tile(v, 0, start, D, padded_keys, D, BLOCK_N, TMA, EVEN_K=True, KIND=None).T
    scores = tl.dot(query, key.T, out_dtype=tl.int32)
    scales = q_scales * tl.load(k_scales + start)
    if value.dtype != tl.float16:
        scores = _to_operand_order(scores)
    if EDGE:
        visible = (start + tl.arange(0, BLOCK_N) < keys)[None, :]
        scores = tl.where(visible, scores, -(2**30))

    new_max = tl.maximum(row_max, tl.max(scores, 1).to(tl.float32) * scales)
    p = tl.exp2(scores.to(tl.float32) * scales[:, None] - (new_max - 8.8)[:, None])  # up to 446, for FP8's range
    if EDGE:
        p = tl.where(visible, p, 0.0)
    rescale = tl.exp2(row_max - new_max)
    if F16_SUMS:
        acc = acc * rescale[:, None] + tl.dot(p.to(value.dtype), value, out_dtype=tl.float16).to(tl.float32)
    else:
        acc = tl.dot(p.to(value.dtype), value, acc * rescale[:, None])
    row_sum = row_sum * rescale + tl.sum(p, 1)
    return new_max, row_sum, acc


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def attend(
    q: tl.tensor,
    stats: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    padded_keys: tl.tensor,
    q_batch_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_token_stride: tl.tensor,
    out_batch_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_token_stride: tl.tensor,
    HEADS_PER_KV: tl.constexpr,
    F16_SUMS: tl.constexpr,
    D: tl.constexpr,
    MAX_V_CODE: tl.constexpr,
    CHUNKS: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute softmax(scale * q @ k.T) @ v from the quantised k and v, with an online softmax.

    A program has BLOCK_M queries of one head, and quantises them itself.
    """
    query_blocks = tl.cdiv(queries, BLOCK_M)
    rows = tl.program_id(0) % query_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    batch_head = tl.program_id(0) // query_blocks
    d = tl.arange(0, D)
    batch = batch_head // heads
    head = batch_head % heads
    batch_kv_head = batch_head // HEADS_PER_KV
    mask = (rows < queries)[:, None]

    q_ptrs = q + batch * q_batch_stride + head * q_head_stride + rows[:, None] * q_token_stride + d[None, :]
    query, q_scales = _to_int8(tl.load(q_ptrs, mask, 0.0).to(tl.float32), 1)
    q_scales *= scale * LOG2_E
    k_codes += batch_kv_head * padded_keys * D
    k_scales += batch_kv_head * padded_keys
    v_codes += batch_kv_head * padded_keys * D
    k = mainloop.tile_source(k_codes, padded_keys, D, BLOCK_N, D, TMA)
    v = mainloop.tile_source(v_codes, D, padded_keys, D, BLOCK_N, TMA)

    row_max = tl.full((BLOCK_M,), -3e38, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    state = (row_max, row_sum, tl.zeros((BLOCK_M, D), tl.float32))
    edge = keys // BLOCK_N * BLOCK_N
    for start in range(0, edge, BLOCK_N):
        state = _softmax_step(
            state, query, q_scales, k, k_scales, v, start, keys, padded_keys,
            F16_SUMS, EDGE=False, TMA=TMA, BLOCK_N=BLOCK_N,
        )  # fmt: skip
    if keys % BLOCK_N:
        state = _softmax_step(
            state, query, q_scales, k, k_scales, v, edge, keys, padded_keys,
            F16_SUMS, EDGE=True, TMA=TMA, BLOCK_N=BLOCK_N,
        )  # fmt: skip

    _, row_sum, acc = state
    _, v_max = _load_statistics(stats, batch_kv_head, D, CHUNKS)
    result = acc * (v_max / MAX_V_CODE)[None, :] / row_sum[:, None]
    out += batch * out_batch_stride + head * out_head_stride + rows[:, None] * out_token_stride + d[None, :]
    tl.store(out, result.to(out.dtype.element_ty), mask)
