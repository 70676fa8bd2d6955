"""A traced function: its inputs, its outputs and the nodes between them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.node import Node, inside
from sdrt.graph.tensor import Tensor, key_of, outputs_of, producer
from sdrt.graph.weight import Weight


class Graph:
    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.nodes = reachable_nodes(self.inputs, self.outputs)
        self._output_keys = {key_of(tensor) for tensor in self.outputs}
        self._users: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.present_inputs:
                self._users[key_of(tensor)].append(node)

    def users(self, tensor: Tensor) -> list[Node]:
        return self._users.get(key_of(tensor), [])

    def is_output(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._output_keys

    def expanded(self, composites: Collection[Node]) -> "Graph":
        """A copy in which each of `composites` is replaced by its op's reference."""
        outputs = self.rebuilt(lambda node, inputs: _trace_reference(node, inputs) if node in composites else None)
        return Graph(self.inputs, outputs)

    def rebuilt(self, replace: Callable[[Node, Sequence[Tensor | None]], list[Tensor] | None]) -> list[Tensor]:
        """The outputs of a copy. `replace` gets each node with its new inputs, and may give its results."""
        moved: dict[Hashable, Tensor] = {}
        for node in self.nodes:
            inputs = [tensor if tensor is None else moved.get(key_of(tensor), tensor) for tensor in node.inputs]
            with inside(node.block):
                results = replace(node, inputs) or outputs_of(Node(node.op, inputs, node.attrs, node.results))
            moved.update(zip(map(key_of, outputs_of(node)), results, strict=True))
        return [moved.get(key_of(tensor), tensor) for tensor in self.outputs]

    def cut_at_blocks(self) -> list["Graph"]:
        """Into each block and each stretch between blocks."""
        return self.cut(stretch for _, stretch in itertools.groupby(self.nodes, lambda node: node.block))

    def cut(self, stretches: Iterable[Iterable[Node]]) -> list["Graph"]:
        """Graphs that, run in turn, do this one's work: one for each stretch, then one for results that no node makes.

        Each takes this graph's inputs and earlier pieces' outputs, matched by `key_of`.
        """
        pieces = []
        for stretch in stretches:
            nodes = dict.fromkeys(stretch)
            inputs = {
                key_of(tensor): tensor
                for node in nodes
                for tensor in node.present_inputs
                if producer(tensor) not in nodes and not isinstance(tensor, Weight)
            }
            outputs = [
                tensor
                for node in nodes
                for tensor in outputs_of(node)
                if self.is_output(tensor) or any(user not in nodes for user in self.users(tensor))
            ]
            pieces.append(Graph(list(inputs.values()), outputs))
        if passed := [tensor for tensor in self.outputs if producer(tensor) is None]:
            pieces.append(Graph([tensor for tensor in passed if not isinstance(tensor, Weight)], passed))
        return pieces


def reachable_nodes(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> list[Node]:
    """The nodes that the outputs depend on, in the order of tracing."""
    given = {key_of(tensor) for tensor in inputs}
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        node = producer(tensor)
        if key_of(tensor) in given or isinstance(tensor, Weight) or node in found:
            continue
        if node is None:
            raise GraphError(f"{tensor} belongs to another traced call; pass it as an argument instead of keeping it")
        found.add(node)
        pending += node.present_inputs
    return sorted(found, key=lambda node: node.serial)


def _trace_reference(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    assert node.op.reference
    returned = node.op.reference(*inputs, **node.attrs)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    shapes, declared = [getattr(result, "shape", None) for result in results], [shape for shape, _ in node.results]
    if shapes != declared:
        raise ShapeError(f"{node.op.name}: its reference returns shapes {shapes}, but the op declares {declared}")
    return [result.astype(dtype) for result, (_, dtype) in zip(results, node.results, strict=True)]
