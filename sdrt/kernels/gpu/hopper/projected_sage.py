"""SageAttention on sm_90 together with the INT8 products of q, k and v, which quantise what they make.

Keys lose their mean before they are quantised. It is that of an even sample of the tokens, whose
keys are computed beforehand, in the launch of v's product.
"""

from collections.abc import Collection, Iterator
from typing import Any

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node, Tensor, producer
from sdrt.kernels import fusion, pattern, stages
from sdrt.kernels.formats import INT8_ROWS
from sdrt.kernels.gpu import attention, common, linear, sage
from sdrt.kernels.gpu.hopper import product
from sdrt.kernels.gpu.hopper.product_kernels import Job
from sdrt.kernels.gpu.hopper.projected_sage_kernels import (
    TILE,
    Quantised,
    store_keys,
    store_means,
    store_queries,
    store_values,
)
from sdrt.kernels.gpu.linear_problem import LinearProblem
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.pattern import Binding, Fusion, FusionPattern, Pattern
from sdrt.kernels.registry import Formats
from sdrt.kernels.stages import Stage
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate

_ATTENTION = Pattern("attention")


def _projections(tensor: Tensor, graph: Graph, free: Collection[Node]) -> tuple[list[Binding], list[Node]] | None:
    """Find the products that make q, k or v, in the order of their tokens, and the nodes that follow them."""
    between = []

    def passes(op: str, **attrs: Any) -> bool:
        """Step back over a node of this op, if one makes the tensor."""
        nonlocal tensor
        node = producer(tensor)
        if node is None or node not in free or node.op.name != op or not attrs.items() <= node.attrs.items():
            return False
        between.append(node)
        tensor = node.present_inputs[0]
        return True

    batch, heads, tokens, head_size = tensor.shape
    is_by_token = passes("reshape") and passes("transpose", axes=(1, 0, 2))
    if not is_by_token or batch != 1 or tensor.shape != (tokens, heads, head_size):
        return None
    products = []
    for tensor in between[-1].present_inputs if passes("concat", axis=0) else [tensor]:  # noqa: B020
        passes("reshape")
        binding = fusion.product_at(producer(tensor), graph, free)
        if not binding or binding.detail.region.width != heads * head_size or len(binding.detail.totals) != 1:
            return None
        products.append(binding)
    return products, between


def _fuse(root: Node, graph: Graph, free: Collection[Node]) -> Fusion | None:
    """Find attention and its products. The stages are "attention", "q0", "k0", "v0", and those of any joined tokens."""
    attending = next(pattern.find([_ATTENTION], root, graph, free), None)
    if not attending:
        return None
    bindings = {"attention": attending}
    between = []
    for name in "qkv":
        found = _projections(attending.names[name], graph, free)
        if not found:
            return None
        bindings |= {f"{name}{number}": binding for number, binding in enumerate(found[0])}
        between += found[1]
    return stages.fused(bindings, between)


def _products(match: Match, letters: str) -> list[Stage]:
    return [Stage(match, name) for name in match.detail.bindings if name[0] in letters]


def _supports(match: Match) -> bool:
    attending = Stage(match, "attention")
    if not sage.supports(attending):
        return match.refuse(attending.reason)
    joined = [stage for letter in "qkv" for stage in _products(match, letter)[:-1]]
    needed = {
        "sage2 on sm_90": sage.suits_hopper(attending),
        "heads of 128": attending["k"].shape[-1] == TILE.value,
        "INT8 products of q, k and v": all(map(product.multiplies_in_int8, _products(match, "qkv"))),
        "more keys": attending["k"].shape[2] >= TILE.value,
        "tokens that are joined after a multiple of 128": all(x.detail.region.rows % TILE.value == 0 for x in joined),
    }
    return match.needs(needed)


def _formats(match: Match) -> Formats:
    attending = Stage(match, "attention")
    formats = attending.formats_of_whole(attention.formats(attending))
    for stage in _products(match, "qkv"):
        formats |= stage.formats_of_whole({**linear.formats(stage), "x0": INT8_ROWS})
    return formats


@common.gpu_kernel(
    "projected_sage",
    FusionPattern("attention and the products of q, k and v", {"attention"}, _fuse),
    kinds=["cuda"],
    priority=25,
    supports=_supports,
    formats=_formats,
)
def projected_sage(match: Match) -> Autotuner:
    """Prepare the one variant."""
    attending = sage.SageProblem(Stage(match, "attention"), is_projected=True)
    problems = {letter: [LinearProblem(stage) for stage in _products(match, letter)] for letter in "qkv"}
    sampled = max(problems["k"], key=lambda problem: problem.m)
    means = match.scratch(4 * sampled.n)

    def jobs(letter: str, finish: Any, codes: Pointer, scales: Pointer, tokens: int) -> Iterator[Job]:
        first_token = 0
        for problem in problems[letter]:
            yield product.job(problem, finish, Quantised(codes, scales, first_token, tokens, means))
            first_token += problem.m

    def launches() -> list[TritonLaunch]:
        first, *others = (
            *jobs("v", store_values, attending.v_codes, attending.v_scales, attending.padded_keys),
            *jobs("k", store_keys, attending.k_codes, attending.k_scales, attending.padded_keys),
            *jobs("q", store_queries, attending.q_codes, attending.q_scales, attending.padded_queries),
        )
        sampling = product.job(sampled, store_means, means, sampled=True)
        products = [product.launch(match, sampling, first), *(product.launch(match, job) for job in others)]
        return [*products, attending.hopper_launch()]

    return Autotuner(match, ("projected sage", sampled.n, sampled.k), [Candidate("Hopper", launches)])
