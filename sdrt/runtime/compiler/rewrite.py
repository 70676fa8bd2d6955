"""Choosing a kernel, or stock ggml, for every node of a graph."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sdrt.cancelling import raise_if_cancelled
from sdrt.errors import KernelError
from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node, Tensor, outputs_of, producer
from sdrt.graph.weight import Weight
from sdrt.kernels import pattern
from sdrt.kernels.formats import Layout
from sdrt.kernels.match import DeviceInfo, Match
from sdrt.kernels.registry import Kernel, is_built_in, registered_kernels
from sdrt.runtime.compiler import lowering
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.report import Refusal

MAX_SOURCES = 8  # of a custom node, beside its scratch
_MAX_EXPANSIONS = 32  # how deep references may call other ops that have references

KernelCheck: TypeAlias = Callable[[Kernel], bool]  # whether a kernel gives right results on a device


@dataclass(frozen=True, eq=False)
class KernelChoice:
    """A kernel, and the nodes that it fuses at one place in a graph."""

    kernel: Kernel
    match: Match
    nodes: tuple[Node, ...]


Unit: TypeAlias = KernelChoice | Node  # what runs as one step; a bare node goes to stock ggml


@dataclass(frozen=True)
class Rewritten:
    """A graph in which a kernel or stock ggml has taken every node."""

    graph: Graph
    units: list[Unit]  # in running order
    refusals: list[tuple[Node, Refusal]]

    def cut_at_blocks(self) -> list["Rewritten"]:
        """Cut into pieces that keep these choices.

        A kernel belongs to the block of its last node.
        """
        by_block = itertools.groupby(self.units, lambda unit: nodes_of(unit)[-1].block)
        unit_runs = [list(units) for _, units in by_block]
        node_runs = [itertools.chain.from_iterable(map(nodes_of, units)) for units in unit_runs]
        graphs = self.graph.cut(node_runs)

        pieces = []
        piece_of: dict[Node, Rewritten] = {}
        # One more graph, without nodes, follows if there are results that no node makes.
        for graph, units in zip(graphs, [*unit_runs, []], strict=False):
            piece = Rewritten(graph, units, [])
            pieces.append(piece)
            piece_of |= dict.fromkeys(graph.nodes, piece)
        for node, refusal in self.refusals:
            piece_of.get(node, pieces[0]).refusals.append((node, refusal))
        return pieces


def nodes_of(unit: Unit) -> tuple[Node, ...]:
    return unit.nodes if isinstance(unit, KernelChoice) else (unit,)


def rewrite(
    graph: Graph, devices: Sequence[DeviceInfo], options: Options, is_sound: KernelCheck | None = None
) -> Rewritten:
    """Give every node to a kernel or to stock ggml.

    `devices` is the plan's device, then the CPU if that is another.
    """
    refusals: list[tuple[Node, Refusal]] = []

    # An op that nothing takes is replaced by its reference, and the whole graph is matched again.
    for _ in range(_MAX_EXPANSIONS):
        selector = _KernelSelector(graph, devices[0], options, is_sound)
        selector.match_kernels(devices[0], last_resort=False)
        composites = {node for node in selector.unmatched if node.op.reference and not selector.is_stock(node)}
        if not composites:
            break
        for node in graph.nodes:
            if node in composites:
                refusals += [(node, refusal) for refusal in selector.refusals[node]]
        graph = graph.expanded(composites)
    else:
        raise KernelError(f"the reference of {_describe(composites.pop())} calls itself without end")

    # What stock ggml cannot run goes to any kernel that supports it, on the CPU if need be.
    for device in devices:
        if not all(map(selector.is_stock, selector.unmatched)):
            selector.match_kernels(device, last_resort=True)
    for node in selector.unmatched:
        if not selector.is_stock(node):
            distinct = dict.fromkeys(selector.refusals[node])
            tried = "".join(f"; {refusal.kernel}: {refusal.reason}" for refusal in distinct)
            raise KernelError(f"nothing can run {_describe(node)}: register a kernel or give the op a reference{tried}")

    for node in graph.nodes:
        for refusal in dict.fromkeys(selector.refusals[node]):
            refusals.append((node, refusal))
    return Rewritten(graph, selector.units_in_order(), refusals)


def nodes_for_users_kernels(graph: Graph, device: DeviceInfo, options: Options) -> set[Node]:
    """Find the nodes that kernels other than sdrt's would take."""
    selector = _KernelSelector(graph, device, options, None)
    selector.match_kernels(device, last_resort=False, only_users=True)
    return set(selector.chosen)


def _describe(node: Node) -> str:
    """Write a node as in `add(f32[4, 6], f32[6])`."""
    operands = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in node.present_inputs)
    return f"{node.op.name}({operands})"


class _KernelSelector:
    """Matches kernels' patterns against one graph, greedily, and records why any was refused."""

    def __init__(self, graph: Graph, device: DeviceInfo, options: Options, is_sound: KernelCheck | None) -> None:
        self.graph = graph
        self.device = device
        self.options = options
        self.is_sound = is_sound
        self._all_nodes = dict.fromkeys(graph.nodes)  # an ordered set
        self.unmatched = dict(self._all_nodes)
        self.chosen: dict[Node, KernelChoice] = {}
        self.refusals: dict[Node, list[Refusal]] = defaultdict(list)

    def is_stock(self, node: Node) -> bool:
        """Say whether stock ggml can run a node."""
        return lowering.can_lower(node, self.device, self.options.precision)

    def match_kernels(self, device: DeviceInfo, last_resort: bool, only_users: bool = False) -> None:
        """Let a device's kernels take the unmatched nodes, highest priority first.

        Later nodes are tried first, so that a pattern takes its longest epilogue.
        As a `last_resort`, a kernel need not be preferred, but takes only what stock ggml cannot run.
        """
        for kernel in registered_kernels(device.kind):
            is_users = not is_built_in(kernel.prepare)
            if only_users and not is_users:
                continue
            last_ops = pattern.root_ops(kernel.patterns[0])
            operand_names = pattern.operand_names(kernel.patterns)
            for node in reversed(self.graph.nodes):
                if node.op.name not in last_ops:
                    continue
                refusals_before = len(self.refusals[node])
                if node in self.unmatched:
                    raise_if_cancelled()
                    self._match_at(node, kernel, operand_names, device, last_resort)
                if is_users and not last_resort and len(self.refusals[node]) == refusals_before:
                    self._note_a_miss(node, kernel)

    def _note_a_miss(self, node: Node, kernel: Kernel) -> None:
        """Tell a kernel's author why it was not even offered a node that its pattern ends in."""
        if node in self.chosen and self.chosen[node].kernel is kernel:
            return
        binding = next(pattern.find(kernel.patterns, node, self.graph, self._all_nodes), None)
        if binding:
            takers = (
                self.chosen[member].kernel.full_name for member in binding.nodes.values() if member in self.chosen
            )
            reason = f"outranked by {next(takers, 'another')}"
        else:
            reason = pattern.mismatch(kernel.patterns[0], node) or "the rest of its pattern is not there"
        self.refusals[node].append(Refusal(kernel.full_name, _describe(node), reason))

    def _match_at(
        self, node: Node, kernel: Kernel, operand_names: Sequence[str], device: DeviceInfo, last_resort: bool
    ) -> None:
        """Give a kernel the first match that ends at `node` and that it does not refuse, if any."""
        options = self.options
        for binding in pattern.find(kernel.patterns, node, self.graph, self.unmatched):
            nodes = tuple(sorted(binding.nodes.values(), key=lambda member: member.serial))
            if last_resort and all(map(self.is_stock, nodes)):
                continue
            match = Match(
                binding,
                operand_names,
                device,
                options.precision,
                options.attention,
                options.convolution,
                options.precise,
            )
            choice = KernelChoice(kernel, match, nodes)
            if reason := self._reason_to_refuse(choice, last_resort):
                self.refusals[node].append(Refusal(kernel.full_name, _describe(node), reason))
                continue
            for member in nodes:
                del self.unmatched[member]
                self.chosen[member] = choice
            return

    def _reason_to_refuse(self, choice: KernelChoice, last_resort: bool) -> str | None:
        kernel = choice.kernel
        match = choice.match
        is_disabled = self.options.disable & {kernel.name, kernel.full_name}
        if is_disabled or (self.options.stock and not last_resort):
            return "switched off"

        inputs = [tensor for tensor in match.inputs.values() if tensor is not None]
        output_nodes = {producer(tensor) for tensor in match.outputs}
        if self._hides_a_needed_value(choice, output_nodes):
            return "a value inside the pattern is used outside it"
        reads_own_result = any(producer(tensor) in choice.nodes for tensor in inputs)
        if reads_own_result or (len(output_nodes) > 1 and self._makes_a_cycle(choice)):
            return "one of its inputs depends on one of its outputs"

        # Weights, and the plan's inputs on their own device, need not be sources of the ggml node.
        is_fallback = match.device != self.device
        sources = [tensor for tensor in inputs if not isinstance(tensor, Weight)]
        if len(sources) > MAX_SOURCES and not is_fallback:
            sources = [tensor for tensor in sources if self._is_computed(tensor)]
        if len(sources) > MAX_SOURCES:
            return f"it has more than {MAX_SOURCES} computed inputs"

        if untaken := kernel.untaken_attributes(match):
            return f"it does not take the attribute {', '.join(sorted(untaken))}"
        if kernel.supports and not kernel.supports(match):
            return f"not supported: {match.reason}".removesuffix(": ")
        if kernel.preferred and not last_resort and not kernel.preferred(match):
            return f"not preferred: {match.reason}".removesuffix(": ")
        if not is_built_in(kernel.prepare):
            for name, form in kernel.stated_formats(match).items():
                if isinstance(form, Layout) and match.inputs.get(name) is not None and not match.is_weight(name):
                    return f"it wants {name} in a Layout, which only a weight can have"
        if self.is_sound and not is_fallback and not self.is_sound(kernel):
            return "it gave wrong results on this device"
        return None

    def _hides_a_needed_value(self, choice: KernelChoice, output_nodes: set[Node | None]) -> bool:
        """Say whether a value that the fused kernel never writes is read by anything else."""
        for node in choice.nodes:
            if node in output_nodes:
                continue
            for tensor in outputs_of(node):
                if self.graph.is_output(tensor):
                    return True
                if any(user not in choice.nodes for user in self.graph.users(tensor)):
                    return True
        return False

    def _is_computed(self, tensor: Tensor) -> bool:
        """Say whether one of this graph's nodes makes a tensor."""
        node = producer(tensor)
        return node in self.unmatched or node in self.chosen

    def _dependencies(self, unit: Unit) -> Iterator[Unit]:
        """Yield the units whose results this one reads."""
        members = nodes_of(unit)
        for member in members:
            for tensor in member.present_inputs:
                source = producer(tensor)
                if source is None or source in members:
                    continue
                if source in self.chosen:
                    yield self.chosen[source]
                elif source in self.unmatched:
                    yield source

    def _makes_a_cycle(self, choice: KernelChoice) -> bool:
        """Say whether a kernel would depend, through other units, on one of its own nodes."""
        pending = list(self._dependencies(choice))
        seen = set()
        while pending:
            unit = pending.pop()
            if unit in choice.nodes:
                return True
            if unit not in seen:
                seen.add(unit)
                pending += self._dependencies(unit)
        return False

    def units_in_order(self) -> list[Unit]:
        """Sort the units topologically, as near to the order of tracing as the fused patterns allow."""
        serial_of = {self.chosen.get(node, node): node.serial for node in self.graph.nodes}
        waits_for = {unit: set(self._dependencies(unit)) for unit in serial_of}
        readers_of = defaultdict(list)
        for unit, dependencies in waits_for.items():
            for dependency in dependencies:
                readers_of[dependency].append(unit)

        ready = sorted((serial, unit) for unit, serial in serial_of.items() if not waits_for[unit])  # a heap
        order = []
        while ready:
            _, unit = heapq.heappop(ready)
            order.append(unit)
            for reader in readers_of[unit]:
                waits_for[reader].remove(unit)
                if not waits_for[reader]:
                    heapq.heappush(ready, (serial_of[reader], reader))
        return order
