"""SageAttention on sm_90 together with the INT8 products of q, k and v, which quantise what they make.

Keys lose their mean before they are quantised. It is that of an even sample of the tokens, whose
keys are computed beforehand, in the launch of v's product. Where an INT8 product follows, the result is rotated and
quantised for it too.
"""

import functools
from collections.abc import Collection
from typing import Any

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node, Tensor, outputs_of, producer
from sdrt.kernels import fusion, pattern, stages
from sdrt.kernels.formats import INT8_ROWS, Format
from sdrt.kernels.gpu import attention, common, linear, sage
from sdrt.kernels.gpu.hopper import folded_rows, jobs, product, projected_sage_kernels
from sdrt.kernels.gpu.hopper.projected_sage_kernels import TILE, Quantised
from sdrt.kernels.gpu.linear_problem import LinearProblem
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Binding, Fusion, FusionPattern, Pattern
from sdrt.kernels.registry import Formats
from sdrt.kernels.shared_patterns import TOKENS_BEFORE_HEADS
from sdrt.kernels.stages import Stage
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate

_ATTENTION = Pattern("attention")
_SWAP = (1, 0, 2)  # of tokens and heads
_FINISHES = {  # in the order of running
    "v": projected_sage_kernels.store_values,
    "k": projected_sage_kernels.store_keys,
    "q": projected_sage_kernels.store_queries,
}


def _made_by(tensor: Tensor, op: str, free: Collection[Node]) -> Node | None:
    node = producer(tensor)
    return node if node is not None and node in free and node.op.name == op else None


def _projections(tensor: Tensor, graph: Graph, free: Collection[Node]) -> tuple[list[Binding], list[Node]] | None:
    """Find the products that make q, k or v, in the order of their tokens, and the nodes that follow them."""
    _, heads, tokens, head_size = tensor.shape
    batching = _made_by(tensor, "reshape", free)
    swap = batching and _made_by(batching.present_inputs[0], "transpose", free)
    if not batching or not swap or swap.attrs["axes"] != _SWAP:
        return None
    parts = swap.present_inputs
    if parts[0].shape != (tokens, heads, head_size):
        return None
    between = [batching, swap]
    if (join := _made_by(parts[0], "concat", free)) and join.attrs["axis"] == 0:
        between.append(join)
        parts = join.present_inputs

    products = []
    for part in parts:
        last = producer(part)
        if split := _made_by(part, "reshape", free):  # a norm or RoPE would have it in its own fusion
            between.append(split)
            last = producer(split.present_inputs[0])
        binding = fusion.product_at(last, graph, free)
        if not binding or binding.detail.region.width != heads * head_size or len(binding.detail.totals) != 1:
            return None
        products.append(binding)
    return products, between


def _merging_of_heads(attention: Node, graph: Graph, free: Collection[Node]) -> list[Node]:
    """Find the nodes that make a matrix of (tokens, width) of attention's result, if nothing else reads that."""
    [result] = outputs_of(attention)
    _, heads, tokens, head_size = result.shape
    steps = [("reshape", (heads, tokens, head_size)), ("transpose", (tokens, heads, head_size))]
    nodes = []
    for op, shape in (*steps, ("reshape", (tokens, heads * head_size))):
        users = graph.users(result)
        if len(users) != 1 or graph.is_output(result):
            return []
        result = outputs_of(users[0])[0]
        if not _made_by(result, op, free) or result.shape != shape or users[0].attrs.get("axes", _SWAP) != _SWAP:
            return []
        nodes += users
    return nodes


def _fuse(root: Node, graph: Graph, free: Collection[Node]) -> Fusion | None:
    """Find attention and its products. The stages are "attention", "q0", "k0", "v0", and so on for joined tokens.

    Those of `folded_rows` may follow.
    """
    attending = next(pattern.find([_ATTENTION], root, graph, free), None)
    if not attending:
        return None
    bindings = {"attention": attending}
    between = []
    qkv = root.present_inputs[:3]
    for letter, tensor in zip("qkv", qkv, strict=True):
        found = _projections(tensor, graph, free)
        if not found:
            return None
        products, followers = found
        bindings |= {f"{letter}{number}": binding for number, binding in enumerate(products)}
        between += followers

    merging = _merging_of_heads(root, graph, free)
    attended = outputs_of(merging[-1]) if merging else []
    if attended and (passes := folded_rows.passes_over(attended[0], graph, free)):
        return stages.fused(bindings | passes, between + merging, passed=[*qkv, *attended])
    return stages.fused(bindings, between, passed=qkv)


def _products(match: Match, letters: str) -> list[Stage]:
    return [Stage(match, name) for name in match.detail.bindings if name[0] in letters]


def _supports(match: Match) -> bool:
    attending = Stage(match, "attention")
    if not sage.supports(attending):
        return match.refuse(attending.reason)
    if not sage.suits_hopper(attending):
        return match.refuse("it needs sage2 on sm_90")
    _, kv_heads, _, head_size = attending["k"].shape
    products = [_products(match, letter) for letter in "qkv"]
    lengths = [[stage.detail.region.rows for stage in parts] for parts in products]
    needed = {
        "heads of 128, and at most one for each SM": head_size == TILE.value and kv_heads <= match.device.processors,
        "INT8 products of q, k and v": all(product.multiplies_in_int8(stage) for parts in products for stage in parts),
        "tokens that are joined at multiples of 128": all(x % TILE.value == 0 for parts in lengths for x in parts[:-1]),
        "a tile of keys or more": max(lengths[1]) >= TILE.value,
    }
    return match.needs(needed)


def _formats(match: Match) -> Formats:
    attending = Stage(match, "attention")
    formats = folded_rows.formats(match, attending.product_type(*"qkv"))
    formats |= attending.formats_of_whole(attention.formats(attending))
    for stage in _products(match, "qkv"):
        formats |= stage.formats_of_whole({**linear.formats(stage), "x0": INT8_ROWS})
    return formats


def _launch(problem: LinearProblem, finish: Any, out: Quantised, sampled: LinearProblem | None) -> TritonLaunch:
    """Compile one product, perhaps with the means of `sampled` keys before it."""
    in_turn = [jobs.job(problem, finish, out)]
    if sampled:
        in_turn.insert(0, jobs.job(sampled, projected_sage_kernels.store_means, out.means, is_sampled=True))
    return jobs.launch(problem.match, *in_turn)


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
    stage = Stage(match, "attention")
    folded = None
    if stage.binding.roots != match.binding.roots:
        folded = folded_rows.FoldedRows(match, stage, Format(stage.product_type(*"qkv"), TOKENS_BEFORE_HEADS))
    attending = sage.SageProblem(stage, is_projected=True)
    problems = {letter: [LinearProblem(stage) for stage in _products(match, letter)] for letter in _FINISHES}
    sampled = max(problems["k"], key=lambda problem: problem.m)
    means = match.scratch(4 * sampled.n)
    targets = {
        "q": Quantised(attending.q_codes, attending.q_scales, 0, attending.padded_queries, means),
        "k": Quantised(attending.k_codes, attending.k_scales, 0, attending.padded_keys, means),
        "v": Quantised(attending.v_codes, attending.v_scales, 0, attending.padded_keys, means),
    }

    parts: list[functools.partial[TritonLaunch]] = []
    for letter, finish in _FINISHES.items():
        out = targets[letter]
        for problem in problems[letter]:
            parts.append(functools.partial(_launch, problem, finish, out, None if parts else sampled))
            out = out._replace(first_token=out.first_token + problem.m)
    first = [folded.clearing] if folded else []
    candidate = Candidate.of_parts("Hopper", [*first, *parts, functools.partial(attending.hopper_launch, folded)])
    return Autotuner(match, ("projected sage", sampled.n, sampled.k), [candidate])
