"""The Triton kernels for Q8_0 weights and few rows, where the time goes into reading the weight once."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu import blocks, mainloop, q8_vector, tile_ops


@triton.jit
def _product_tile(
    x_rows: tl.tensor,
    w: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    K: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> Any:
    """Multiply the rows that `x_rows`, (BLOCK_M, 1), points at by BLOCK_N of w's, over the columns `start` to `end`."""
    if x_rows.shape[0] == 1:
        x = tl.reshape(x_rows, (1,)) + start
        acc = q8_vector.gemv(x, w, first_row, height, K, start, end, BLOCK_N, BLOCK_K)
    else:
        acc = tl.zeros((x_rows.shape[0], BLOCK_N), tl.float32)
        for k in range(start, end, BLOCK_K):
            offsets = (k + tl.arange(0, BLOCK_K))[None, :]
            w_tile = mainloop.load_tile(
                w, first_row, k, height, K, BLOCK_N, BLOCK_K, TMA=False, EVEN_K=False, KIND="q8_0"
            )
            x_tile = tl.load(x_rows + offsets, offsets < end, 0.0)
            acc = mainloop.accumulate(x_tile, w_tile, acc, COMPUTE)
    return acc


@triton.jit
def _store(out: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store in the output's type, unless it is absent."""
    if out is not None:
        tl.store(out + offsets, values.to(out.dtype.element_ty), mask)


# No pointer gets buffer loads: Triton's AMD compiler fails to make them where an `if` chooses between pointers.
@triton.jit(do_not_specialize=["M", "x", "w", "second_w", "third_w", "out", "second_out", "third_out"])
def project(
    x: tl.tensor,
    w: tl.tensor,
    second_w: tl.tensor,
    third_w: tl.tensor,
    out: tl.tensor,
    second_out: tl.tensor,
    third_out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    second_N: tl.tensor,
    third_N: tl.tensor,
    K: tl.tensor,
    k_per_split: tl.tensor,
    x_group_stride: tl.tensor,
    x_row_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """Compute x @ w.T, and perhaps the same with a second and a third weight, into (splits, groups, M, N).

    Grid axis 0 has the blocks of columns of one weight after another, axis 1 the groups and
    their blocks of rows, and axis 2 the splits of K.
    """
    n = tl.program_id(0) * BLOCK_N
    row_blocks = tl.cdiv(M, BLOCK_M)
    if second_w is not None:  # noqa: SIM102
        if n >= N:
            n -= tl.cdiv(N, BLOCK_N) * BLOCK_N
            N = second_N
            w = second_w
            out = second_out
    if third_w is not None:  # noqa: SIM102
        if n >= N:
            n -= tl.cdiv(N, BLOCK_N) * BLOCK_N
            N = third_N
            w = third_w
            out = third_out
    group = tl.program_id(1) // row_blocks
    split = tl.program_id(2)
    rows = (tl.program_id(1) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (n + tl.arange(0, BLOCK_N))[None, :]
    x += group * x_group_stride + tl.minimum(rows, M - 1) * x_row_stride

    start = split * k_per_split
    end = tl.minimum(start + k_per_split, K)
    acc = _product_tile(x, w, group * N + n, group * N + N, K, start, end, BLOCK_N, BLOCK_K, COMPUTE)
    groups = tl.num_programs(1) // row_blocks
    matrix = split * groups + group
    _store(out, (matrix * M + rows) * N + columns, acc, (rows < M) & (columns < N))


@triton.jit(do_not_specialize=["size", "splits"])
def sum_splits(
    partials: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sum `partials`, (splits, size), over the splits. A program has BLOCK values."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        acc += tl.load(partials + split * size + offsets, offsets < size, 0.0)
    _store(out, offsets, acc, offsets < size)


@triton.jit
def _clamp(x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> Any:
    if LOW is not None:
        x = tl.where(x < LOW, LOW, x)
    if HIGH is not None:
        x = tl.where(x > HIGH, HIGH, x)
    return x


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """Compute SwiGLU, silu(clamp(x @ gate_w.T)) * clamp(x @ up_w.T), and perhaps store the raw products too.

    A program has every row and BLOCK_N columns.
    """
    n = tl.program_id(0) * BLOCK_N
    rows = tl.arange(0, BLOCK_M)[:, None]
    columns = (n + tl.arange(0, BLOCK_N))[None, :]
    x += tl.minimum(rows, M - 1) * K
    mask = (rows < M) & (columns < N)

    gate = _product_tile(x, gate_w, n, N, K, 0, K, BLOCK_N, BLOCK_K, COMPUTE)
    up = _product_tile(x, up_w, n, N, K, 0, K, BLOCK_N, BLOCK_K, COMPUTE)
    offsets = rows * N + columns
    _store(raw_gate, offsets, gate, mask)
    _store(raw_up, offsets, up, mask)
    gate = _clamp(gate, GATE_LOW, GATE_HIGH)
    activated = gate * tile_ops.sigmoid(gate, APPROX=False)
    _store(out, offsets, activated * _clamp(up, UP_LOW, UP_HIGH), mask)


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    """Compute a hyper-connection, and perhaps store the raw product too.

    A program has every row and BLOCK_N columns.

    For each stream j, out[j] = post[j] * (w @ x + addend) + the sum over i of comb[i, j] *
    residual[i].
    """
    n = tl.program_id(0) * BLOCK_N
    rows = tl.arange(0, BLOCK_M)[:, None]
    columns = (n + tl.arange(0, BLOCK_N))[None, :]
    clamped_rows = tl.minimum(rows, M - 1)
    x += clamped_rows * K
    mask = (rows < M) & (columns < N)
    first_stream = clamped_rows * STREAMS

    branch = _product_tile(x, w, n, N, K, 0, K, BLOCK_N, BLOCK_K, COMPUTE)
    _store(raw, rows * N + columns, branch, mask)
    if addend is not None:
        branch += tl.load(addend + rows * N + columns, mask, 0.0)
    for j in tl.static_range(STREAMS):
        acc = tl.load(post + first_stream + j) * branch
        for i in tl.static_range(STREAMS):
            stream = tl.load(residual + (first_stream + i) * N + columns, mask, 0.0)
            acc += tl.load(comb + (first_stream + i) * STREAMS + j) * stream
        _store(out, (first_stream + j) * N + columns, acc, mask)


@triton.jit
def dequantise_transposed(
    w: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write a weight of (N, K) out in floats, as (K, N).

    A program has one Q8_0 block of each of BLOCK_N rows.
    """
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    block = tl.program_id(1)
    columns = block * 32 + tl.arange(0, 32)
    row_starts = tl.minimum(rows, N - 1)[:, None] * (K // 16)
    runs = tl.reshape(row_starts + block * 2 + tl.arange(0, 2)[None, :], (2 * BLOCK_N,))
    values = tl.reshape(blocks.load_runs(w, runs, "q8_0"), (BLOCK_N, 32))
    _store(out, columns[None, :] * N + rows[:, None], values, (rows < N)[:, None])
