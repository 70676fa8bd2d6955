"""A linear layer on sm_90: whether it suits these kernels, and with which tile."""

import functools

import triton

from sdrt.graph.dtypes import F32
from sdrt.graph.scaled import INT8
from sdrt.graph.tensor import producer
from sdrt.kernels import fusion
from sdrt.kernels.expression import Expression
from sdrt.kernels.gpu.configs import BUSY_SHARE, FEW_ROWS
from sdrt.kernels.gpu.hopper import jobs, product_kernels
from sdrt.kernels.gpu.linear_problem import LinearProblem, compute_type, is_requantised
from sdrt.kernels.match import DeviceInfo, Match
from sdrt.kernels.shared_patterns import MAX_INT8_DEPTH
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate

_WIDE_FROM_K = 2048


def candidate(problem: LinearProblem) -> Candidate | None:
    """Return the variant for operands that TMA can read, if its tiles keep the card busy."""
    width = jobs.WIDE if _suits_wide_tiles(problem) else jobs.NARROW
    columns = width // len(problem.weights)
    if not keeps_busy(problem.match.device, problem.m, problem.n, columns):
        return None
    if columns < problem.expression.region.head_size:
        return None
    has_narrow_factors = all(problem.pointer(name).dtype is problem.compute for name in problem.expression.factors)
    if not has_narrow_factors or not jobs.terms_fit(problem.expression, width):
        return None
    return Candidate(f"Hopper {jobs.BLOCK_M}x{width}", functools.partial(_launches, problem, width))


def keeps_busy(device: DeviceInfo, rows: int, columns: int, tile_columns: int) -> bool:
    return jobs.tile_count(rows, columns, tile_columns) >= BUSY_SHARE * device.processors


def multiplies_in_int8(match: Match) -> bool:
    """Say whether a linear layer could be a job of INT8 tiles."""
    expression: Expression = match.detail
    source = producer(expression.region.products[0].present_inputs[0])
    is_rotated = source is not None and source.op.name == "rotate"
    is_int8 = all(match[name].dtype is INT8 or is_requantised(match[name]) for name in fusion.names(match, "w"))
    depth = match["w0"].shape[1]
    is_regular = depth % 16 == 0 and depth <= MAX_INT8_DEPTH and expression.region.rows > FEW_ROWS
    may_round = compute_type(match) is not F32 and not match.precise
    return is_rotated and is_int8 and is_regular and may_round and jobs.terms_fit(expression, jobs.NARROW)


def _suits_wide_tiles(problem: LinearProblem) -> bool:
    """Say whether tiles of 256 win. They move less data, but cannot hide their epilogue.

    Autotuning would not tell: what they save is power, and it is too short to meet the card's limit.
    """

    def waves(width: int) -> int:
        tiles = jobs.tile_count(problem.m, problem.n, width // len(problem.weights))
        return triton.cdiv(tiles, problem.match.device.processors)

    expression = problem.expression
    has_residual = any(expression.inputs[name].size == problem.m * problem.n for name in expression.summed)
    is_16_bit = problem.x_parts[0].pointer.dtype.block_bytes == 2
    fills_its_waves = 2 * waves(jobs.WIDE) <= 1.02 * waves(jobs.NARROW)
    return is_16_bit and problem.k >= _WIDE_FROM_K and not has_residual and fills_its_waves


def _launches(problem: LinearProblem, width: int) -> list[TritonLaunch]:
    whole = jobs.job(problem, product_kernels.store, problem.pointer(0), width)
    return [*problem.dequantise_launches(), jobs.launch(problem.match, whole)]
