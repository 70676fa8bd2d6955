"""What the GPU kernels share: how they register, which types they take, and a few Triton functions."""

import functools
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl

from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.graph.tensor import Tensor
from sdrt.kernels.formats import Format, aligned
from sdrt.kernels.match import DeviceInfo, Match, Pointer
from sdrt.kernels.registry import Test, kernel
from sdrt.kernels.triton_start import TRITON_KINDS

TRITON_TYPES = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16}
MAX_GRID_SIZE = 65535  # along the second and third axes
TMA_DESCRIPTOR_BYTES = 128
LOG2_E = tl.constexpr(1.4426950408889634)
# Adding 1.5 * 2**23 to a float rounds it to a whole number, half to even, and leaves that in its
# lowest bits.
ROUNDING_OFFSET = tl.constexpr(12582912.0)

_AMD_WITH_TENSOR_CORES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_cached_format = functools.cache(Format)


def capability(device: DeviceInfo) -> int:
    """Return NVIDIA's compute capability, such as 90, or 0 for another vendor's card."""
    return int(device.architecture.removeprefix("sm_")) if device.kind == "cuda" else 0


def has_tensor_cores(device: DeviceInfo) -> bool:
    """Say whether the card has matrix instructions that take BF16 and INT8."""
    return capability(device) >= 80 or device.architecture.startswith(_AMD_WITH_TENSOR_CORES)


def gpu_kernel(
    name: str,
    op: Any,
    supports: Test = lambda match: True,
    kinds: Iterable[str] = TRITON_KINDS,
    **options: Any,
) -> Any:
    """Register the decorated `prepare` function for each kind of card, as `cuda.NAME` and so on.

    Our kernels need tensor cores, index in 32 bits, and keep nothing outside their arguments.
    """

    def all_supported(match: Match) -> bool:
        operands = (*match.inputs.values(), *match.outputs)
        fits_int32 = all(tensor.size < 2**31 for tensor in operands if tensor is not None)
        needed = {"tensor cores": has_tensor_cores(match.device), "tensors of under 2**31 values": fits_int32}
        return match.needs(needed) and supports(match)

    options = {"priority": 10, "supports": all_supported, "replay_reusable": True, **options}

    def register(prepare: Any) -> Any:
        for kind in kinds:
            kernel(f"{kind}.{name}", op, device=kind, **options)(prepare)
        return prepare

    return register


def formats_of(dtypes: Iterable[DType], *orders: tuple[int, ...] | None) -> list[Format]:
    """List each type in each order of axes (by default, C's), best first and without repeats."""
    unique_dtypes = dict.fromkeys(dtypes)
    return [_cached_format(dtype, order) for dtype in unique_dtypes for order in orders or [None]]


def lossless_types(tensor: Tensor | None) -> list[DType]:
    """List F32 and the type that the user gave: for residual streams, and all else that must keep its range."""
    if tensor is not None and tensor.dtype in TRITON_TYPES:
        return [F32, tensor.dtype]
    return [F32]


def row_scales(match: Match, operand: str | int, first_row: int = 0) -> Pointer | None:
    """Point at the scales that follow an input's or an output's 8-bit codes."""
    tensor = match[operand] if isinstance(operand, str) else match.outputs[operand]
    return match.pointer(operand, aligned(tensor.size) + 4 * first_row, F32)


def weight_type(weight: Tensor, compute: DType) -> DType:
    """Choose the type to keep a weight in.

    16 bits stay so even in an F32 product, which widens them in registers.
    """
    return weight.dtype if compute is F32 and weight.dtype in TRITON_TYPES else compute


def padded_size(size: int) -> int:
    """Round up to a block size that `tl.dot` takes: a power of two, and at least 16."""
    return max(16, 1 << (size - 1).bit_length())


@tl.core.builtin
def on_amd(_semantic: Any = None) -> Any:
    """Say, inside a Triton function, whether it is being compiled for an AMD card."""
    return tl.constexpr(_semantic.builder.options.backend_name == "hip")


@triton.jit
def tile_origin(
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr = 8,
) -> Any:
    """Turn a tile's number into its first row and column.

    This is grouped ordering: tiles go down the columns of a group of GROUP_M rows of tiles, and so
    share the L2 cache.
    """
    tiles_in_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_tile_m = tile // tiles_in_group * GROUP_M
    group_height = tl.minimum(tl.cdiv(M, BLOCK_M) - first_tile_m, GROUP_M)
    in_group = tile % tiles_in_group
    first_row = (first_tile_m + in_group % group_height) * BLOCK_M
    first_column = in_group // group_height * BLOCK_N
    return first_row, first_column


@triton.jit
def tile_offsets(M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Any:
    """Return the rows and the columns of this program's tile."""
    first_row, first_column = tile_origin(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    return first_row + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_N)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor, COMPUTE: tl.constexpr) -> Any:
    """Return acc + a @ b, multiplying in the type COMPUTE.

    On NVIDIA's cards three TF32 products stand in for one in F32, at about its accuracy.
    """
    if COMPUTE == tl.float32:
        PRECISION: tl.constexpr = "ieee" if on_amd() else "tf32x3"
        return tl.dot(a.to(COMPUTE), b.to(COMPUTE), acc, input_precision=PRECISION)
    else:
        return tl.dot(a.to(COMPUTE), b.to(COMPUTE), acc)
