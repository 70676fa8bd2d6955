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


def _launches(match: Match) -> list[TritonLaunch]:
    region = match.detail.region
    source = GluonSource(match.detail)
    pointers = {name: match.pointer(name) for name in match.inputs}
    constants = {"N": region.width, "APPROX": False}
    compute, operands = source.function((), {**pointers, "M": region.rows, **source.sizes}, constants)
    scales = common.row_scales(match, 0)
    block = triton.next_power_of_2(region.width)
    arguments = (match.pointer(0), scales, operands, compute, gl.constexpr(region.width), gl.constexpr(block))
    warps = min(triton.cdiv(block, 1024), 8)
    return [launching.launch(match, row_kernels.quantise, region.rows, *arguments, num_warps=warps)]
