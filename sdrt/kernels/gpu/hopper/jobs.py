"""Describing a linear layer to the Gluon function `product`, with its epilogue, and compiling a launch."""

from typing import Any

import triton
from triton.experimental.gluon import language as gl

from sdrt.kernels.expression import Expression, Instruction
from sdrt.kernels.gpu.hopper import launching, product_kernels
from sdrt.kernels.gpu.hopper.product_kernels import Job, LowRankTerm
from sdrt.kernels.gpu.hopper.row_queue import CONSUMERS, Queue
from sdrt.kernels.gpu.hopper.sources import GluonSource
from sdrt.kernels.gpu.linear_problem import LinearProblem, advanced
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.tensor_maps import TensorMap
from sdrt.kernels.triton_launch import TritonLaunch

BLOCK_M = 128
_BLOCK_K_BYTES = 128
_SAMPLED_ROWS = BLOCK_M // 2
NARROW = 128  # a tile's width is that of all its weights together
WIDE = 256
_STAGES_BY_WIDTH = {NARROW: 6, WIDE: 4}
_CACHED_BYTES = 12 << 20  # of weights, that stay in the L2 cache beside the input
_LEAST_PANEL = 4096  # columns; with fewer, reading the input again would cost more


def tile_count(rows: int, columns: int, tile_columns: int) -> int:
    return triton.cdiv(rows, BLOCK_M) * triton.cdiv(columns, tile_columns)


def _panel(problem: LinearProblem) -> int:
    """Choose how many columns all rows go through together. Their weights stay in the L2 cache meanwhile."""
    column_bytes = len(problem.weights) * problem.k * problem.x_parts[0].pointer.dtype.block_bytes
    most = max(_CACHED_BYTES // column_bytes, _LEAST_PANEL)
    even_share = triton.cdiv(problem.n, triton.cdiv(problem.n, most))
    return triton.cdiv(even_share, WIDE) * WIDE


def _low_rank_steps(expression: Expression) -> list[tuple[Instruction, Instruction]]:
    """List the low-rank terms, each after the instruction that it is added to, bias apart."""
    instructions = expression.instructions
    pairs = []
    for step in (step for step in instructions if step.op == "low_rank"):
        sums = instructions[step.operands[0]]
        pairs.append((instructions[sums.operands[0]] if sums.op == "add" else sums, step))
    return pairs


def _term_depth(rank: int) -> int:
    """Say how much of a rank one load brings."""
    return 32 if rank <= 32 else 64


def terms_fit(expression: Expression, width: int) -> bool:
    """Say whether the low-rank terms can pass through the ring."""
    steps = _low_rank_steps(expression)
    ranks = [step.attrs["rank"] for _, step in steps]
    are_readable = all(sums.op == "total" for sums, _ in steps) and all(rank % 8 == 0 for rank in ranks)
    return are_readable and sum(triton.cdiv(rank, _term_depth(rank)) for rank in ranks) < _STAGES_BY_WIDTH[width]


def job(problem: LinearProblem, finish: Any, targets: Any, width: int = NARROW, is_sampled: bool = False) -> Job:
    """Describe a product to the kernels. One that `is_sampled` has half a tile's rows, spread over the input."""
    columns = width // len(problem.weights)
    block_k = _BLOCK_K_BYTES // problem.x_parts[0].pointer.dtype.block_bytes
    rows = _SAMPLED_ROWS if is_sampled else problem.m
    row_step = (problem.m // rows - 1) | 1  # odd, or a sample would keep to a few columns of the picture

    def by_token(start: Pointer, depth: int, block: int) -> TensorMap:
        return TensorMap(start, (rows, depth), (BLOCK_M, block), row_step)

    def by_output(start: Pointer, depth: int, block: int) -> TensorMap:
        return TensorMap(start, (problem.n, depth), (columns, block))

    terms = []
    for sums, step in sorted(_low_rank_steps(problem.expression), key=lambda pair: pair[0].attrs["number"]):
        rank = step.attrs["rank"]
        depth = _term_depth(rank)
        x = by_token(problem.pointer(step.attrs["x"]), rank, depth)
        up = by_output(advanced(problem.pointer(step.attrs["up"]), step.attrs["offset"]), rank, depth)
        terms.append(LowRankTerm(gl.constexpr(sums.attrs["number"]), gl.constexpr(triton.cdiv(rank, depth)), x, up))

    source = GluonSource(problem.expression)
    accumulators = [f"acc{i}" for i in range(len(problem.weights))]
    epilogue, operands = source.function(accumulators, problem.operands(source), problem.constants())
    starts = (advanced(weight.pointer, weight.first_row * problem.k) for weight in problem.weights)
    return Job(
        inputs=tuple(by_token(part.pointer, part.k, block_k) for part in problem.x_parts),
        x_scales=problem.x_scales or False,
        weights=tuple(by_output(start, problem.k, block_k) for start in starts),
        w_scales=tuple(weight.scales or False for weight in problem.weights),
        terms=tuple(terms),
        M=launching.RowCount(rows),
        N=problem.n,
        row_step=row_step,
        panel=_panel(problem),
        epilogue=epilogue,
        operands=operands,
        finish=gl.constexpr(finish),
        targets=targets,
    )


def early_part(match: Match, job: Job) -> tuple[int, int]:
    """Count the tiles that are done by the time that a consumer runs out of them, and the rows that they complete."""
    columns = job.weights[0].tile[0]
    programs = match.device.processors
    waves = tile_count(job.M, job.N, columns) // programs - CONSUMERS.value
    if waves < CONSUMERS.value:
        return 0, 0
    before_last_panel = (job.N - 1) // job.panel * job.panel
    in_last_panel = max(waves * programs - tile_count(job.M, before_last_panel, columns), 0)
    group_rows = product_kernels.GROUP_M.value * BLOCK_M
    return waves * programs, in_last_panel // tile_count(group_rows, job.N - before_last_panel, columns) * group_rows


def launch(match: Match, *jobs: Job, queue: Queue | None = None) -> TritonLaunch:
    """Compile one launch for jobs whose tiles have one size."""
    columns = jobs[0].weights[0].tile[0]
    width = len(jobs[0].weights) * columns
    stages = gl.constexpr(_STAGES_BY_WIDTH[width])
    tiles = sum(tile_count(each.M, each.N, columns) for each in jobs)
    programs = min(tiles, match.device.processors)
    return launching.launch(
        match, product_kernels.product, programs, jobs, queue or False, stages, num_warps=width // 32
    )
