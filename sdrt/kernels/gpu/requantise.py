"""Turning a weight's blocks into rotated INT8 rows, for the one product that follows."""

import functools

import triton
import triton.language as tl

from sdrt.kernels.formats import INT8_ROWS, Format
from sdrt.kernels.gpu import blocks, common, tile_ops
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.regions import MAX_WIDTH
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate

_VALUES_PER_THREAD = (32, 16, 64)  # to autotune


@triton.jit
def requantise_row(
    w: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    N: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Dequantise this program's row, rotate it, and store its codes and its scale."""
    row = tl.program_id(0)
    runs = row * (N // 16) + tl.minimum(tl.arange(0, BLOCK_N // 16), N // 16 - 1)
    x = tl.reshape(blocks.load_runs(w, runs, KIND), (1, BLOCK_N))
    x = tile_ops.hadamard_rotate(x, GROUP)

    rows = row + tl.zeros((1, 1), tl.int32)
    columns = tl.arange(0, BLOCK_N)[None, :]
    out_columns = tile_ops.rotated_columns(columns, GROUP)
    tile_ops.store_quantised(x, out + rows * N + out_columns, scales + rows, columns < N, rows >= 0)


def _supports(match: Match) -> bool:
    is_known = match["w"].dtype.name in blocks.BLOCK_TYPES
    return match.needs({"a type that it can decode": is_known, "shorter rows": match["w"].shape[1] <= MAX_WIDTH})


def _formats(match: Match) -> Formats:
    return {"w": Format(match["w"].dtype), 0: INT8_ROWS}


def _launches(match: Match, warps: int) -> list[TritonLaunch]:
    weight = match["w"]
    height, width = weight.shape
    launch = TritonLaunch(
        match,
        requantise_row,
        [height],
        w=match.pointer("w", dtype="u8"),
        out=match.pointer(0),
        scales=common.row_scales(match, 0),
        N=width,
        KIND=weight.dtype.name,
        GROUP=match.attrs()["group"],
        BLOCK_N=triton.next_power_of_2(width),
        num_warps=warps,
    )
    return [launch]


@common.gpu_kernel("requantise", Pattern("requantise", "w"), supports=_supports, formats=_formats)
def requantise(match: Match) -> Autotuner:
    """Prepare a variant for each number of warps."""
    width = match["w"].shape[1]
    threads = (triton.next_power_of_2(width) // values for values in _VALUES_PER_THREAD)
    warp_counts = dict.fromkeys(min(max(count // 32, 1), 16) for count in threads)
    candidates = [Candidate(f"{warps}w", functools.partial(_launches, match, warps)) for warps in warp_counts]
    return Autotuner(match, ("requantise", width), candidates)
