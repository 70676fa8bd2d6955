"""An INT8 product on sm_90 that also rotates and quantises its result for the next one, as in an MLP."""

import functools
from collections.abc import Collection

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node, producer
from sdrt.kernels import fusion, stages
from sdrt.kernels.formats import INT8_ROWS, Format
from sdrt.kernels.gpu import common, hopper, linear
from sdrt.kernels.gpu.hopper import folded_rows, jobs, product, product_kernels
from sdrt.kernels.gpu.linear_problem import LinearProblem, compute_type
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Fusion, FusionPattern
from sdrt.kernels.registry import Formats
from sdrt.kernels.stages import Stage
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate


def _fuse(root: Node, graph: Graph, free: Collection[Node]) -> Fusion | None:
    """Find the product whose result is rotated, alone or as the last part of a join."""
    result = root.present_inputs[0]
    if (join := producer(result)) and join.op.name == "concat":
        result = join.present_inputs[-1]
    binding = fusion.product_at(producer(result), graph, free)
    passes = folded_rows.passes_over(result, graph, free) if binding else {}
    if not binding or len(passes) != 1:
        return None
    return stages.fused({"linear": binding, **passes}, between=[], passed=[result])


def _supports(match: Match) -> bool:
    if not hopper.available(match.device):
        return match.refuse("it needs sm_90")
    stage = Stage(match, "linear")
    region = stage.detail.region
    tile_columns = jobs.NARROW // len(stage.detail.totals)
    needed = {
        "an INT8 product": product.multiplies_in_int8(stage),
        "tiles enough to keep the card busy": product.keeps_busy(match.device, region.rows, region.width, tile_columns),
    }
    return match.needs(needed)


def _formats(match: Match) -> Formats:
    stage = Stage(match, "linear")
    formats = stage.formats_of_whole({**linear.formats(stage), "x0": INT8_ROWS})
    return folded_rows.formats(match, compute_type(stage)) | formats


def _launch(problem: LinearProblem, folded: folded_rows.FoldedRows) -> TritonLaunch:
    job = jobs.job(problem, product_kernels.store, problem.pointer(0))
    return jobs.launch(problem.match, job, queue=folded.queue(*jobs.early_part(problem.match, job)))


@common.gpu_kernel(
    "quantising_linear",
    FusionPattern("linear, its epilogue, and the rotation of its result", {"rotate"}, _fuse),
    kinds=["cuda"],
    priority=15,
    supports=_supports,
    formats=_formats,
)
def quantising_linear(match: Match) -> Autotuner:
    """Prepare the one variant."""
    stage = Stage(match, "linear")
    folded = folded_rows.FoldedRows(match, stage, Format(compute_type(stage)))
    problem = LinearProblem(stage)
    candidate = Candidate.of_parts("Hopper", [folded.clearing, functools.partial(_launch, problem, folded)])
    return Autotuner(match, ("quantising linear", problem.n, problem.k), [candidate])
