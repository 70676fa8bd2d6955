"""Triton programs for Q8_0 weights and few rows, where the time goes into reading the weight once."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu import blocks, matrices, q8_vector, tiles


@triton.jit
def _sums(
    x: tl.tensor,
    w: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    K: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BN: tl.constexpr,
    BK: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> Any:
    """Of the rows that `x` points at, (BM, 1), and BN of the weight's, over the columns from `start` to `end`."""
    if x.shape[0] == 1:
        total = q8_vector.sums(tl.reshape(x, (1,)) + start, w, first, height, K, start, end, BN, BK)
    else:
        total = tl.zeros((x.shape[0], BN), tl.float32)
        for k in range(start, end, BK):
            at = (k + tl.arange(0, BK))[None, :]
            values = matrices.fetch(w, first, k, height, K, BN, BK, False, False, "q8_0")
            total = matrices.accumulate(tl.load(x + at, at < end, 0.0), values, total, COMPUTE)
    return total


@triton.jit
def _store(out: tl.tensor, at: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    if out is not None:
        tl.store(out + at, values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["M"])
def project(
    x: tl.tensor,
    w: tl.tensor,
    other_w: tl.tensor,
    out: tl.tensor,
    other_out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    other_N: tl.tensor,
    K: tl.tensor,
    share: tl.tensor,
    x_group: tl.tensor,
    x_row: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """The grid has the tiles of one weight and then of the other; groups and their tiles of rows; and shares of K.

    The result is (shares, groups, M, N).
    """
    n, count = tl.program_id(0) * BN, tl.cdiv(M, BM)
    if other_w is not None:  # noqa: SIM102
        if n >= N:
            n, N, w, out = n - tl.cdiv(N, BN) * BN, other_N, other_w, other_out
    group, part = tl.program_id(1) // count, tl.program_id(2)
    rows, columns = (tl.program_id(1) % count * BM + tl.arange(0, BM))[:, None], (n + tl.arange(0, BN))[None, :]
    x += group * x_group + tl.minimum(rows, M - 1) * x_row
    end = tl.minimum(part * share + share, K)
    total = _sums(x, w, group * N + n, group * N + N, K, part * share, end, BN, BK, COMPUTE)
    matrix = part * (tl.num_programs(1) // count) + group
    _store(out, (matrix * M + rows) * N + columns, total, (rows < M) & (columns < N))


@triton.jit(do_not_specialize=["size", "count"])
def add_up(parts: tl.tensor, out: tl.tensor, size: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for part in range(count):
        total += tl.load(parts + part * size + at, at < size, 0.0)
    _store(out, at, total, at < size)


@triton.jit
def _clamped(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> Any:
    if LOW is not None:
        x = tl.where(x < LOW, LOW, x)
    if HIGH is not None:
        x = tl.where(x > HIGH, HIGH, x)
    return x


@triton.jit
def _all_rows(x: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> Any:
    """For a program that has every row and BN columns: x at its rows, its first column, and its tile."""
    n = tl.program_id(0) * BN
    rows, columns = tl.arange(0, BM)[:, None], (n + tl.arange(0, BN))[None, :]
    return x + tl.minimum(rows, M - 1) * K, n, rows, columns, (rows < M) & (columns < N)


@triton.jit(do_not_specialize=["M"])
def gate_and_up(
    x: tl.tensor,
    gate_w: tl.tensor,
    up_w: tl.tensor,
    out: tl.tensor,
    raw_gate: tl.tensor,
    raw_up: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    GATE_LOW: tl.constexpr,
    GATE_HIGH: tl.constexpr,
    UP_LOW: tl.constexpr,
    UP_HIGH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    x, n, rows, columns, inside = _all_rows(x, M, N, K, BM, BN)
    gate, up = _sums(x, gate_w, n, N, K, 0, K, BN, BK, COMPUTE), _sums(x, up_w, n, N, K, 0, K, BN, BK, COMPUTE)
    at = rows * N + columns
    _store(raw_gate, at, gate, inside)
    _store(raw_up, at, up, inside)
    gate = _clamped(gate, GATE_LOW, GATE_HIGH)
    _store(out, at, gate * tiles.sigmoid(gate, False) * _clamped(up, UP_LOW, UP_HIGH), inside)


@triton.jit(do_not_specialize=["M"])
def expand(
    x: tl.tensor,
    w: tl.tensor,
    addend: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    raw: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    STREAMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """out[j] = post[j] * (w @ x + addend) + the sum over i of comb[i, j] * residual[i]."""
    x, n, rows, columns, inside = _all_rows(x, M, N, K, BM, BN)
    streams = tl.minimum(rows, M - 1) * STREAMS
    branch = _sums(x, w, n, N, K, 0, K, BN, BK, COMPUTE)
    _store(raw, rows * N + columns, branch, inside)
    if addend is not None:
        branch += tl.load(addend + rows * N + columns, inside, 0.0)
    for j in tl.static_range(STREAMS):
        total = tl.load(post + streams + j) * branch
        for i in tl.static_range(STREAMS):
            stream = tl.load(residual + (streams + i) * N + columns, inside, 0.0)
            total += tl.load(comb + (streams + i) * STREAMS + j) * stream
        _store(out, (streams + j) * N + columns, total, inside)


@triton.jit
def decode_transposed(w: tl.tensor, out: tl.tensor, N: tl.tensor, K: tl.tensor, BN: tl.constexpr) -> None:
    """A program has one block of each of BN rows."""
    rows, columns = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * 32 + tl.arange(0, 32)
    runs = tl.minimum(rows, N - 1)[:, None] * (K // 16) + tl.program_id(1) * 2 + tl.arange(0, 2)[None, :]
    values = tl.reshape(blocks.decoded(w, tl.reshape(runs, (2 * BN,)), "q8_0"), (BN, 32))
    _store(out, columns[None, :] * N + rows[:, None], values, (rows < N)[:, None])
