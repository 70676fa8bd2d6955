"""What the GPU kernels share: how they register, which types they take, and how they pick tiles."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.graph.tensor import Tensor
from sdrt.kernels.formats import Format
from sdrt.kernels.match import DeviceInfo, Match
from sdrt.kernels.registry import Test, kernel
from sdrt.kernels.triton_launch import wave_size
from sdrt.kernels.triton_start import TRITON_KINDS

TRITON_TYPES = {F32: tl.float32, F16: tl.float16, BF16: tl.bfloat16}


def capability(device: DeviceInfo) -> int:
    """NVIDIA's; 0 for another vendor's card."""
    return int(device.architecture.removeprefix("sm_")) if device.kind == "cuda" else 0


def has_matrix_units(device: DeviceInfo) -> bool:
    """That take BF16 and INT8."""
    return capability(device) >= 80 or device.architecture.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))


def gpu_kernel(
    name: str, op: Any, supports: Test = lambda match: True, kinds: Iterable[str] = TRITON_KINDS, **options: Any
) -> Any:
    """Ours need matrix units, index in 32 bits, and keep nothing outside their arguments."""

    def all_supported(match: Match) -> bool:
        operands = [tensor for tensor in (*match.inputs.values(), *match.outputs) if tensor is not None]
        return has_matrix_units(match.device) and all(tensor.size < 2**31 for tensor in operands) and supports(match)

    def register(prepare: Any) -> Any:
        for kind in kinds:
            kernel(f"{kind}.{name}", op, device=kind, **facts)(prepare)
        return prepare

    facts = {"priority": 10, "supports": all_supported, "replay_reusable": True, **options}
    return register


def either(dtypes: Iterable[DType], *orders: tuple[int, ...] | None) -> list[Format]:
    return [_format(dtype, order) for dtype in dict.fromkeys(dtypes) for order in orders or [None]]


_format = functools.cache(Format)


def unnarrowed(tensor: Tensor | None) -> list[DType]:
    """F32, or the type that the user gave: for residual streams, and all else that must keep its range."""
    return [F32, tensor.dtype] if tensor is not None and tensor.dtype in TRITON_TYPES else [F32]


def weight_type(weight: Tensor, compute: DType) -> DType:
    """A 16-bit weight stays so even in an F32 product, which widens it in registers."""
    return weight.dtype if compute is F32 and weight.dtype in TRITON_TYPES else compute


class Shape(NamedTuple):
    """Of a product."""

    rows: int
    width: int
    depth: int
    value_bytes: int
    totals: int = 1  # how many products a program keeps side by side
    batch: int = 1


class Tile(NamedTuple):
    BM: int
    BN: int
    BK: int
    num_warps: int
    num_stages: int
    resident: int = 0  # programs on a multiprocessor, where they stay and use its copy engine

    def programs(self, rows: int, columns: int) -> int:
        return -(-rows // self.BM) * -(-columns // self.BN)

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields[:5]}

    def __str__(self) -> str:
        return f"{self.BM}x{self.BN}x{self.BK}/{self.num_warps}w{self.num_stages}s" + "+" * self.resident


# For 16 bits and one product, from the largest. A tile's depth counts bytes, and its width is shared among products.
_TILES = [
    [Tile(128, 128, 64, 4, 3), Tile(128, 256, 64, 8, 3)],
    [Tile(64, 128, 64, 4, 4), Tile(64, 64, 128, 4, 3)],
    [Tile(64, 64, 128, 4, 4), Tile(64, 32, 128, 4, 4)],
    [Tile(32, 32, 256, 4, 3), Tile(64, 32, 128, 4, 4)],
]
_WIDEST, _PAIRED, _DEEPLY_STAGED = Tile(128, 256, 64, 8, 3, 1), Tile(128, 128, 64, 4, 3, 2), Tile(128, 128, 64, 8, 5, 1)
_RESIDENT_TILES = {1: [_PAIRED, _WIDEST], 2: [_WIDEST, _DEEPLY_STAGED, _PAIRED]}  # by the bytes of a value
# AMD's cards have 64 KiB of local memory and no asynchronous copies. Groups are as above, by the threads of a wave.
_AMD_TILES = {
    32: [[Tile(128, 128, 32, 8, 2), Tile(128, 64, 32, 4, 2)], [Tile(64, 64, 32, 4, 2), Tile(64, 64, 64, 4, 2)]],
    64: [[Tile(128, 128, 64, 4, 2), Tile(256, 128, 32, 8, 2)], [Tile(64, 64, 64, 4, 2), Tile(64, 64, 128, 4, 2)]],
}
_FEW_ROW_TILES = [Tile(16, 64, 128, 4, 4), Tile(16, 32, 256, 4, 3)]
_ONE_ROW_TILES = [Tile(1, 4, 512, 2, 1), Tile(1, 2, 2048, 4, 1), Tile(1, 8, 1024, 8, 1)]
_F32_TILES = [Tile(64, 64, 64, 4, 3)]
_SMALLEST = Tile(32, 32, 64, 4, 2)


def one_row_tiles(depth: int, decoding: bool) -> list[Tile]:
    """For a matrix times a vector, which leaves the matrix units out."""
    return no_deeper(_ONE_ROW_TILES if decoding else _ONE_ROW_TILES[:1], depth)


def no_deeper(tiles: Iterable[Tile], depth: int) -> list[Tile]:
    return list(dict.fromkeys(tile._replace(BK=min(tile.BK, power_of_two(depth))) for tile in tiles))


@functools.lru_cache(1024)
def product_tiles(device: DeviceInfo, shape: Shape, copy_engine: bool = False, least_width: int = 0) -> list[Tile]:
    """The largest that keep the card busy and fit its shared memory; the likeliest winner first."""

    def fitted(tile: Tile) -> Tile:
        sizes = (tile.BM, tile.BN // shape.totals, tile.BK * 2 // shape.value_bytes)
        height, width, depth = (
            min(max(size, 16), power_of_two(limit)) for size, limit in zip(sizes, shape, strict=False)
        )
        width, depth = max(width, least_width), max(depth, 32 // shape.value_bytes)
        stage = (height + width * shape.totals) * depth * shape.value_bytes
        return Tile(
            height,
            width,
            depth,
            tile.num_warps,
            max(min(tile.num_stages, device.shared_memory // stage, 2 if device.kind == "rocm" else 9), 1),
            tile.resident,
        )

    def busy(tile: Tile) -> bool:
        return shape.batch * fitted(tile).programs(shape.rows, shape.width) >= 0.6 * device.processors

    if shape.value_bytes == 4 or shape.rows <= 16:
        tiles = _F32_TILES if shape.value_bytes == 4 else _FEW_ROW_TILES
    else:
        groups = _AMD_TILES[wave_size(device.architecture)] if device.kind == "rocm" else _TILES
        tiles = next((group for group in groups if busy(group[0])), groups[-1])
        if (
            copy_engine
            and capability(device) >= 90
            and (resident := [*filter(busy, _RESIDENT_TILES[shape.value_bytes])])
        ):
            tiles = resident if busy(_WIDEST) else [*resident, _TILES[1][0]]
    # Only the compiler knows how much shared memory a kernel takes in all, so a smaller card gets a last resort.
    small_card = device.shared_memory < 200_000 or shape.value_bytes == 4
    return list(dict.fromkeys(map(fitted, [*tiles, *[_SMALLEST] * small_card])))


def power_of_two(size: int) -> int:
    """The least that holds `size` and that a matrix instruction takes."""
    return max(16, 1 << (size - 1).bit_length())


@tl.core.builtin
def on_amd(_semantic: Any = None) -> Any:
    return tl.constexpr(_semantic.builder.options.backend_name == "hip")


@triton.jit
def corner_of(tile: tl.tensor, M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> Any:
    """A tile's first row and column. Tiles go down bands of eight, which then share the L2 cache."""
    band = 8 * tl.cdiv(N, BN)
    first = tile // band * 8
    height = tl.minimum(tl.cdiv(M, BM) - first, 8)
    return (first + tile % band % height) * BM, tile % band // height * BN


@triton.jit
def tile_of(M: tl.tensor, N: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> Any:
    """This program's rows and columns."""
    row, column = corner_of(tl.program_id(0), M, N, BM, BN)
    return row + tl.arange(0, BM), column + tl.arange(0, BN)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor, COMPUTE: tl.constexpr) -> Any:
    """On NVIDIA's cards three TF32 products stand in for one in F32, at about its accuracy."""
    if COMPUTE == tl.float32:
        return tl.dot(a.to(COMPUTE), b.to(COMPUTE), total, input_precision="ieee" if on_amd() else "tf32x3")
    else:
        return tl.dot(a.to(COMPUTE), b.to(COMPUTE), total)
