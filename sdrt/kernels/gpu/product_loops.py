"""The lines of a generated product: main loops that leave a tile's sums in acc0 (and acc1), and the epilogue's frame.

The lines take the input's parts x0 (and x1), which lie side by side and have K0 (and K1) columns,
and the tile's origin m, n. Each weight w0 (and w1) has height0 rows, of which the result's first
column comes from first_row0.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_STRIDE = 2**40  # in bytes, of a TMA descriptor


class MainLoop(NamedTuple):
    prologue: list[str]  # once for each program
    body: list[str]  # once for each tile


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _loop_over_k(x_parts: int, lines: Sequence[str]) -> MainLoop:
    """Repeat `lines` for each block of K, with the input's tile in `a` and the weight's first column in `k`."""
    prologue = []
    body = []
    for j in range(x_parts):
        prologue.append(f"a{j} = mainloop.tile_source(x{j}, M, K{j}, BLOCK_M, BLOCK_K, TMA)")
        load = f"a = mainloop.load_tile(a{j}, m, k{j}, M, K{j}, BLOCK_M, BLOCK_K, TMA, EVEN_K, None)"
        weight_column = "k = k0" if j == 0 else "k = K0 + k1"
        body.append(f"for k{j} in range(0, K{j}, BLOCK_K):")
        body += indented([load, weight_column, *lines])
    return MainLoop(prologue, body)


def separate(x_parts: int, kinds: Sequence[str | None], acc_type: str) -> MainLoop:
    """Write a product for each weight. One that has a kind is dequantised in the tile."""
    sources = []
    zeros = []
    products = []
    for i, kind in enumerate(kinds):
        sources.append(f"b{i} = mainloop.tile_source(w{i}, height{i}, K, BLOCK_N, BLOCK_K, TMA)")
        zeros.append(f"acc{i} = tl.zeros((BLOCK_M, BLOCK_N), {acc_type})")
        tile = f"mainloop.load_tile(b{i}, first_row{i} + n, k, height{i}, K, BLOCK_N, BLOCK_K, TMA, EVEN_K, {kind!r})"
        products.append(f"acc{i} = mainloop.accumulate(a, {tile}, acc{i}, COMPUTE)")
    loop = _loop_over_k(x_parts, products)
    return MainLoop(sources + loop.prologue, zeros + loop.body)


def stacked(x_parts: int, acc_type: str) -> MainLoop:
    """Write one product of twice the width for two weights, which reads the input from shared memory half as often."""
    starts = "w0 + first_row0 * K, w1 + first_row1 * K"
    descriptor = f"b, in_order = mainloop.stacked_descriptor({starts}, N, K, BLOCK_N, BLOCK_K)"
    tile = "b.load([0, n, k]).reshape(2 * BLOCK_N, BLOCK_K)"
    loop = _loop_over_k(x_parts, [f"both = mainloop.accumulate(a, {tile}, both, COMPUTE)"])
    body = [
        f"both = tl.zeros((BLOCK_M, 2 * BLOCK_N), {acc_type})",
        *loop.body,
        "left, right = mainloop.split_halves(both)",
        "acc0 = tl.where(in_order, left, right)",
        "acc1 = tl.where(in_order, right, left)",
    ]
    return MainLoop([descriptor, *loop.prologue], body)


def q8_one_row(x_parts: int, weights: int) -> MainLoop:
    """Write the products of one row with Q8_0 weights."""
    k_ranges = ["0, K0", "K0, K"][:x_parts]
    body = []
    for i in range(weights):
        terms = [
            f"q8_vector.gemv(x{j}, w{i}, first_row{i} + n, height{i}, K, {k_range}, BLOCK_N, BLOCK_K)"
            for j, k_range in enumerate(k_ranges)
        ]
        body.append(f"acc{i} = {' + '.join(terms)}")
    return MainLoop([], body)


def whole_epilogue(epilogue: Sequence[str]) -> list[str]:
    """Give the epilogue the rows and columns of the whole tile."""
    return [*_rows_and_columns("0"), *epilogue]


def subtiled_epilogue(epilogue: Sequence[str]) -> list[str]:
    """Run the epilogue of a single accumulator twice: on the tile's left half, and then on its right."""
    lines = [*_rows_and_columns("side * BLOCK_N"), *epilogue]
    for_half = [line.replace("BLOCK_N", "(BLOCK_N // 2)").replace("acc0", "half") for line in lines]
    return [
        "halves = mainloop.split_halves(acc0)",
        "for side in tl.static_range(2):",
        *indented(["half = halves[side]", *for_half]),
    ]


def _rows_and_columns(column_offset: str) -> list[str]:
    return [
        "rows = (m + tl.arange(0, BLOCK_M))[:, None]",
        f"columns = (n + {column_offset} + tl.arange(0, BLOCK_N))[None, :]",
    ]
