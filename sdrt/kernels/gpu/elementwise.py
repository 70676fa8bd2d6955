"""Comparisons, selection, rounding and integer arithmetic, with NumPy's results."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels.gpu.common import gpu_kernel
from sdrt.kernels.match import Match
from sdrt.kernels.triton_launch import TritonLaunch

_BLOCK = 1024


@triton.jit
def _floored_divmod(a: tl.tensor, b: tl.tensor) -> Any:
    """Divide as Python does, but give zeros where b is 0. In 64 bits, nothing overflows."""
    divisor = tl.where(b == 0, 1, b).to(tl.int64)
    remainder = (a.to(tl.int64) % divisor + divisor) % divisor
    return tl.where(b == 0, 0, (a.to(tl.int64) - remainder) // divisor), remainder


@triton.jit
def _round_to_even(x: tl.tensor) -> Any:
    below = tl.floor(x)
    is_odd = tl.floor(below / 2) * 2 != below
    return tl.where((x > below + 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


@triton.jit
def _formula(a: tl.tensor, b: tl.tensor, OPERATION: tl.constexpr) -> Any:
    if OPERATION == "less":
        result = a < b
    elif OPERATION == "less_equal":
        result = a <= b
    elif OPERATION == "equal":
        result = a == b
    elif OPERATION == "not_equal":
        result = ~(a == b)
    elif OPERATION == "maximum":
        result = tl.where((a > b) | ~(a == a), a, b)
    elif OPERATION == "minimum":
        result = tl.where((a < b) | ~(a == a), a, b)
    elif OPERATION == "add":
        result = a + b
    elif OPERATION == "subtract":
        result = a - b
    elif OPERATION == "multiply":
        result = a * b
    elif OPERATION == "floor_divide":
        result, _ = _floored_divmod(a, b)
    elif OPERATION == "remainder":
        _, result = _floored_divmod(a, b)
    elif OPERATION == "round":
        result = _round_to_even(a)
    else:
        result = tl.erf(a)
    return result


@triton.jit(do_not_specialize=["count"])
def apply(
    a: tl.tensor,
    b: tl.tensor,
    condition: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    CONDITION_STRIDE: tl.constexpr,
    OPERATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has a BLOCK of elements. An operand of one value has the stride 0."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    first = tl.load(a + offsets * A_STRIDE, mask, 0)
    second = first if b is None else tl.load(b + offsets * B_STRIDE, mask, 0)
    if OPERATION == "where":
        result = tl.where(tl.load(condition + offsets * CONDITION_STRIDE, mask, 0) != 0, first, second)
    else:
        result = _formula(first, second, OPERATION)
    tl.store(out + offsets, result.to(out.dtype.element_ty), mask)


@gpu_kernel("elementwise", "sdrt.elementwise")
def elementwise(match: Match) -> TritonLaunch:
    count = match.outputs[0].size
    pointers = [*map(match.pointer, match.inputs), match.pointer(0)]
    strides = [int(tensor is not None and tensor.size > 1) for tensor in match.inputs.values()]
    grid = [triton.cdiv(count, _BLOCK)]
    return TritonLaunch(match, apply, grid, *pointers, count, *strides, match.attrs()["operation"], _BLOCK)
