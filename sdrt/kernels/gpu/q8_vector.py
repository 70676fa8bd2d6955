"""A Q8_0 matrix times one vector (GEMV), at the speed of memory.

Two blocks are 17 words of 32 bits, so rows with an even number of blocks can be read in aligned
words:

    word 0: first scale, codes 0-1 | 1-7: codes 2-29 | 8: codes 30-31, second scale | 9-16: the second block's codes

With codes 0-1 moved into the second scale's place, each block is eight words, and the first one's
codes are rotated.

Instructions, and not memory, would limit it if each code were converted. So a code is only masked out of its word: read
as a float, that is a subnormal number, and in proportion to the code. x is scaled to make up for it.
"""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu.configs import Config, limit_block_k

_CONFIGS = [Config(1, 4, 1024, 4, 1), Config(1, 4, 512, 2, 1), Config(1, 4, 2048, 8, 1)]
_X_SCALE = tl.constexpr(2.0**75)
_RESULT_SCALE = tl.constexpr(2.0**74)  # with that, it undoes the 2**-149 of a subnormal's lowest bit


def supports(k: int) -> bool:
    """Say whether rows of this length have an even number of blocks."""
    return k % 64 == 0


def configs(k: int) -> list[Config]:
    return limit_block_k(_CONFIGS, k)


@triton.jit
def _lane_products(scale: tl.tensor, codes: tl.tensor, lane: tl.tensor, values: tl.tuple, offset: tl.tensor) -> Any:
    """Sum each lane's eight codes times its eight values, and scale that. Both pointers are to words."""
    ADD_128: tl.constexpr = -0x7F7F7F80  # 0x80808080: flipping a signed byte's top bit adds 128
    scale_word = tl.load(scale)
    kept = tl.where(lane % 8 == 3, 0xFFFF, -1)  # codes 0-1 take the second scale's place
    high = (tl.load(codes + 4) & kept) | (scale_word & ~kept)
    words = (tl.load(codes) ^ ADD_128, high ^ ADD_128)

    acc = offset
    for i in tl.static_range(8):
        word = words[i // 4].to(tl.uint32, bitcast=True)
        bits = word >> 24 if i % 4 == 3 else word & (255 << (i % 4 * 8))
        acc += bits.to(tl.float32, bitcast=True) * values[i]
    scale_bits = (scale_word >> (lane // 4 % 2 * 16)).to(tl.int16)
    return acc * scale_bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _load_two(x: tl.tensor, mask: tl.tensor) -> Any:
    """Load two neighbours, F32 ones at once."""
    if x.dtype.element_ty == tl.float32:
        both = tl.load(x.to(tl.pointer_type(tl.int64)), mask, 0)
        return both.to(tl.int32).to(tl.float32, bitcast=True), (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    else:
        return tl.load(x, mask, 0.0).to(tl.float32), tl.load(x + 1, mask, 0.0).to(tl.float32)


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

    Returns (1, BLOCK_N), which is four.

    Eight lanes share a pair of blocks. A lane has two words of one block in each row, and keeps its
    own sums until the end. Rows are unrolled, because in a tile of two dimensions Triton would pass
    the scales through shared memory.
    """
    lane = tl.arange(0, BLOCK_K // 8)
    is_second = lane // 4 % 2  # 1 for the lanes of a pair's second block
    column = 2 + 30 * is_second + 4 * (lane % 4)  # in the pair, of a lane's first code
    last_column = tl.where(lane % 8 == 3, 0, column + 18)
    pair_count = (end - start) // 64
    words = w.to(tl.pointer_type(tl.int32)) + start // 64 * 17
    accs: tl.tuple = (tl.zeros(lane.shape, tl.float32),) * BLOCK_N
    for first_pair in range(0, pair_count, BLOCK_K // 64):
        pair = tl.minimum(first_pair + lane // 8, pair_count - 1)
        mask = first_pair + lane // 8 < pair_count
        first = x + (pair * 64 + column)
        plain = _load_two(first, mask) + _load_two(first + 2, mask) + _load_two(first + 16, mask)
        plain += _load_two(x + (pair * 64 + last_column), mask)
        values: tl.tuple = ()
        offset = tl.zeros(lane.shape, tl.float32)  # which takes the 128 out again
        for i in tl.static_range(8):
            values += (plain[i] * (_X_SCALE / (1 << (i % 4 % 3 * 8))),)
            offset += plain[i] * (-128 / _RESULT_SCALE)

        new_accs: tl.tuple = ()
        block = pair * 17 + 8 * is_second
        for row in tl.static_range(BLOCK_N):
            row_words = words + tl.minimum(first_row + row, height - 1) * (K // 64 * 17)
            codes = row_words + (block + 1 + lane % 4)
            new_accs += (accs[row] + _lane_products(row_words + block, codes, lane, values, offset),)
        accs = new_accs

    joined = tl.join(tl.join(accs[0], accs[2]), tl.join(accs[1], accs[3]))  # so that one sum serves all rows
    return tl.reshape(tl.sum(joined, 0), (1, BLOCK_N)) * _RESULT_SCALE
