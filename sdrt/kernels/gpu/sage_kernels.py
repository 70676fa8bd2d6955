"""The Triton kernels of SageAttention: `quantise_kv`, and then `attend`.

D is the head size. The quantised copies of k and v are padded to `padded_keys` tokens.
"""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu import mainloop
from sdrt.kernels.gpu.common import LOG2_E, ROUNDING_OFFSET

HIDDEN = tl.constexpr(-(2**31))  # the score of a key past the end
SCALE_STEP = tl.constexpr(64)  # k's scale is stored for every so many keys
V_CHANNELS = tl.constexpr(32)  # that one program quantises
_V_TOKENS = tl.constexpr(512)  # that it takes at a time
LEAST_SCALE = tl.constexpr(2e-8)  # of scores, so that a hidden key gets no weight even where q or k is zero
_SAMPLED_KEYS = tl.constexpr(32)


@triton.jit
def _to_int8(x: tl.tensor, GROUP: tl.constexpr) -> Any:
    """Quantise a tile with one scale for each GROUP of rows.

    Returns the codes, and each row's scale.
    """
    ROWS: tl.constexpr = x.shape[0]
    row_max = tl.reshape(tl.max(tl.abs(x), 1), (ROWS // GROUP, GROUP))
    group_max = tl.broadcast_to(tl.max(row_max, 1, keep_dims=True), row_max.shape)
    scales = tl.reshape(group_max, (ROWS,)) / 127 + 1e-30
    return _int8_codes(x, scales), scales


@triton.jit
def quantised_rows(x: tl.tensor) -> Any:
    """Quantise a tile with a scale for each row, in a way that Gluon can call too. Returns the codes and the scales."""
    scales = tl.max(tl.abs(x), 1) / 127 + 1e-30
    return _int8_codes(x, scales), scales


@triton.jit
def _int8_codes(x: tl.tensor, row_scales: tl.tensor) -> Any:
    return rounded_to_int8(x * (1 / row_scales)[:, None])


@triton.jit
def rounded_to_int8(x: tl.tensor) -> Any:
    return (x + ROUNDING_OFFSET).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_operand_order(x: tl.tensor) -> Any:
    """Reorder each 16 columns: a thread gets two pairs of them from a product, and gives a run of four to an 8-bit one.

    With the keys stored in the inverse order, each thread's weights stay in its registers between
    the two products.
    """
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def stored_position(token: tl.tensor) -> Any:
    """Say where to store a key, so that `to_operand_order` brings its score back to the token's own column."""
    return (token & -15) | ((token & 2) << 2) | ((token & 12) >> 1)


@triton.jit(do_not_specialize=["batch", "heads", "keys"])
def quantise_kv(
    k: tl.tensor,
    v: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_scales: tl.tensor,
    batch: tl.tensor,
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
    KEYS_PER_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Quantise k and v. The first programs have some channels of v each, and the others a BLOCK of keys."""
    v_programs = batch * heads * (D // V_CHANNELS)
    if tl.program_id(0) < v_programs:
        batch_head = tl.program_id(0) // (D // V_CHANNELS)
        v += batch_head // heads * v_batch_stride + batch_head % heads * v_head_stride
        channels = tl.program_id(0) % (D // V_CHANNELS) * V_CHANNELS + tl.arange(0, V_CHANNELS)[None, :]
        out_rows = batch_head * D + channels
        _quantise_values(
            v + channels, v_codes + out_rows * padded_keys, v_scales + out_rows, keys, padded_keys, v_token_stride,
            MAX_V_CODE,
        )  # fmt: skip
    else:
        batch_head = (tl.program_id(0) - v_programs) % (batch * heads)
        k += batch_head // heads * k_batch_stride + batch_head % heads * k_head_stride
        tokens = (tl.program_id(0) - v_programs) // (batch * heads) * BLOCK + tl.arange(0, BLOCK)
        d = tl.arange(0, D)[None, :]
        codes, scales = _quantised_keys(k + d, tokens[:, None], keys, k_token_stride, KEYS_PER_SCALE)
        positions = tokens if v_codes.dtype.element_ty == tl.float16 else stored_position(tokens)
        tl.store(k_codes + (batch_head * padded_keys + positions[:, None]) * D + d, codes)
        tl.store(k_scales + (batch_head * padded_keys + tokens) // SCALE_STEP, scales, tokens % SCALE_STEP == 0)


@triton.jit
def _quantised_keys(
    k: tl.tensor, tokens: tl.tensor, keys: tl.tensor, token_stride: tl.tensor, KEYS_PER_SCALE: tl.constexpr
) -> Any:
    """Return the INT8 codes and the scales of some keys, less the mean of their head's.

    Softmax ignores any vector that is taken from all keys, so the mean of an even sample will do.
    """
    key = tl.load(k + tokens * token_stride, tokens < keys).to(tl.float32)
    sampled = (2 * tl.arange(0, _SAMPLED_KEYS)[:, None] + 1) * keys // (2 * _SAMPLED_KEYS)
    mean = tl.sum(tl.load(k + sampled * token_stride).to(tl.float32), 0, keep_dims=True) / _SAMPLED_KEYS
    return _to_int8(tl.where(tokens < keys, key - mean, 0.0), KEYS_PER_SCALE)


@triton.jit
def _quantise_values(
    v: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    padded_keys: tl.tensor,
    token_stride: tl.tensor,
    MAX_CODE: tl.constexpr,
) -> None:
    """Write some channels of v in F16 or FP8, each scaled to reach MAX_CODE.

    They are written with tokens innermost, which is how FP8 instructions read them.
    """
    offsets = tl.arange(0, _V_TOKENS)[:, None]
    largest = tl.zeros((_V_TOKENS, V_CHANNELS), v.dtype.element_ty)
    for start in range(0, keys, _V_TOKENS):
        value = tl.load(v + (start + offsets) * token_stride, start + offsets < keys, 0.0)
        largest = tl.maximum(largest, tl.abs(value)).to(largest.dtype)
    scale = (tl.max(largest.to(tl.float32), 0, keep_dims=True) + 1e-30) / MAX_CODE
    tl.store(scales, scale)
    for start in range(0, padded_keys, _V_TOKENS):
        value = tl.load(v + (start + offsets) * token_stride, start + offsets < keys, 0.0)
        scaled = value.to(tl.float32) * (1 / scale)
        tl.store(codes + start + offsets, scaled.to(codes.dtype.element_ty), start + offsets < padded_keys)


@triton.jit
def softmax_step(scores: tl.tensor, scales: tl.tensor, row_max: tl.tensor) -> Any:
    """Turn a block's integer scores into weights of up to 446, for FP8's range. Scaled scores are in base 2.

    Returns the weights, each query's new maximum, and the factor for what was summed before.
    """
    highest = tl.max(scores, 1)
    scales = tl.maximum(scales, LEAST_SCALE)
    new_max = tl.maximum(row_max, highest.to(tl.float32) * scales)
    p = tl.exp2(scores.to(tl.float32) * scales[:, None] - (new_max - 8.8)[:, None])
    return p, new_max, tl.exp2(row_max - new_max)


@triton.jit
def _take_block(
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

    At the EDGE some keys are past the end.
    """
    D: tl.constexpr = query.shape[1]
    row_max, row_sum, acc = state
    key = mainloop.load_tile(k, start, 0, padded_keys, D, BLOCK_N, D, TMA, EVEN_K=True, KIND=None)
    value = mainloop.load_tile(v, 0, start, D, padded_keys, D, BLOCK_N, TMA, EVEN_K=True, KIND=None).T
    scores = tl.dot(query, key.T, out_dtype=tl.int32)
    scales = q_scales * tl.load(k_scales + start // SCALE_STEP)
    if value.dtype != tl.float16:
        scores = to_operand_order(scores)
    if EDGE:
        scores = tl.where((start + tl.arange(0, BLOCK_N) < keys)[None, :], scores, HIDDEN)

    p, row_max, rescale = softmax_step(scores, scales, row_max)
    row_sum = row_sum * rescale + tl.sum(p, 1)
    if F16_SUMS:
        acc = acc * rescale[:, None] + tl.dot(p.to(value.dtype), value, out_dtype=tl.float16).to(tl.float32)
    elif value.dtype == tl.float16:
        acc = tl.dot(p.to(value.dtype), value, acc * rescale[:, None])
    else:  # FP8 instructions keep about 14 bits of a sum, so each block starts one of its own
        acc = acc * rescale[:, None] + tl.dot(p.to(value.dtype), value, max_num_imprecise_acc=BLOCK_N)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def attend(
    q: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_scales: tl.tensor,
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
    k_scales += batch_kv_head * padded_keys // SCALE_STEP
    v_codes += batch_kv_head * padded_keys * D
    k = mainloop.tile_source(k_codes, padded_keys, D, BLOCK_N, D, TMA)
    v = mainloop.tile_source(v_codes, D, padded_keys, D, BLOCK_N, TMA)

    row_max = tl.full((BLOCK_M,), -3e38, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    state = (row_max, row_sum, tl.zeros((BLOCK_M, D), tl.float32))
    edge = keys // BLOCK_N * BLOCK_N
    for start in range(0, edge, BLOCK_N):
        state = _take_block(
            state, query, q_scales, k, k_scales, v, start, keys, padded_keys,
            F16_SUMS, EDGE=False, TMA=TMA, BLOCK_N=BLOCK_N,
        )  # fmt: skip
    if keys % BLOCK_N:
        state = _take_block(
            state, query, q_scales, k, k_scales, v, edge, keys, padded_keys,
            F16_SUMS, EDGE=True, TMA=TMA, BLOCK_N=BLOCK_N,
        )  # fmt: skip

    _, row_sum, acc = state
    result = acc * tl.load(v_scales + batch_kv_head * D + d)[None, :] / row_sum[:, None]
    out += batch * out_batch_stride + head * out_head_stride + rows[:, None] * out_token_stride + d[None, :]
    tl.store(out, result.to(out.dtype.element_ty), mask)
