"""A linear layer on sm_90: choosing its tile, and generating its kernel."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton

from sdrt.kernels.gpu import expressions
from sdrt.kernels.gpu.configs import BUSY_SHARE
from sdrt.kernels.gpu.hopper import product_kernels, tile_ops
from sdrt.kernels.gpu.linear_problem import LinearProblem, advanced
from sdrt.kernels.tensor_maps import TensorMap
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate

_MODULES = (product_kernels, tile_ops)
_BLOCK_M = 128
_BLOCK_K_BYTES = 128
_STAGES_BY_WIDTH = {128: 6, 256: 4}  # a tile's width is that of all its weights together
_WIDE_FROM_K = 2048


class _LowRankTerm(NamedTuple):
    """The factors of x @ up.T, the second half of a LoRA."""

    x: TensorMap
    up: TensorMap
    loads: int  # the stages of the ring that it takes


class _GluonSource(expressions.Source):
    """An expression's code, with layouts where Gluon needs them."""

    def low_rank(self, value: str, x: str, up: str, offset: int, rank: int) -> str:
        return value  # the term is in the sums already

    def table_offsets(self, pairs: int) -> tuple[str, str]:
        [interleaved] = {step.attrs["interleaved"] for step in self.expression.instructions if step.op == "rope"}
        self.lines.append(f"table_rows, table_columns = tile_ops.table_offsets(rows, {pairs}, {interleaved})")
        return "table_rows", "table_columns"


def candidate(problem: LinearProblem) -> Candidate | None:
    """Return the variant for operands that TMA can read, if its tiles keep the card busy."""
    width = 256 if _suits_wide_tiles(problem) else 128
    if _tile_count(problem, width) < BUSY_SHARE * problem.match.device.processors:
        return None
    if width // len(problem.weights) < problem.expression.region.head_size:
        return None
    terms = _low_rank_terms(problem, width)
    if terms is None:
        return None
    return Candidate(f"Hopper {_BLOCK_M}x{width}", functools.partial(_launches, problem, width, terms))


def _suits_wide_tiles(problem: LinearProblem) -> bool:
    """Say whether tiles of 256 win. They move less data, but cannot hide their epilogue.

    Autotuning would not tell: what they save is power, and it is too short to meet the card's limit.
    """
    processors = problem.match.device.processors
    wide_waves = triton.cdiv(_tile_count(problem, 256), processors)
    narrow_waves = triton.cdiv(_tile_count(problem, 128), processors)
    expression = problem.expression
    has_residual = any(expression.inputs[name].size == problem.m * problem.n for name in expression.summed)
    is_16_bit = problem.x_parts[0].pointer.dtype.block_bytes == 2
    return is_16_bit and problem.k >= _WIDE_FROM_K and not has_residual and 2 * wide_waves <= 1.02 * narrow_waves


def _tile_count(problem: LinearProblem, width: int) -> int:
    return triton.cdiv(problem.m, _BLOCK_M) * triton.cdiv(problem.n, width // len(problem.weights))


def _low_rank_terms(problem: LinearProblem, width: int) -> dict[int, _LowRankTerm] | None:
    """Find the low-rank term of each weight that has one. Returns None if they cannot pass through the ring."""
    instructions = problem.expression.instructions
    terms = {}
    for step in (step for step in instructions if step.op == "low_rank"):
        sums = instructions[step.operands[0]]
        if sums.op == "add":  # of a bias
            sums = instructions[sums.operands[0]]
        x = problem.pointer(step.attrs["x"])
        up = advanced(problem.pointer(step.attrs["up"]), step.attrs["offset"])
        rank = step.attrs["rank"]
        if sums.op != "total" or rank % 8 or x.dtype is not problem.compute or up.dtype is not problem.compute:
            return None
        depth = 32 if rank <= 32 else 64
        terms[sums.attrs["number"]] = _LowRankTerm(
            TensorMap(x, (problem.m, rank), (_BLOCK_M, depth)),
            TensorMap(up, (problem.n, rank), (width // len(problem.weights), depth)),
            triton.cdiv(rank, depth),
        )
    return terms if sum(term.loads for term in terms.values()) < _STAGES_BY_WIDTH[width] else None


def _launches(problem: LinearProblem, width: int, terms: dict[int, _LowRankTerm]) -> list[TritonLaunch]:
    """Generate the epilogue, and the kernel that hands it to `product`."""
    lines, operands = problem.epilogue_after_scaling(_GluonSource(problem.expression))
    constants = problem.constants()
    parameters = (*(f"acc{i}" for i in range(len(problem.weights))), "rows", "columns", *operands)
    sizes = ("BLOCK_M: tl.constexpr = rows.shape[0]", "BLOCK_N: tl.constexpr = columns.shape[1]")
    epilogue = expressions.generate("epilogue", parameters, tuple(constants), (*sizes, *lines), _MODULES, is_gluon=True)

    arguments: dict[str, Any] = dict(operands)

    def passed(value: Any) -> str:
        """Make a value an argument of the kernel, and return its name."""
        arguments[name := f"operand{len(arguments)}"] = value
        return name

    block_k = _BLOCK_K_BYTES // problem.x_parts[0].pointer.dtype.block_bytes
    inputs = [passed(TensorMap(part.pointer, (problem.m, part.k), (_BLOCK_M, block_k))) for part in problem.x_parts]
    weights = []
    scales = []
    for weight in problem.weights:
        start = advanced(weight.pointer, weight.first_row * problem.k)
        weights.append(passed(TensorMap(start, (problem.n, problem.k), (width // len(problem.weights), block_k))))
        scales.append(passed(weight.scales or False))
    factors = [
        f"({number}, {term.loads}, {passed(term.x)}, {passed(term.up)})" for number, term in sorted(terms.items())
    ]
    products = f"{_as_tuple(inputs)}, {passed(problem.x_scales or False)}, {_as_tuple(weights)}, {_as_tuple(scales)}"
    call = f"{products}, {_as_tuple(factors)}, M, N, EPILOGUE, {_as_tuple(operands | constants)}, STAGES"

    constants |= {"EPILOGUE": epilogue, "STAGES": _STAGES_BY_WIDTH[width]}
    body = (f"product_kernels.product({call})",)
    kernel = expressions.generate("linear", tuple(arguments), tuple(constants), body, _MODULES, is_gluon=True)
    programs = min(_tile_count(problem, width), problem.match.device.processors)
    launch = TritonLaunch(problem.match, kernel, [programs], **arguments, **constants, num_warps=width // 32)
    return [*problem.dequantise_launches(), launch]


def _as_tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
