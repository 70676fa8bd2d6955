"""Matrices with a scale for each block of values: block-scaled FP8, NVFP4 and MXFP8.

They are decoded to F16, and nothing is read until a device asks for the values. A ValueError says
that a layer's tensors do not fit one another.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdrt import host
from sdrt.graph.dtypes import F16, Shape
from sdrt.graph.scaled import E4M3, E5M2
from sdrt.graph.weight import Weight, derived_weight, row_runs, stored_bytes

Floats: TypeAlias = NDArray[np.float32]
Rows: TypeAlias = NDArray[np.intp]

_BYTES = np.arange(256, dtype=np.uint8)
# The value of each byte. Looking them up is several times quicker than converting.
_FP8_VALUES = {dtype: _BYTES.view(dtype.numpy).astype(np.float32) for dtype in (E4M3, E5M2)}
_E8M0_VALUES = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)
_E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E2M1_PAIRS = np.stack([_E2M1_VALUES[_BYTES >> 4], _E2M1_VALUES[_BYTES & 15]], axis=-1)  # the even column is high

_NVFP4_BLOCK = 16
_MXFP8_BLOCK = 32
_TILE_ROWS = 128
_TILE_COLUMNS = 4


def block_scaled_fp8(codes: Weight, scales: Weight, block: Sequence[int] | None) -> Weight:
    """Multiply each block of FP8 codes by its scale.

    `block` is its height and width, if a configuration gives them.
    """
    grid = scales.shape[:2] if scales.shape[2:] == (1,) else scales.shape  # some trainers keep a last axis of 1
    if codes.dtype not in _FP8_VALUES or codes.ndim != 2 or len(grid) != 2 or not scales.size:
        raise ValueError(f"its scales of shape {scales.shape} do not fit a weight of shape {codes.shape}")
    if block:
        height, width = block
    else:
        height = _block_length(codes.shape[0], grid[0])
        width = _block_length(codes.shape[1], grid[1])
    if (_block_count(codes.shape[0], height), _block_count(codes.shape[1], width)) != grid or width == 1:
        raise ValueError(f"its scales of shape {scales.shape} do not fit a weight of shape {codes.shape}")

    def row_scales(rows: Rows) -> Floats:
        picked = scales.numpy().reshape(grid)[rows // height]
        return _E8M0_VALUES[picked] if scales.dtype == "u8" else picked.astype(np.float32)

    return _decoded(codes, _FP8_VALUES[codes.dtype], width, row_scales)


def nvfp4(codes: Weight, scales: Weight, tensor_scale: Weight) -> Weight:
    """Decode two E2M1 values a byte, with a tiled E4M3 scale for each 16 and one scale for the whole matrix."""
    if codes.ndim != 2 or codes.dtype != "u8" or scales.dtype not in (E4M3, "u8"):
        raise ValueError(f"its weight is {codes.dtype} of shape {codes.shape}, with scales of {scales.dtype}")
    untiled = _untiler(scales, len(codes), _block_count(2 * codes.shape[1], _NVFP4_BLOCK))

    def row_scales(rows: Rows) -> Floats:
        return _FP8_VALUES[E4M3][untiled(rows)] * np.float32(tensor_scale.numpy().item())

    return _decoded(codes, _E2M1_PAIRS, _NVFP4_BLOCK, row_scales)


def mxfp8(codes: Weight, scales: Weight) -> Weight:
    """Decode E4M3 values, with a tiled power of two for each 32."""
    if codes.ndim != 2 or codes.dtype not in (E4M3, "u8") or scales.dtype != "u8":
        raise ValueError(f"its weight is {codes.dtype} of shape {codes.shape}, with scales of {scales.dtype}")
    untiled = _untiler(scales, len(codes), _block_count(codes.shape[1], _MXFP8_BLOCK))
    return _decoded(codes, _FP8_VALUES[E4M3], _MXFP8_BLOCK, lambda rows: _E8M0_VALUES[untiled(rows)])


def _block_count(length: int, block: int) -> int:
    """Count the blocks along an axis. The last may be short."""
    return -(-length // block)


def _block_length(length: int, count: int) -> int:
    """Infer the length of `count` blocks along an axis.

    It is the power of two that gives so many, or else an equal share.
    """
    shortest = max(_block_count(length, count), 1)
    power_of_two = 1 << (shortest - 1).bit_length()
    return power_of_two if _block_count(length, power_of_two) == count else max(length // count, 1)


def _untiler(scales: Weight, row_count: int, column_count: int) -> Callable[[Rows], NDArray[np.uint8]]:
    """Make a function that reads rows of one-byte scales out of cuBLAS's tiles of 128 by 4."""
    tile_rows = _block_count(row_count, _TILE_ROWS)
    tile_columns = _block_count(column_count, _TILE_COLUMNS)
    if scales.size != tile_rows * _TILE_ROWS * tile_columns * _TILE_COLUMNS:
        raise ValueError(f"its scales of shape {scales.shape} are not the tiles for {row_count} rows of {column_count}")

    def untiled(rows: Rows) -> NDArray[np.uint8]:
        tiles = stored_bytes(scales).reshape(tile_rows, tile_columns, 32, 4, _TILE_COLUMNS)
        within = rows % _TILE_ROWS
        picked = tiles[rows // _TILE_ROWS, :, within % 32, within // 32]
        return picked.reshape(len(rows), -1)[:, :column_count]

    return untiled


def _decoded(codes: Weight, table: Floats, block_width: int, row_scales: Callable[[Rows], Floats]) -> Weight:
    """Make an F16 weight of codes times scales.

    `table` gives each byte's value or values, and `row_scales` the scales of some rows' blocks.
    """
    width = codes.shape[1] * table[0].size
    if not codes.size:
        raise ValueError(f"its weight has shape {codes.shape}")

    def decode(rows: Rows) -> Floats:
        raw = stored_bytes(codes).reshape(codes.shape)[rows]
        values: Floats = table.take(raw, axis=0).reshape(len(rows), width)
        scales = row_scales(rows).repeat(min(block_width, width), axis=1)
        values *= scales[:, :width]  # the last block may be short
        return values

    return _rows_in_f16(codes, np.arange(len(codes)), width, decode)


def _rows_in_f16(codes: Weight, rows: Rows, width: int, decode: Callable[[Rows], Floats]) -> Weight:
    """Make a weight of these rows, which are decoded on all cores when it is read."""
    shape: Shape = (len(rows), width)

    def make() -> NDArray[Any]:
        result = np.empty(shape, np.float16)

        def fill(run: slice) -> None:
            result[run] = decode(rows[run])

        with ThreadPoolExecutor(host.cpu_count()) as pool:
            list(pool.map(fill, row_runs(shape)))
        return result

    def pick_rows(start: int, stop: int) -> Weight:
        return _rows_in_f16(codes, rows[start:stop], width, decode)

    return derived_weight(codes, shape, F16, make, pick_rows)
