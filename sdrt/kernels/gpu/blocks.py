"""Decoding quantised weights where they lie: ggml's blocks, and 8-bit codes."""

from typing import Any

import triton
import triton.language as tl

BLOCK_TYPES = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_K", "q5_K", "q6_K")


@triton.jit
def _half(at: tl.tensor) -> Any:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _bytes(at: tl.tensor, COUNT: tl.constexpr) -> Any:
    """A run from each address, as (addresses, COUNT). Blocks are aligned to two bytes and no more."""
    pairs = tl.load(at.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, COUNT // 2)[None, :]).to(tl.int32)
    return tl.reshape(tl.join(pairs & 255, pairs >> 8), (at.shape[0], COUNT))


@triton.jit
def _small(w: tl.tensor, runs: tl.tensor, KIND: tl.constexpr) -> Any:
    """Four or five bits. A run is the low halves of a block's 16 bytes, or the high ones."""
    FIVE: tl.constexpr = KIND == "q5_0" or KIND == "q5_1"
    OFFSET: tl.constexpr = KIND == "q4_1" or KIND == "q5_1"
    START: tl.constexpr = 2 + 2 * OFFSET
    block, half = w + runs // 2 * (START + 4 * FIVE + 16), runs % 2
    codes = _bytes(block + START + 4 * FIVE, 16) >> (4 * half)[:, None] & 15
    if FIVE:
        fifths = tl.load((block + START + 2 * half).to(tl.pointer_type(tl.uint16))).to(tl.int32)
        codes |= (fifths[:, None] >> tl.arange(0, 16)[None, :] & 1) << 4
    if OFFSET:
        return codes * _half(block)[:, None] + _half(block + 2)[:, None]
    else:
        return (codes - (16 if FIVE else 8)) * _half(block)[:, None]


@triton.jit
def _k_quant(w: tl.tensor, runs: tl.tensor, FIVE: tl.constexpr) -> Any:
    """Eight groups of 32 in a block, each with a 6-bit scale and minimum. A run is half a group."""
    block, group, half = runs // 16 * (176 if FIVE else 144), runs // 2 % 8, runs % 2
    packed = w + block + 4 + group % 4
    first, second, third = (
        tl.load(packed).to(tl.int32),
        tl.load(packed + 4).to(tl.int32),
        tl.load(packed + 8).to(tl.int32),
    )
    scale = tl.where(group < 4, first & 63, third & 15 | first >> 6 << 4) * _half(w + block)
    least = tl.where(group < 4, second & 63, third >> 4 | second >> 6 << 4) * _half(w + block + 2)
    at = (block + 16 + 16 * half)[:, None] + tl.arange(0, 16)[None, :]
    codes = tl.load(w + at + (32 * FIVE + group // 2 * 32)[:, None]).to(tl.int32) >> (group % 2 * 4)[:, None] & 15
    if FIVE:
        codes |= (tl.load(w + at).to(tl.int32) >> group[:, None] & 1) << 4
    return codes * scale[:, None] - least[:, None]


@triton.jit
def _q6_k(w: tl.tensor, runs: tl.tensor) -> Any:
    """Each half of a block has four quarters of 32, which share its 64 bytes of low bits and 32 of high ones."""
    block, side, quarter, half = w + runs // 16 * 210, runs // 8 % 2, runs // 2 % 4, runs % 2
    low = _bytes(block + side * 64 + quarter % 2 * 32 + half * 16, 16) >> (quarter // 2 * 4)[:, None] & 15
    high = _bytes(block + 128 + side * 32 + half * 16, 16) >> (quarter * 2)[:, None] & 3
    scale = tl.load(block + 192 + runs % 16).to(tl.int8, bitcast=True) * _half(block + 208)
    return ((low | high << 4) - 32) * scale[:, None]


@triton.jit
def decoded(w: tl.tensor, runs: tl.tensor, KIND: tl.constexpr) -> Any:
    """These runs of 16 values, counted from the weight's start, as (runs, 16) in F32. Row scales are left out."""
    if KIND == "q8_0":
        block = w + runs // 2 * 34
        return (_bytes(block + 2 + runs % 2 * 16, 16) << 24 >> 24) * _half(block)[:, None]
    elif KIND == "q4_K" or KIND == "q5_K":
        return _k_quant(w, runs, KIND == "q5_K")
    elif KIND == "q6_K":
        return _q6_k(w, runs)
    elif KIND == "int8" or KIND == "fp8" or KIND == "fp8_e5m2":
        codes = tl.load(w + runs[:, None] * 16 + tl.arange(0, 16)[None, :])
        if KIND == "int8":
            return codes.to(tl.int8, bitcast=True).to(tl.float32)
        elif KIND == "fp8":  # moved into an F16, whose exponent has a bias that is greater by 8
            bits = (codes.to(tl.uint16) & 127) << 7 | (codes.to(tl.uint16) & 128) << 8
            return tl.where(codes & 127 == 127, float("nan"), bits.to(tl.float16, bitcast=True).to(tl.float32) * 256)
        else:
            return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        return _small(w, runs, KIND)


@triton.jit(do_not_specialize=["count"])
def decode(w: tl.tensor, out: tl.tensor, count: tl.tensor, KIND: tl.constexpr, RUNS: tl.constexpr) -> None:
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    values = decoded(w, tl.minimum(runs, count - 1), KIND).to(out.dtype.element_ty)
    tl.store(out + runs[:, None] * 16 + tl.arange(0, 16)[None, :], values, (runs < count)[:, None])
