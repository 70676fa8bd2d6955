"""A Q8_0 matrix times one vector, at the speed of memory.

Two blocks are 17 words of 32 bits, so rows with an even number of blocks can be read in aligned words:

    word 0: first scale, codes 0-1 | 1-7: codes 2-29 | 8: codes 30-31, second scale | 9-16: the second block's codes

With codes 0-1 moved into the second scale's place, each block is eight words, and the first one's codes are rotated.
"""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu.common import Tile, no_deeper

_TILES = [Tile(1, 4, 1024, 4, 1), Tile(1, 8, 1024, 4, 1), Tile(1, 4, 2048, 8, 1)]


def takes(*depths: int) -> bool:
    return all(depth % 64 == 0 for depth in depths)


def tiles(depth: int) -> list[Tile]:
    return no_deeper(_TILES, depth)


@triton.jit
def _share(block: tl.tensor, lane: tl.tensor, values: tl.tuple) -> Any:
    """Each lane's eight codes times its eight values, scaled. `block` points at the word that has the scale."""
    head, low, high = tl.load(block), tl.load(block + 1 + lane % 4), tl.load(block + 5 + lane % 4)
    codes = low ^ -0x7F7F7F80, tl.where(lane % 8 == 3, high & 0xFFFF | head & -0x10000, high) ^ -0x7F7F7F80
    total = tl.zeros(lane.shape, tl.float32)
    for i in tl.static_range(8):  # with 128 added, a code is the lowest byte of the float 2**23 + 128 + code
        total += ((codes[i // 4] >> i % 4 * 8 & 255 | 0x4B000000).to(tl.float32, bitcast=True) - 8388736.0) * values[i]
    return total * (head >> lane // 4 % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def sums(
    x: tl.tensor,
    w: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    K: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> Any:
    """(1, BN), of the rows from `first` and the columns from `start`, where `x` points, to `end`.

    A lane has two words of one block in each row, and keeps its own sums until the end. Rows are unrolled, because in
    a tile of two dimensions Triton would pass the scales through shared memory.
    """
    lane = tl.arange(0, BK // 8)
    second, count = lane // 4 % 2, (end - start) // 64
    words = w.to(tl.pointer_type(tl.int32)) + start // 64 * 17 + 8 * second
    totals: tl.tuple = (tl.zeros(lane.shape, tl.float32),) * BN
    for k in range(0, count, BK // 64):
        pair, inside = tl.minimum(k + lane // 8, count - 1), k + lane // 8 < count
        values: tl.tuple = ()
        for i in tl.static_range(8):
            column = (4 * (lane % 4) + i // 4 * 16 + i % 4 + 2 - 2 * second) % 32
            values += (tl.load(x + pair * 64 + second * 32 + column, inside, 0.0).to(tl.float32),)
        added: tl.tuple = ()
        for row in tl.static_range(BN):
            block = words + (tl.minimum(first + row, height - 1) * (K // 64) + pair) * 17
            added += (totals[row] + _share(block, lane, values),)
        totals = added
    result = tl.zeros((1, BN), tl.float32)
    for row in tl.static_range(BN):
        result = tl.where(tl.arange(0, BN)[None, :] == row, tl.sum(totals[row]), result)
    return result
