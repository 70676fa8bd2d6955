"""Dequantising weights where they lie: ggml's blocks, and 8-bit codes.

The unit of work is a run: 16 consecutive values. Runs are numbered from the weight's start, and
each type's function takes a vector of those numbers and returns (runs, 16).
"""

from typing import Any

import triton
import triton.language as tl

from sdrt.graph.tensor import Tensor
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.triton_launch import TritonLaunch

BLOCK_TYPES = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_K", "q5_K", "q6_K")
_RUNS_PER_PROGRAM = 256


@triton.jit
def _load_f16(ptrs: tl.tensor) -> Any:
    return tl.load(ptrs.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _load_16_bytes(ptrs: tl.tensor) -> Any:
    """Load (ptrs, 16) unsigned bytes.

    They are read in pairs, as blocks are aligned to two bytes and no more.
    """
    pairs = tl.load(ptrs.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, 8)[None, :]).to(tl.int32)
    return tl.reshape(tl.join(pairs & 255, pairs >> 8), (ptrs.shape[0], 16))


@triton.jit
def _q8_0(w: tl.tensor, runs: tl.tensor) -> Any:
    """Decode blocks of 34 bytes: an F16 scale and 32 signed codes."""
    block = w + runs // 2 * 34
    codes = _load_16_bytes(block + 2 + runs % 2 * 16) << 24 >> 24  # the shifts extend the sign
    return codes * _load_f16(block)[:, None]


@triton.jit
def _q4_or_q5(w: tl.tensor, runs: tl.tensor, KIND: tl.constexpr) -> Any:
    """Decode Q4_0, Q4_1, Q5_0 or Q5_1.

    A block has an F16 scale, perhaps an F16 minimum, perhaps 4 bytes of fifth bits, and 16 bytes of
    codes. Its first run is their low nibbles, and its second the high ones.
    """
    FIVE_BITS: tl.constexpr = KIND == "q5_0" or KIND == "q5_1"
    HAS_MINIMUM: tl.constexpr = KIND == "q4_1" or KIND == "q5_1"
    HEADER_BYTES: tl.constexpr = 4 if HAS_MINIMUM else 2
    FIFTH_BIT_BYTES: tl.constexpr = 4 if FIVE_BITS else 0
    block = w + runs // 2 * (HEADER_BYTES + FIFTH_BIT_BYTES + 16)
    half = runs % 2
    packed = _load_16_bytes(block + HEADER_BYTES + FIFTH_BIT_BYTES)
    codes = (packed >> (4 * half)[:, None]) & 15
    if FIVE_BITS:
        fifth_bits = tl.load((block + HEADER_BYTES + 2 * half).to(tl.pointer_type(tl.uint16))).to(tl.int32)
        codes |= ((fifth_bits[:, None] >> tl.arange(0, 16)[None, :]) & 1) << 4
    if HAS_MINIMUM:
        return codes * _load_f16(block)[:, None] + _load_f16(block + 2)[:, None]
    else:
        return (codes - (16 if FIVE_BITS else 8)) * _load_f16(block)[:, None]


@triton.jit
def _q4_k_or_q5_k(w: tl.tensor, runs: tl.tensor, FIVE_BITS: tl.constexpr) -> Any:
    """Decode blocks of eight groups of 32 values, each with a 6-bit scale and minimum.

    A run is half a group.

    A block has two F16 factors, 12 bytes of scales and minima, perhaps 32 bytes of fifth bits, and
    128 of codes.
    """
    FIFTH_BIT_BYTES: tl.constexpr = 32 if FIVE_BITS else 0
    block_start = runs // 16 * (144 + FIFTH_BIT_BYTES)
    group = runs // 2 % 8
    half = runs % 2

    # Groups 0-3 have the low six bits of a byte. Groups 4-7 have a nibble, under that byte's two
    # other bits.
    scale_ptrs = w + block_start + 4 + group % 4
    scale_byte = tl.load(scale_ptrs).to(tl.int32)
    minimum_byte = tl.load(scale_ptrs + 4).to(tl.int32)
    nibbles = tl.load(scale_ptrs + 8).to(tl.int32)
    scale_code = tl.where(group < 4, scale_byte & 63, (nibbles & 15) | (scale_byte >> 6 << 4))
    scale = scale_code * _load_f16(w + block_start)
    minimum_code = tl.where(group < 4, minimum_byte & 63, (nibbles >> 4) | (minimum_byte >> 6 << 4))
    minimum = minimum_code * _load_f16(w + block_start + 2)

    offsets = (block_start + 16 + 16 * half)[:, None] + tl.arange(0, 16)[None, :]
    packed = tl.load(w + offsets + (FIFTH_BIT_BYTES + group // 2 * 32)[:, None]).to(tl.int32)
    codes = (packed >> (group % 2 * 4)[:, None]) & 15
    if FIVE_BITS:
        fifth_bits = tl.load(w + offsets).to(tl.int32)
        codes |= ((fifth_bits >> group[:, None]) & 1) << 4
    return codes * scale[:, None] - minimum[:, None]


@triton.jit
def _q6_k(w: tl.tensor, runs: tl.tensor) -> Any:
    """Decode blocks of 128 bytes of low bits, 64 of high bits, an INT8 scale for each run, and an F16 factor.

    Each side of a block has four quarters of 32 values, which share its 64 bytes of low bits and 32
    of high ones.
    """
    block = w + runs // 16 * 210
    side = runs // 8 % 2
    quarter = runs // 2 % 4
    half = runs % 2
    low_bytes = _load_16_bytes(block + side * 64 + quarter % 2 * 32 + half * 16)
    low = (low_bytes >> (quarter // 2 * 4)[:, None]) & 15
    high_bytes = _load_16_bytes(block + 128 + side * 32 + half * 16)
    high = (high_bytes >> (quarter * 2)[:, None]) & 3
    scale = tl.load(block + 192 + runs % 16).to(tl.int8, bitcast=True) * _load_f16(block + 208)
    return ((low | (high << 4)) - 32) * scale[:, None]


@triton.jit
def _int8_or_fp8(w: tl.tensor, runs: tl.tensor, KIND: tl.constexpr) -> Any:
    """Decode a byte for each value."""
    codes = tl.load(w + runs[:, None] * 16 + tl.arange(0, 16)[None, :])
    if KIND == "int8":
        return codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif KIND == "fp8":  # E4M3 is moved into an F16, whose exponent has a bias that is greater by 8
        magnitude = (codes.to(tl.uint16) & 127) << 7
        sign = (codes.to(tl.uint16) & 128) << 8
        bits = magnitude | sign
        is_nan = (codes & 127) == 127
        return tl.where(is_nan, float("nan"), bits.to(tl.float16, bitcast=True).to(tl.float32) * 256)
    else:  # E5M2 is the upper byte of an F16
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_runs(w: tl.tensor, runs: tl.tensor, KIND: tl.constexpr) -> Any:
    """Dequantise these runs of a weight of any KIND to F32.

    The row scales of 8-bit weights are left out.
    """
    if KIND == "q8_0":
        return _q8_0(w, runs)
    elif KIND == "q4_K" or KIND == "q5_K":
        return _q4_k_or_q5_k(w, runs, KIND == "q5_K")
    elif KIND == "q6_K":
        return _q6_k(w, runs)
    elif KIND == "int8" or KIND == "fp8" or KIND == "fp8_e5m2":
        return _int8_or_fp8(w, runs, KIND)
    else:
        return _q4_or_q5(w, runs, KIND)


@triton.jit(do_not_specialize=["run_count"])
def dequantise(
    w: tl.tensor,
    out: tl.tensor,
    run_count: tl.tensor,
    KIND: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Write a whole weight out in floats. A program has RUNS runs."""
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    values = load_runs(w, tl.minimum(runs, run_count - 1), KIND).to(out.dtype.element_ty)
    tl.store(out + runs[:, None] * 16 + tl.arange(0, 16)[None, :], values, (runs < run_count)[:, None])


def dequantise_launch(
    match: Match,
    weight: Tensor,
    source: Pointer | None,
    out: Pointer | None,
) -> TritonLaunch:
    """Compile the launch that dequantises all of `weight`, from `source` into `out`."""
    run_count = weight.size // 16
    grid = [triton.cdiv(run_count, _RUNS_PER_PROGRAM)]
    return TritonLaunch(match, dequantise, grid, source, out, run_count, weight.dtype.name, _RUNS_PER_PROGRAM)
