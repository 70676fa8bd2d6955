"""A Q8_0 matrix times one vector (GEMV), at the speed of memory.

Two blocks are 17 words of 32 bits, so rows with an even number of blocks can be read in aligned
words:

    word 0: first scale, codes 0-1 | 1-7: codes 2-29 | 8: codes 30-31, second scale | 9-16: the second block's codes

With codes 0-1 moved into the second scale's place, each block is eight words, and the first one's
codes are rotated.
"""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu.configs import Config, limit_block_k

_CONFIGS = [Config(1, 4, 1024, 4, 1), Config(1, 8, 1024, 4, 1), Config(1, 4, 2048, 8, 1)]


def supports(k: int) -> bool:
    """Say whether rows of this length have an even number of blocks."""
    return k % 64 == 0


def configs(k: int) -> list[Config]:
    return limit_block_k(_CONFIGS, k)


@triton.jit
def _lane_products(block: tl.tensor, lane: tl.tensor, values: tl.tuple) -> Any:
    """Sum each lane's eight codes times its eight values, and scale that.

    `block` points at the word with the scale.
    """
    ADD_128: tl.constexpr = -0x7F7F7F80  # 0x80808080: flipping a signed byte's top bit adds 128
    scale_word = tl.load(block)
    low = tl.load(block + 1 + lane % 4)
    high = tl.load(block + 5 + lane % 4)
    low ^= ADD_128
    has_second_scale = lane % 8 == 3  # codes 0-1 take its place
    high = tl.where(has_second_scale, (high & 0xFFFF) | (scale_word & -0x10000), high)
    words = (low, high ^ ADD_128)

    acc = tl.zeros(lane.shape, tl.float32)
    for i in tl.static_range(8):  # with 128 added, a code is the lowest byte of the float 2**23 + 128 + code
        byte = (words[i // 4] >> (i % 4 * 8)) & 255
        code = (byte | 0x4B000000).to(tl.float32, bitcast=True) - 8388736.0
        acc += code * values[i]
    scale_bits = (scale_word >> (lane // 4 % 2 * 16)).to(tl.int16)
    return acc * scale_bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def gemv(
    x: tl.tensor,
    w: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    K: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Any:
    """Multiply BLOCK_N rows of w by x, over the columns from `start`, where x points, to `end`.

    Returns (1, BLOCK_N).

    Eight lanes share a pair of blocks. A lane has two words of one block in each row, and keeps its
    own sums until the end. Rows are unrolled, because in a tile of two dimensions Triton would pass
    the scales through shared memory.
    """
    lane = tl.arange(0, BLOCK_K // 8)
    is_second = lane // 4 % 2  # 1 for the lanes of a pair's second block
    pair_count = (end - start) // 64
    words = w.to(tl.pointer_type(tl.int32)) + start // 64 * 17 + 8 * is_second
    accs: tl.tuple = (tl.zeros(lane.shape, tl.float32),) * BLOCK_N
    for first_pair in range(0, pair_count, BLOCK_K // 64):
        pair = tl.minimum(first_pair + lane // 8, pair_count - 1)
        mask = first_pair + lane // 8 < pair_count
        values: tl.tuple = ()
        for i in tl.static_range(8):
            column = (4 * (lane % 4) + i // 4 * 16 + i % 4 + 2 - 2 * is_second) % 32
            values += (tl.load(x + pair * 64 + is_second * 32 + column, mask, 0.0).to(tl.float32),)
        new_accs: tl.tuple = ()
        for row in tl.static_range(BLOCK_N):
            block = words + (tl.minimum(first_row + row, height - 1) * (K // 64) + pair) * 17
            new_accs += (accs[row] + _lane_products(block, lane, values),)
        accs = new_accs

    result = tl.zeros((1, BLOCK_N), tl.float32)
    for row in tl.static_range(BLOCK_N):
        result = tl.where(tl.arange(0, BLOCK_N)[None, :] == row, tl.sum(accs[row]), result)
    return result
