"""Choosing a kernel, or stock ggml, for every node of a graph."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sdrt.errors import KernelError
from sdrt.graph.graph import Graph
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor, outputs_of, producer
from sdrt.graph.weight import Weight
from sdrt.kernels import pattern
from sdrt.kernels.match import DeviceInfo, Match
from sdrt.kernels.registry import Kernel, registered_kernels
from sdrt.runtime.compiler import lowering
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.report import Refusal

MAX_SOURCES = 8  # of a custom node, beside its scratch
_MAX_EXPANSIONS = 32
Vet = Callable[[Kernel], bool]


@dataclass(frozen=True, eq=False)
class Choice:
    kernel: Kernel
    match: Match
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    units: list[Choice | Node]  # in running order; a bare node goes to stock ggml
    refusals: list[tuple[Node, Refusal]]

    def cut_at_blocks(self) -> list["Rewritten"]:
        """With the same choices. A kernel belongs to the block of its last node."""
        runs = [list(run) for _, run in itertools.groupby(self.units, lambda unit: nodes_of(unit)[-1].block)]
        graphs = self.graph.cut([node for unit in run for node in nodes_of(unit)] for run in runs)
        pieces = [Rewritten(graph, run, []) for graph, run in zip(graphs, [*runs, []], strict=False)]
        piece_of = {node: piece for piece in pieces for node in piece.graph.nodes}
        for node, refusal in self.refusals:
            piece_of.get(node, pieces[0]).refusals.append((node, refusal))
        return pieces


def nodes_of(unit: Choice | Node) -> tuple[Node, ...]:
    return unit.nodes if isinstance(unit, Choice) else (unit,)


def describe(node: Node) -> str:
    return f"{node.op.name}({', '.join(f'{x.dtype}{list(x.shape)}' for x in node.present_inputs)})"


def rewrite(graph: Graph, devices: Sequence[DeviceInfo], options: Options, is_sound: Vet | None = None) -> Rewritten:
    """`devices` is the plan's device, then the CPU if that is another."""
    refusals: list[tuple[Node, Refusal]] = []
    for _ in range(_MAX_EXPANSIONS):
        cover = _Cover(graph, devices[0], options, is_sound)
        cover.offer(devices[0], last_resort=False)
        composites = {node for node in cover.free if node.op.reference and not cover.is_stock(node)}
        if not composites:
            break
        refusals += [(node, item) for node in graph.nodes if node in composites for item in cover.refusals[node]]
        graph = graph.expanded(composites)
    else:
        raise KernelError(f"the reference of {describe(composites.pop())} calls itself without end")
    for device in devices:
        if not all(map(cover.is_stock, cover.free)):
            cover.offer(device, last_resort=True)
    for node in cover.free:
        if not cover.is_stock(node):
            tried = "".join(f"; {item.kernel}: {item.reason}" for item in dict.fromkeys(cover.refusals[node]))
            raise KernelError(f"nothing can run {describe(node)}: register a kernel or give the op a reference{tried}")
    refusals += [(node, item) for node in graph.nodes for item in dict.fromkeys(cover.refusals[node])]
    return Rewritten(graph, cover.in_order(), refusals)


class _Cover:
    def __init__(self, graph: Graph, device: DeviceInfo, options: Options, is_sound: Vet | None) -> None:
        self.graph, self.device, self.options, self.is_sound = graph, device, options, is_sound
        self.free = dict.fromkeys(graph.nodes)
        self.chosen: dict[Node, Choice] = {}
        self.refusals: dict[Node, list[Refusal]] = defaultdict(list)

    def is_stock(self, node: Node) -> bool:
        return lowering.covers(node, self.device, self.options.precision)

    def offer(self, device: DeviceInfo, last_resort: bool) -> None:
        """Later nodes are tried first, so that a pattern takes its longest ending."""
        for kernel in registered_kernels(device.kind):
            ends, names = pattern.root_ops(kernel.patterns[0]), pattern.operand_names(kernel.patterns)
            for node in reversed(self.graph.nodes):
                if node.op.name not in ends or node not in self.free:
                    continue
                for binding in pattern.find(kernel.patterns, node, self.graph, self.free):
                    nodes = tuple(sorted(binding.nodes.values(), key=lambda item: item.serial))
                    if last_resort and all(map(self.is_stock, nodes)):
                        continue
                    options = self.options
                    match = Match(binding, names, device, options.precision, options.attention, options.precise)
                    choice = Choice(kernel, match, nodes)
                    if reason := self._refusal(choice, last_resort):
                        self.refusals[node].append(Refusal(kernel.full_name, describe(node), reason))
                        continue
                    for taken in nodes:
                        del self.free[taken]
                        self.chosen[taken] = choice
                    break

    def _refusal(self, choice: Choice, last_resort: bool) -> str | None:
        kernel, match = choice.kernel, choice.match
        if self.options.disable & {kernel.name, kernel.full_name} or (self.options.stock and not last_resort):
            return "switched off"
        inputs = [tensor for tensor in match.inputs.values() if tensor is not None]
        roots = {producer(tensor) for tensor in match.outputs}
        for tensor in (tensor for node in choice.nodes if node not in roots for tensor in outputs_of(node)):
            if self.graph.is_output(tensor) or any(user not in choice.nodes for user in self.graph.users(tensor)):
                return "a value inside the pattern is used outside it"
        if any(producer(tensor) in choice.nodes for tensor in inputs) or (
            len(roots) > 1 and self._feeds_itself(choice)
        ):
            return "one of its inputs depends on one of its outputs"
        # Weights, and the plan's inputs on their own device, can travel beside the node.
        moved = match.device != self.device
        if sum(not isinstance(x, Weight) and (moved or self._is_computed(x)) for x in inputs) > MAX_SOURCES:
            return f"it has more than {MAX_SOURCES} computed inputs"
        if untaken := kernel.untaken_attributes(match):
            return f"it does not take the attribute {', '.join(sorted(untaken))}"
        if kernel.supports and not kernel.supports(match):
            return "not supported"
        if kernel.preferred and not last_resort and not kernel.preferred(match):
            return "not preferred"
        if self.is_sound and not moved and not self.is_sound(kernel):
            return "it gave wrong results on this device"
        return None

    def _is_computed(self, tensor: Tensor) -> bool:
        node = producer(tensor)
        return node in self.free or node in self.chosen

    def _needs(self, unit: Choice | Node) -> Iterator[Choice | Node]:
        nodes = nodes_of(unit)
        for node in (producer(tensor) for member in nodes for tensor in member.present_inputs):
            if node is not None and node not in nodes and (node in self.free or node in self.chosen):
                yield self.chosen.get(node, node)

    def _feeds_itself(self, choice: Choice) -> bool:
        pending, seen = list(self._needs(choice)), set()
        while pending:
            unit = pending.pop()
            if unit in choice.nodes:
                return True
            if unit not in seen:
                seen.add(unit)
                pending += self._needs(unit)
        return False

    def in_order(self) -> list[Choice | Node]:
        """As near to the order of tracing as the fused patterns allow."""
        units = {self.chosen.get(node, node): node.serial for node in self.graph.nodes}
        waiting = {unit: set(self._needs(unit)) for unit in units}
        followers = defaultdict(list)
        for unit, needed in waiting.items():
            for other in needed:
                followers[other].append(unit)
        ready = sorted((serial, unit) for unit, serial in units.items() if not waiting[unit])
        order = []
        while ready:
            order.append(done := heapq.heappop(ready)[1])
            for unit in followers[done]:
                waiting[unit].remove(done)
                if not waiting[unit]:
                    heapq.heappush(ready, (units[unit], unit))
        return order
