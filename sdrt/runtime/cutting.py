"""Making a graph's plans: one, one for each block, or those spread over several devices."""

import bisect
import itertools
from collections.abc import Sequence
from typing import TypeAlias

from sdrt.graph.graph import Graph
from sdrt.graph.weight import Weight
from sdrt.runtime.compiler.assemble import assemble
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.rewrite import rewrite
from sdrt.runtime.devices.device import Device
from sdrt.runtime.plan import Plan, with_cpu

Shares: TypeAlias = tuple[tuple[Device, int], ...]  # devices, each with its share of the weights


def make_plans(graph: Graph, shares: Shares, options: Options, cut: bool) -> tuple[Graph, list[Plan]]:
    """Also the graph that they are pieces of: this one, or a copy with the same inputs."""
    if len(shares) == 1 or not cut:
        return _on_one_device(graph, shares[0][0], options, cut)
    pieces = graph.cut_at_blocks()
    placed = zip(pieces, _spread(pieces, shares), strict=True)
    return graph, [plan for piece, device in placed for plan in _on_one_device(piece, device, options, cut=False)[1]]


def _on_one_device(graph: Graph, device: Device, options: Options, cut: bool) -> tuple[Graph, list[Plan]]:
    """Kernels are chosen before cutting, so a streamed network gives the bytes of one that is whole."""
    infos = [each.info for each in with_cpu(device)]
    whole = rewrite(graph, infos, options, device.is_kernel_sound)
    if not cut:
        [program] = assemble(whole, [whole], infos, device.is_kernel_sound)
        return graph, [Plan(graph, program, whole.refusals, device, options)]
    pieces = whole.cut_at_blocks()
    pairs = zip(pieces, assemble(whole, pieces, infos, device.is_kernel_sound), strict=True)
    return whole.graph, [Plan(piece.graph, program, piece.refusals, device, options) for piece, program in pairs]


def _spread(pieces: Sequence[Graph], shares: Shares) -> list[Device]:
    """Each device takes a run of pieces."""
    weights = ({id(x): x for node in piece.nodes for x in node.inputs if isinstance(x, Weight)} for piece in pieces)
    ends = [0, *itertools.accumulate(sum(x.dtype.nbytes(x.shape) for x in each.values()) for each in weights)]
    *bounds, total = itertools.accumulate(share for _, share in shares)
    middles = ((start + end) / 2 / max(ends[-1], 1) for start, end in itertools.pairwise(ends))
    return [shares[bisect.bisect(bounds, middle * total)][0] for middle in middles]
