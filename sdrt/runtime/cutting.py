"""Compiling a graph into execution plans: one in all, or one for each block, on one device or several."""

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
from sdrt.runtime.plan import ExecutionPlan, with_cpu

# Devices, each with the proportion of the weights that it takes, as in llama.cpp's --tensor-split.
DeviceSplit: TypeAlias = tuple[tuple[Device, int], ...]


def make_plans(graph: Graph, split: DeviceSplit, options: Options, cut: bool) -> tuple[Graph, list[ExecutionPlan]]:
    """Compile a graph into plans that run in turn. With `cut`, each block is a plan of its own.

    Also returns the graph that the plans are pieces of: this one, or a copy with the same inputs.
    """
    first_device, _ = split[0]
    if not cut:
        return graph, [_compile_whole(graph, first_device, options)]
    if len(split) == 1:
        return _compile_and_cut(graph, first_device, options)

    pieces = graph.cut_at_blocks()
    devices = _assign_devices(pieces, split)
    plans = [_compile_whole(piece, device, options) for piece, device in zip(pieces, devices, strict=True)]
    return graph, plans


def _compile_whole(graph: Graph, device: Device, options: Options) -> ExecutionPlan:
    targets = [target.info for target in with_cpu(device)]
    whole = rewrite(graph, targets, options, device.is_kernel_sound)
    [program] = assemble(whole, [whole], targets, device.is_kernel_sound)
    return ExecutionPlan(graph, program, whole.refusals, device, options)


def _compile_and_cut(graph: Graph, device: Device, options: Options) -> tuple[Graph, list[ExecutionPlan]]:
    """Choose kernels first and cut afterwards, so a streamed network gives the bytes of a whole one."""
    targets = [target.info for target in with_cpu(device)]
    whole = rewrite(graph, targets, options, device.is_kernel_sound)
    pieces = whole.cut_at_blocks()
    programs = assemble(whole, pieces, targets, device.is_kernel_sound)
    plans = [
        ExecutionPlan(piece.graph, program, piece.refusals, device, options)
        for piece, program in zip(pieces, programs, strict=True)
    ]
    return whole.graph, plans


def _assign_devices(pieces: Sequence[Graph], split: DeviceSplit) -> list[Device]:
    """Give each device a run of pieces, whose weights are about its proportion of all weights.

    With the weights laid end to end, a piece goes to the device in whose part its middle lies.
    """
    devices = [device for device, _ in split]
    *boundaries, total_proportion = itertools.accumulate(proportion for _, proportion in split)
    sizes = [_weight_bytes(piece) for piece in pieces]
    total_bytes = max(sum(sizes), 1)

    assigned = []
    start = 0
    for size in sizes:
        end = start + size
        middle = (start + end) / 2 / total_bytes
        assigned.append(devices[bisect.bisect(boundaries, middle * total_proportion)])
        start = end
    return assigned


def _weight_bytes(graph: Graph) -> int:
    """Add up the sizes of a graph's weights, counting each once."""
    sizes = {}
    for node in graph.nodes:
        for tensor in node.inputs:
            if isinstance(tensor, Weight):
                sizes[id(tensor)] = tensor.dtype.nbytes(tensor.shape)
    return sum(sizes.values())
