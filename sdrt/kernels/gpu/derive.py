"""Computing a weight from another as it is loaded: decoding, merging a LoRA, balancing, rotating and quantising.

This kernel is no part of a graph. The weight loader launches it on each slab of rows that it has uploaded.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sdrt.ggml.driver import Driver
from sdrt.graph.dtypes import DType
from sdrt.kernels.compiling import Parameter
from sdrt.kernels.gpu import blocks, common, tile_ops
from sdrt.kernels.gpu.common import ROUNDING_OFFSET, TRITON_TYPES
from sdrt.kernels.match import DeviceInfo
from sdrt.kernels.triton_launch import launcher_outside_graphs, pointer_type

_BLOCK_M = tl.constexpr(16)
_BLOCK_N = tl.constexpr(256)  # the largest group that is rotated together
_compiling = threading.Lock()


@triton.jit
def _tile(
    source: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    balance: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    N: tl.tensor,
    rank: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    LOW_RANK: tl.constexpr,
    BALANCED: tl.constexpr,
) -> Any:
    """Return rotate((source + up @ down) / balance) in F32, at these rows and from the column `start`."""
    columns = start + tl.arange(0, _BLOCK_N)[None, :]
    if KIND == "floats":
        x = tl.load(source + rows * N + columns, columns < N, 0.0).to(tl.float32)
    else:
        runs = rows * (N // 16) + tl.minimum(start // 16 + tl.arange(0, _BLOCK_N // 16), N // 16 - 1)[None, :]
        x = blocks.load_runs(source, tl.reshape(runs, (_BLOCK_M * _BLOCK_N // 16,)), KIND)
        x = tl.where(columns < N, tl.reshape(x, (_BLOCK_M, _BLOCK_N)), 0.0)
    if LOW_RANK:
        change = tl.zeros((_BLOCK_M, _BLOCK_N), tl.float32)
        for first in range(0, rank, 16):
            ranks = first + tl.arange(0, 16)
            a = tl.load(up + rows * rank + ranks[None, :], (ranks < rank)[None, :], 0.0)
            b = tl.load(down + ranks[:, None] * N + columns, (ranks < rank)[:, None] & (columns < N), 0.0)
            change = tl.dot(a, b, change, input_precision="ieee")
        x += change
    if BALANCED:
        x = tl.div_rn(x, tl.load(balance + columns, columns < N, 1.0))
    if GROUP:
        x = tile_ops.hadamard_rotate(x, GROUP)
    return x


@triton.jit
def derive_weight(
    source: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    balance: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    rank: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    LOW_RANK: tl.constexpr,
    BALANCED: tl.constexpr,
    MAX_CODE: tl.constexpr,
) -> None:
    """Write _BLOCK_M rows. With a MAX_CODE they are quantised, and a first pass finds each row's scale."""
    own_rows = (tl.program_id(0) * _BLOCK_M + tl.arange(0, _BLOCK_M))[:, None]
    rows = tl.minimum(own_rows, M - 1)
    if MAX_CODE:
        largest = tl.zeros((_BLOCK_M, _BLOCK_N), tl.float32)
        for start in range(0, N, _BLOCK_N):
            magnitude = tl.abs(_tile(source, down, up, balance, rows, start, N, rank, KIND, GROUP, LOW_RANK, BALANCED))
            magnitude = tl.where(magnitude == magnitude, magnitude, float("inf"))  # so that a NaN is not lost
            largest = tl.maximum(largest, magnitude)
        scale = tl.maximum(tl.div_rn(tl.max(largest, 1, keep_dims=True), 1.0 * MAX_CODE), 1e-30)
        tl.store(scales + own_rows, scale, own_rows < M)

    for start in range(0, N, _BLOCK_N):
        x = _tile(source, down, up, balance, rows, start, N, rank, KIND, GROUP, LOW_RANK, BALANCED)
        columns = start + tl.arange(0, _BLOCK_N)[None, :]
        if GROUP:
            columns = tile_ops.rotated_columns(columns, GROUP)
        if MAX_CODE:
            x = tl.div_rn(x, scale)
        if out.dtype.element_ty == tl.int8:
            x = (x + ROUNDING_OFFSET).to(tl.int32, bitcast=True)
        tl.store(out + own_rows * N + columns, x.to(out.dtype.element_ty), (own_rows < M) & (columns < N))


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    source: DType
    target: DType
    group: int
    low_rank: bool
    balanced: bool


class Slab(NamedTuple):
    """The arguments of one launch: addresses on the device, and sizes."""

    source: int
    down: int
    up: int
    balance: int
    out: int
    scales: int
    rows: int
    width: int
    rank: int


_MAX_CODES = {"int8": 127, "fp8": 448}


def supports(device: DeviceInfo, source: DType, target: DType, width: int) -> bool:
    """Say whether a card can compute rows of this width and type from those of another."""
    can_read = source in TRITON_TYPES or source.name in blocks.BLOCK_TYPES
    can_write_fp8 = target.name == "fp8" and common.capability(device) >= 89
    can_write = target in TRITON_TYPES or target.name == "int8" or can_write_fp8
    return common.has_tensor_cores(device) and can_read and can_write and width % 16 == 0


def launcher(driver: Driver, device: DeviceInfo, stream: int, variant: Variant) -> Callable[[Slab], None]:
    """Return a function that queues the kernel, which is compiled on its first use."""
    with _compiling:
        launch = launcher_outside_graphs(driver, device, stream, derive_weight, _parameters(variant), warps=4)
    return lambda slab: launch(math.ceil(slab.rows / _BLOCK_M.value), *slab)


def _parameters(variant: Variant) -> tuple[Parameter, ...]:
    return (
        Parameter("source", pointer_type(variant.source), multiple_of_16=True),
        Parameter("down", "*fp32", multiple_of_16=True),
        Parameter("up", "*fp32"),
        Parameter("balance", "*fp32"),
        Parameter("out", pointer_type(variant.target), multiple_of_16=True),
        Parameter("scales", "*fp32"),
        Parameter("M", "i32"),
        Parameter("N", "i32", multiple_of_16=True),
        Parameter("rank", "i32"),
        Parameter("KIND", "constexpr", variant.source.name if variant.source.quantised else "floats"),
        Parameter("GROUP", "constexpr", variant.group),
        Parameter("LOW_RANK", "constexpr", variant.low_rank),
        Parameter("BALANCED", "constexpr", variant.balanced),
        Parameter("MAX_CODE", "constexpr", _MAX_CODES.get(variant.target.name, 0)),
    )
