"""An INT8 feed-forward layer on sm_90, whose first product rotates and quantises the second one's input."""

from collections.abc import Collection
from typing import Any

from triton.experimental.gluon import language as gl

from sdrt.graph.dtypes import BF16, F32, I8
from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node, key_of, outputs_of, producer
from sdrt.kernels import fusion, stages
from sdrt.kernels.formats import INT8_ROWS, Format, aligned
from sdrt.kernels.gpu import common, hopper, linear
from sdrt.kernels.gpu.hopper import feed_forward_kernels, launching, product
from sdrt.kernels.gpu.hopper.feed_forward_kernels import GROUP, Hidden
from sdrt.kernels.gpu.linear_problem import LinearProblem
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Fusion, FusionPattern
from sdrt.kernels.registry import Formats
from sdrt.kernels.stages import Stage
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate

_UP_STAGES = 5  # the group that it quantises takes the room of one more
_GROUPS_PER_SM = 3  # with fewer, whole groups leave too many SMs idle at the end


def _fuse(root: Node, graph: Graph, free: Collection[Node]) -> Fusion | None:
    """Find down(rotate(up(x))), or down(rotate(concat(joined, up(x)))).

    The first factor of a LoRA on `down` shares the rotation, and is the stage "factor".
    """
    down = fusion.product_at(root, graph, free)
    if not down or len(down.detail.totals) != 1:
        return None
    rotation = producer(down.names["x0"])
    if rotation not in free or rotation.op.name != "rotate" or rotation.attrs != {"group": GROUP.value, "codes": "i8"}:
        return None

    between = [rotation]
    joined = {}
    hidden = rotation.present_inputs[0]
    source = producer(hidden)
    if source in free and source.op.name == "concat" and len(source.inputs) == 2:
        if source.attrs["axis"] != hidden.ndim - 1:
            return None
        between.append(source)
        joined["joined"], hidden = source.present_inputs
    up = fusion.product_at(producer(hidden), graph, free)
    if not up or hidden.shape[-1] % GROUP.value:
        return None

    bindings = {"up": up, "down": down}
    for reader in graph.users(outputs_of(rotation)[0]):
        is_factor = any(producer(down.names[name]) is reader for name in down.detail.factors)
        if is_factor and (factor := fusion.product_at(reader, graph, free)):
            bindings["factor"] = factor
    return stages.fused(bindings, between, **joined)


def _stages(match: Match) -> dict[str, Stage]:
    return {name: Stage(match, name) for name in match.detail.bindings}


def _supports(match: Match) -> bool:
    if not hopper.available(match.device):
        return match.refuse("it needs sm_90")
    parts = _stages(match).values()
    needed = {
        "INT8 products": all(map(product.multiplies_in_int8, parts)),
        "BF16 between them": all(linear.compute_type(part) is BF16 for part in parts),
    }
    return match.needs(needed)


def _preferred(match: Match) -> bool:
    region = match.detail.bindings["up"].detail.region
    groups = product.tile_count(region.rows, region.width, GROUP.value)
    return match.needs({"a larger hidden layer": groups >= _GROUPS_PER_SM * match.device.processors})


def _formats(match: Match) -> Formats:
    formats: dict[Any, Any] = {"joined": [Format(BF16), Format(F32)]} if "joined" in match.inputs else {}
    for stage in _stages(match).values():
        formats |= stage.formats_of_whole({**linear.formats(stage), "x0": INT8_ROWS})
    return formats


def _launch_up(problem: LinearProblem, hidden: Hidden) -> TritonLaunch:
    job = product.job(problem, None, hidden)._replace(span=GROUP)
    return launching.launch(
        problem.match, feed_forward_kernels.up, problem.match.device.processors, job, gl.constexpr(_UP_STAGES)
    )


def _launch_down(problem: LinearProblem) -> TritonLaunch:
    job = product.job(problem, None, problem.pointer(0))
    tiles = min(product.tile_count(problem.m, problem.n), problem.match.device.processors)
    return launching.launch(problem.match, feed_forward_kernels.down, tiles, job, product.STAGES)


@common.gpu_kernel(
    "feed_forward",
    FusionPattern("two linear layers and a rotation between them", fusion.PRODUCT.root_ops, _fuse),
    kinds=["cuda"],
    priority=15,
    supports=_supports,
    preferred=_preferred,
    formats=_formats,
)
def feed_forward(match: Match) -> Autotuner:
    """Lay the hidden layer out in scratch memory, and prepare the one variant."""
    parts = _stages(match)
    up = parts.pop("up")
    down = parts["down"]
    size = down["x0"].size
    codes = match.scratch(aligned(size) + 4 * size // GROUP.value, I8)
    for reader in parts.values():
        reader.place("x0", codes, INT8_ROWS)
    if factor := parts.get("factor"):
        [result] = factor.outputs
        [name] = (name for name in down.detail.factors if key_of(down[name]) == key_of(result))
        place = match.scratch(BF16.nbytes(result.shape), BF16)
        factor.place(0, place, Format(BF16))
        down.place(name, place, Format(BF16))

    first = LinearProblem(up)
    readers = [LinearProblem(parts[name]) for name in ("factor", "down") if name in parts]
    hidden = Hidden(codes, readers[0].x_scales, launching.RowCount(first.m), readers[0].k)

    def launches() -> list[TritonLaunch]:
        made = [_launch_up(first, hidden), *map(_launch_down, readers)]
        if groups := (hidden.width - first.n) // GROUP.value:
            programs = -(-first.m // 64) * groups
            made.insert(
                0,
                launching.launch(
                    match, feed_forward_kernels.quantise_joined, programs, match.pointer("joined"), groups, hidden
                ),
            )
        return made

    candidate = Candidate("Hopper", launches)
    return Autotuner(match, ("feed forward", first.n, first.k), [candidate])
