"""A traced function: its inputs, its outputs and the nodes between them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.blocks import inside_block
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of, producer
from sdrt.graph.weight import Weight

# Takes a node and its new inputs. Returns what stands for its results, or None to keep the node.
Replacer = Callable[[Node, Sequence[Tensor | None]], list[Tensor] | None]


class Graph:
    """The nodes that lead from `inputs` to `outputs`, in the order of tracing."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.nodes = reachable_nodes(self.inputs, self.outputs)
        self._output_keys = {key_of(tensor) for tensor in self.outputs}
        self._users: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.present_inputs:
                self._users[key_of(tensor)].append(node)

    def users(self, tensor: Tensor) -> list[Node]:
        """Return the nodes that read this tensor."""
        return self._users.get(key_of(tensor), [])

    def is_output(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._output_keys

    def expanded(self, composites: Collection[Node]) -> "Graph":
        """Return a copy in which each of `composites` is replaced by its op's reference."""

        def expand(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor] | None:
            return _trace_reference(node, inputs) if node in composites else None

        return Graph(self.inputs, self.rebuilt(expand))

    def rebuilt(self, replace: Replacer) -> list[Tensor]:
        """Copy the nodes in order, offering each to `replace`, and return the copy's outputs."""
        copies: dict[Hashable, Tensor] = {}
        for node in self.nodes:
            inputs = [None if x is None else copies.get(key_of(x), x) for x in node.inputs]
            with inside_block(node.block):
                results = replace(node, inputs)
                if not results:
                    results = outputs_of(Node(node.op, inputs, node.attrs, node.results))
            for original, copy in zip(outputs_of(node), results, strict=True):
                copies[key_of(original)] = copy
        return [copies.get(key_of(tensor), tensor) for tensor in self.outputs]

    def cut_at_blocks(self) -> list["Graph"]:
        """Cut the graph into its blocks and the stretches of nodes between them."""
        by_block = itertools.groupby(self.nodes, lambda node: node.block)
        return self.cut(stretch for _, stretch in by_block)

    def cut(self, stretches: Iterable[Iterable[Node]]) -> list["Graph"]:
        """Cut the graph into subgraphs that, run in turn, do its work.

        There is one for each stretch of nodes, then one for any outputs that no node makes. Each
        takes this graph's inputs and earlier subgraphs' outputs, matched by `key_of`.
        """
        subgraphs = [self._subgraph(stretch) for stretch in stretches]
        passed_through = [tensor for tensor in self.outputs if producer(tensor) is None]
        if passed_through:
            inputs = [tensor for tensor in passed_through if not isinstance(tensor, Weight)]
            subgraphs.append(Graph(inputs, passed_through))
        return subgraphs

    def _subgraph(self, stretch: Iterable[Node]) -> "Graph":
        """Make a graph of these nodes, which returns every result that is needed outside them."""
        nodes = dict.fromkeys(stretch)  # as an ordered set
        inputs: dict[Hashable, Tensor] = {}
        outputs = []
        for node in nodes:
            for tensor in node.present_inputs:
                if producer(tensor) not in nodes and not isinstance(tensor, Weight):
                    inputs[key_of(tensor)] = tensor
            for tensor in outputs_of(node):
                if self.is_output(tensor) or any(user not in nodes for user in self.users(tensor)):
                    outputs.append(tensor)
        return Graph(list(inputs.values()), outputs)


def reachable_nodes(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> list[Node]:
    """Return the nodes that the outputs depend on, in the order of tracing."""
    input_keys = {key_of(tensor) for tensor in inputs}
    reached: set[Node] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        node = producer(tensor)
        if key_of(tensor) in input_keys or isinstance(tensor, Weight) or node in reached:
            continue
        if node is None:
            raise GraphError(f"{tensor} belongs to another traced call; pass it as an argument instead of keeping it")
        reached.add(node)
        pending += node.present_inputs
    return sorted(reached, key=lambda node: node.serial)


def _trace_reference(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Trace the reference of a node's op on `inputs`, and cast its results to the node's types."""
    assert node.op.reference
    returned = node.op.reference(*inputs, **node.attrs)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    shapes = [getattr(result, "shape", None) for result in results]
    declared = [shape for shape, _ in node.results]
    if shapes != declared:
        raise ShapeError(f"{node.op.name}: its reference returns shapes {shapes}, but the op declares {declared}")
    return [result.astype(dtype) for result, (_, dtype) in zip(results, node.results, strict=True)]
