"""The Triton kernels of attention: FlashAttention's online softmax, so that the scores never reach memory."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu import tile_ops
from sdrt.kernels.gpu.common import LOG2_E, multiply_add


@triton.jit
def _scores_in_chunks(q_ptrs: tl.tensor, k_ptrs: tl.tensor, column_mask: tl.tensor, D: tl.constexpr) -> Any:
    """Compute q @ k.T for a head that is too wide for the registers. The pointers are to its first channels."""
    BLOCK_D: tl.constexpr = q_ptrs.shape[1]
    scores = tl.zeros((q_ptrs.shape[0], k_ptrs.shape[1]), tl.float32)
    for first in range(0, D, BLOCK_D):
        d_mask = first + tl.arange(0, BLOCK_D) < D
        query = tl.load(q_ptrs + first, d_mask[None, :], 0.0)
        key = tl.load(k_ptrs + first, d_mask[:, None] & column_mask, 0.0)
        scores = multiply_add(query, key, scores, key.dtype)
    return scores


@triton.jit
def softmax_step(
    state: tl.tuple,
    query: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    attn_mask: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    keys: tl.tensor,
    key_strides: tl.tuple,
    scale: tl.tensor,
    slope: tl.tensor,
    d_mask: tl.tensor,
    e_mask: tl.tensor,
    CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    EDGE: tl.constexpr,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Any:
    """Take the BLOCK_N keys from `start` into the running maximum, sum and result of each query.

    At an EDGE some keys may be past the end, or hidden by causality. Scores are in base 2, for
    exp2. `query` holds pointers if it is narrower than the head.
    """
    row_max, row_sum, acc = state
    k_token_stride, v_token_stride, mask_key_stride = key_strides
    columns = start + tl.arange(0, BLOCK_N)
    k_ptrs = k + columns[None, :] * k_token_stride
    if query.shape[1] < D:
        scores = _scores_in_chunks(query, k_ptrs, (columns < keys)[None, :], D)
    else:
        k_mask = d_mask & (columns < keys)[None, :] if EDGE else d_mask
        key = tl.load(k_ptrs, k_mask, 0.0)
        scores = multiply_add(query, key, tl.zeros((rows.shape[0], BLOCK_N), tl.float32), query.dtype)

    if EDGE or CAP is not None or attn_mask is not None:
        if CAP is None:
            scores *= scale
        else:
            scores = CAP * tile_ops.tanh(scores * (scale / CAP), APPROX=False)
        if attn_mask is None:
            scores *= LOG2_E
        else:  # it may hold the most negative float, or infinity
            bias = tl.load(attn_mask + columns[None, :] * mask_key_stride, (columns < keys)[None, :], 0.0)
            # Clamping last keeps the product from fusing with the subtraction below, where it would
            # not cancel.
            scores = tl.maximum((scores + slope * bias) * LOG2_E, -1e38, tl.PropagateNan.ALL)
            scores = tl.where(bias == -float("inf"), bias, scores)
        if EDGE:
            visible = (columns < keys)[None, :]
            if CAUSAL:
                visible &= columns[None, :] <= rows[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * LOG2_E))
        p = tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])

    rescale = tl.exp2(row_max - new_max)
    v_ptrs = v + columns[:, None] * v_token_stride
    v_mask = e_mask & (columns < keys)[:, None] if EDGE else e_mask
    value = tl.load(v_ptrs, v_mask, 0.0)
    row_sum = row_sum * rescale + tl.sum(p, 1)
    acc = multiply_add(p, value, acc * rescale[:, None], value.dtype)
    return new_max, row_sum, acc


@triton.jit
def store_result(
    state: tl.tuple,
    out: tl.tensor,
    log_sum_exp: tl.tensor,
    row_starts: tl.tensor,
    e: tl.tensor,
    row_mask: tl.tensor,
    e_mask: tl.tensor,
    E: tl.constexpr,
) -> None:
    """Finish the softmax, and store the channels `e` of each row. `log_sum_exp` is for `combine`, and may be absent."""
    row_max, row_sum, acc = state
    result = (acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None]).to(out.dtype.element_ty)
    tl.store(out + row_starts[:, None] + e[None, :], result, row_mask[:, None] & e_mask)
    if log_sum_exp is not None:
        tl.store(log_sum_exp + row_starts // E, row_max + tl.log2(row_sum), row_mask)


@triton.jit(do_not_specialize=["heads", "queries", "keys", "keys_per_split"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    attn_mask: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_sum_exp: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    keys_per_split: tl.tensor,
    q_batch_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_token_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    out_batch_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_token_stride: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_token_stride: tl.tensor,
    mask_key_stride: tl.tensor,
    out_split_stride: tl.tensor,
    HEADS_PER_KV: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_E: tl.constexpr,
    CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute softmax(scale * q @ k.T + slope * attn_mask) @ v.

    D is the head size of q and k, and E that of v.

    A program has BLOCK_M queries of one head (grid axis 0), BLOCK_E channels of its values (axis
    1), and one split of the keys (axis 2). With `log_sum_exp`, each split writes a result of its
    own, and there the logarithm of its softmax's sum, for `combine`. A query that sees no key has a
    sum of 0, and gives zeros.
    """
    query_blocks = tl.cdiv(queries, BLOCK_M)
    first_row = tl.program_id(0) % query_blocks * BLOCK_M
    batch_head = tl.program_id(0) // query_blocks
    split = tl.program_id(2)
    batch = batch_head // heads
    head = batch_head % heads
    rows = first_row + tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)
    e = tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E)
    clamped_rows = tl.minimum(rows, queries - 1)

    q += batch * q_batch_stride + head * q_head_stride + clamped_rows[:, None] * q_token_stride + d[None, :]
    k += batch * k_batch_stride + head // HEADS_PER_KV * k_head_stride + d[:, None]
    v += batch * v_batch_stride + head // HEADS_PER_KV * v_head_stride + e[None, :]
    if attn_mask is not None:
        mask_start = batch * mask_batch_stride + head * mask_head_stride
        attn_mask += mask_start + clamped_rows[:, None] * mask_token_stride
    d_mask = tl.full((BLOCK_D, 1), True, tl.int1) if D == BLOCK_D else (d < D)[:, None]
    e_mask = tl.full((1, BLOCK_E), True, tl.int1) if E % BLOCK_E == 0 else (e < E)[None, :]
    query = q if BLOCK_D < D else tl.load(q, (d < D)[None, :], 0.0)
    slope = 1.0 if slopes is None else tl.load(slopes + head)

    row_max = tl.full((BLOCK_M,), -3e38, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:  # one more score, without a value, which the first split counts
        row_max = tl.where(split == 0, tl.maximum(row_max, tl.load(sinks + head) * LOG2_E), row_max)
        row_sum += tl.where(split == 0, 1.0, 0.0)
    state = (row_max, row_sum, tl.zeros((BLOCK_M, BLOCK_E), tl.float32))

    # Before `edge`, blocks of keys are whole and every query sees all of them.
    begin = split * keys_per_split
    end = tl.minimum(begin + keys_per_split, tl.minimum(keys, first_row + BLOCK_M) if CAUSAL else keys)
    seen_by_all = tl.minimum(end, first_row) if CAUSAL else end
    edge = tl.maximum(seen_by_all // BLOCK_N * BLOCK_N, begin)
    key_strides = (k_token_stride, v_token_stride, mask_key_stride)
    for start in range(begin, edge, BLOCK_N):
        state = softmax_step(
            state, query, k, v, attn_mask, rows, start, keys, key_strides, scale, slope,
            d_mask, e_mask, CAP, CAUSAL, EDGE=False, D=D, BLOCK_N=BLOCK_N,
        )  # fmt: skip
    for start in tl.range(edge, end, BLOCK_N, num_stages=1):
        state = softmax_step(
            state, query, k, v, attn_mask, rows, start, keys, key_strides, scale, slope,
            d_mask, e_mask, CAP, CAUSAL, EDGE=True, D=D, BLOCK_N=BLOCK_N,
        )  # fmt: skip

    head_start = split * out_split_stride + batch * out_batch_stride + head * out_head_stride
    store_result(state, out, log_sum_exp, head_start + rows * out_token_stride, e, rows < queries, e_mask, E)


@triton.jit(do_not_specialize=["count"])
def combine(
    parts: tl.tensor,
    log_sum_exp: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Merge the results of `count` splits of the keys, weighting each by its softmax's sum.

    `log_sum_exp` holds their log-sum-exps, and PARTS is `count` rounded up to a power of two. A program
    has one query of one head.
    """
    rows = tl.arange(0, PARTS) * tl.num_programs(0) + tl.program_id(0)
    e = tl.arange(0, BLOCK_E)
    part_mask = tl.arange(0, PARTS) < count
    log_sums = tl.load(log_sum_exp + rows, part_mask, -float("inf"))
    weights = tl.exp2(log_sums - tl.maximum(tl.max(log_sums), -3e38))
    values = tl.load(parts + rows[:, None] * E + e[None, :], part_mask[:, None] & (e < E)[None, :], 0.0)
    weight_sum = tl.sum(weights)
    result = tl.sum(values * weights[:, None], 0) / tl.where(weight_sum == 0, 1.0, weight_sum)
    tl.store(out + tl.program_id(0) * E + e, result.to(out.dtype.element_ty), e < E)
