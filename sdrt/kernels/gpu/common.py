"""What the GPU kernels share: how they register, which types they take, and how they pick tiles."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import triton
import triton.language as tl

from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.graph.tensor import Tensor
from sdrt.kernels.formats import Format
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Test, kernel
from sdrt.kernels.triton_launch import SharedMemoryError, TritonLaunch

T = TypeVar("T")

TRITON_TYPES = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16}


def gpu_kernel(name: str, op: Any, supports: Test = lambda match: True, **options: Any) -> Any:
    """Ours need tensor cores of sm_80 or later, index in 32 bits, and keep nothing outside their arguments."""

    def all_supported(match: Match) -> bool:
        operands = [tensor for tensor in (*match.inputs.values(), *match.outputs) if tensor is not None]
        recent = int(match.device.architecture.removeprefix("sm_")) >= 80
        return recent and all(tensor.size < 2**31 for tensor in operands) and supports(match)

    options = {"priority": 10, **options}
    return kernel(f"cuda.{name}", op, device="cuda", supports=all_supported, replay_reusable=True, **options)


def either(dtypes: Iterable[DType], *orders: tuple[int, ...] | None) -> list[Format]:
    return [Format(dtype, order) for dtype in dict.fromkeys(dtypes) for order in orders or [None]]


def unnarrowed(tensor: Tensor | None) -> list[DType]:
    """F32, or the type that the user gave: for residual streams, and all else that must keep its range."""
    return [F32, tensor.dtype] if tensor is not None and tensor.dtype in TRITON_TYPES else [F32]


def weight_type(weight: Tensor, compute: DType) -> DType:
    """A 16-bit weight stays so even in an F32 product, which widens it in registers."""
    return weight.dtype if compute is F32 and weight.dtype in TRITON_TYPES else compute


def first_that_fits(candidates: Iterable[T], launch: Callable[[T], TritonLaunch]) -> TritonLaunch:
    """Only the compiler knows how much shared memory a configuration takes."""
    *preferred, smallest = candidates
    for candidate in preferred:
        with contextlib.suppress(SharedMemoryError):
            return launch(candidate)
    return launch(smallest)


class Tile(NamedTuple):
    BM: int
    BN: int
    BK: int
    num_warps: int
    num_stages: int

    def programs(self, rows: int, columns: int) -> int:
        return -(-rows // self.BM) * -(-columns // self.BN)


_TILES_16: Sequence[Tile] = [
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 64, 64, 4, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 32, 128, 4, 4),
    Tile(16, 32, 128, 4, 4),
]
_TILES_32: Sequence[Tile] = [Tile(64, 64, 32, 4, 3), Tile(32, 32, 32, 4, 3)]


def product_tiles(match: Match, compute: DType, rows: int, columns: int, depth: int, batch: int = 1) -> Iterator[Tile]:
    """The largest tile that keeps the card busy, then smaller ones."""
    tiles = _TILES_32 if compute is F32 else _TILES_16
    clamp = functools.partial(_clamped, rows=rows, columns=columns, depth=depth)
    busy = (
        i
        for i, tile in enumerate(tiles)
        if batch * clamp(tile).programs(rows, columns) >= 0.9 * match.device.processors
    )
    for tile in map(clamp, tiles[next(busy, -1) :]):
        yield from (tile, tile._replace(num_stages=2))


def _clamped(tile: Tile, rows: int, columns: int, depth: int) -> Tile:
    sizes = (min(size, power_of_two(limit)) for size, limit in zip(tile, (rows, columns, depth), strict=False))
    return Tile(*sizes, tile.num_warps, tile.num_stages)  # type: ignore[call-arg]


def power_of_two(size: int) -> int:
    """The least that holds `size` and that a matrix instruction takes."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def tile_of(M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> Any:
    """This program's rows and columns. Programs go down bands of eight row tiles, which then share the L2 cache."""
    band = 8 * tl.cdiv(N, BN)
    first = tl.program_id(0) // band * 8
    height = tl.minimum(tl.cdiv(M, BM) - first, 8)
    inside = tl.program_id(0) % band
    return (first + inside % height) * BM + tl.arange(0, BM), inside // height * BN + tl.arange(0, BN)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor, COMPUTE: tl.constexpr) -> Any:
    """Three TF32 products stand in for one in F32, at about its accuracy."""
    if COMPUTE == tl.float32:
        return tl.dot(a.to(COMPUTE), b.to(COMPUTE), total, input_precision="tf32x3")
    else:
        return tl.dot(a.to(COMPUTE), b.to(COMPUTE), total)


@triton.jit
def finish(
    total: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    addend_rows: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    """Add the bias and the addend to a tile, and store it."""
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < N)[None, :]
    if addend is not None:
        total += tl.load(addend + addend_rows[:, None] + columns[None, :], inside).to(tl.float32)
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(out.dtype.element_ty), inside)
