"""The variant of `rows` that rotates on sm_90's tensor cores. There the portable one is limited by its arithmetic."""

import functools

import triton
from triton.experimental.gluon import language as gl

from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.hopper import launching, row_kernels
from sdrt.kernels.gpu.hopper.sources import GluonSource
from sdrt.kernels.match import Match
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate


def candidate(match: Match) -> Candidate | None:
    """Return the variant for rows that are rotated in the largest groups, and then quantised."""
    if match.detail.group != row_kernels.GROUP or not match.format(0).has_scales or match.has("rope"):
        return None
    return Candidate("Hopper", functools.partial(_launches, match))


def described(match: Match) -> row_kernels.Pass:
    """Describe a match to the Gluon functions."""
    region = match.detail.region
    source = GluonSource(match.detail)
    pointers = {name: match.pointer(name) for name in match.inputs}
    constants = {"N": region.width, "APPROX": False}
    compute, operands = source.function((), {**pointers, "M": region.rows, **source.sizes}, constants)
    return row_kernels.Pass(
        codes=match.pointer(0),
        scales=common.row_scales(match, 0),
        M=launching.RowCount(region.rows),
        operands=operands,
        compute=compute,
        N=gl.constexpr(region.width),
        BLOCK=gl.constexpr(triton.next_power_of_2(region.width)),
    )


def _launches(match: Match) -> list[TritonLaunch]:
    rows = described(match)
    warps = min(triton.cdiv(rows.BLOCK.value, 1024), 8)
    return [launching.launch(match, row_kernels.quantise, rows.M, rows, num_warps=warps)]
