"""Constant folding: an expression of weights alone is computed once, and is a weight from then on.

Kernels can then pack it. A product with a weight becomes `linear`, which has the tuned kernels.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from sdrt.graph.dtypes import F32
from sdrt.graph.graph import Graph
from sdrt.graph.ops.custom import is_users
from sdrt.graph.ops.products import linear
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of, producer
from sdrt.graph.weight import Weight, alias, is_loaded, rows_of
from sdrt.kernels.shared_patterns import is_packed
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.rewrite import nodes_for_users_kernels
from sdrt.runtime.devices import discovery
from sdrt.runtime.devices.device import Device
from sdrt.runtime.traced import Traced
from sdrt.runtime.tracing import Results

_MAX_GROWTH = 1 << 20  # values, by which a result may exceed the weights that it is made of

# Results by their formula, which names weights by id. Traces share them, and keep those weights alive.
_results: weakref.WeakValueDictionary[Hashable, Weight] = weakref.WeakValueDictionary()
_sources: dict[int, list[Weight]] = {}  # by the id of a result


def folded(graph: Graph, device: Device, options: Options) -> Graph:
    """Return a graph with the same inputs and results. What a user's kernel matches is left for it."""
    reserved = nodes_for_users_kernels(graph, device.info, options)
    folder = _Folder(graph, reserved, is_exact=options.precision is F32)
    outputs = zip(graph.outputs, graph.rebuilt(folder.replace), strict=True)
    return Graph(graph.inputs, [folder.operand(old, new) for old, new in outputs])


def _shared(formula: Hashable, sources: list[Weight], make: Callable[[], Weight]) -> Weight:
    result = _results.get(formula)
    if result is None:
        result = _results[formula] = make()
        _sources[id(result)] = sources
        weakref.finalize(result, _sources.pop, id(result))
    return result


class _Folder:
    def __init__(self, graph: Graph, reserved: set[Node], is_exact: bool) -> None:
        self._reserved = reserved
        self._is_exact = is_exact
        self._replaced: dict[Hashable, Tensor] = {}  # slices of quantised weights
        self._formulas: dict[Hashable, Hashable] = {}  # of each constant value
        self._weights: dict[Hashable, list[Weight]] = {}  # that it is made of
        for node in graph.nodes:
            if node not in reserved and not is_users(node.op) and all(map(self._is_constant, node.present_inputs)):
                self._note(node)

    def replace(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor] | None:
        """Give a node weights in place of its constant operands."""
        if node in self._reserved or self._is_constant(outputs_of(node)[0]):
            return None
        shape, dtype = node.results[0]
        if node.op.name == "matmul" and (weight := self._transposed_weight(node.present_inputs[1])) is not None:
            return [linear(self.operand(node.inputs[0], inputs[0]), self._multiplied(weight)).astype(dtype)]
        operands = [self.operand(old, new) for old, new in zip(node.inputs, inputs, strict=True)]
        if node.op.name == "linear":
            operands[1] = self._multiplied(operands[1])
        elif node.op.name == "slice" and type(table := operands[0]) is Weight and len(shape) > 1:
            axis, start, step = (node.attrs[name] for name in ("axis", "start", "step"))
            if table.dtype.block > 1 and (axis, step) == (0, 1):  # whole rows stay quantised
                rows = _shared((id(table), start, shape), [table], lambda: rows_of(table, start, start + shape[0]))
                self._replaced[key_of(outputs_of(node)[0])] = rows
                return [rows]
        return outputs_of(Node(node.op, operands, node.attrs, node.results))

    def _is_constant(self, tensor: Tensor) -> bool:
        """Quantised weights do not count, as they would grow several times."""
        if isinstance(tensor, Weight):
            return is_loaded(tensor) and not is_packed(tensor)
        return key_of(tensor) in self._formulas

    def _formula(self, tensor: Tensor | None) -> Hashable:
        return self._formulas[key_of(tensor)] if tensor is not None and producer(tensor) else id(tensor)

    def _weights_of(self, tensor: Tensor) -> list[Weight]:
        return [tensor] if isinstance(tensor, Weight) else self._weights[key_of(tensor)]

    def _note(self, node: Node) -> None:
        weights = list({id(each): each for x in node.present_inputs for each in self._weights_of(x)}.values())
        [result] = outputs_of(node)
        if result.size <= sum(weight.size for weight in weights) + _MAX_GROWTH:
            described = repr((node.op.name, dict(node.attrs), node.results, list(map(self._formula, node.inputs))))
            self._formulas[key_of(result)] = hashlib.sha256(described.encode()).digest()
            self._weights[key_of(result)] = weights

    def operand(self, old: Tensor | None, new: Tensor | None) -> Any:
        """Return the weight that stands for a constant, or else the tensor's copy."""
        is_expression = old is not None and key_of(old) in self._formulas
        return self._computed(old) if old is not None and is_expression else new

    def _computed(self, tensor: Tensor) -> Weight:
        weights = self._weights_of(tensor)

        def compute() -> Weight:
            handles = {id(weight): alias(weight) for weight in weights}  # the CPU's copies go with these

            def from_handles(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
                return outputs_of(Node(node.op, [handles.get(id(x), x) for x in inputs], node.attrs, node.results))

            [result] = Graph([], [tensor]).rebuilt(from_handles)
            on_cpu = ((discovery.device("cpu"), 1),)
            plan = Traced(Graph([], [result]), Results(result, [], []), on_cpu, Options(stock=True), cut=False)
            return Weight(np.asarray(plan.run([])), weights[0].name)

        return _shared(self._formula(tensor), weights, compute)

    def _transposed_weight(self, matrix: Tensor) -> Tensor | None:
        """Return the transpose of a matrix as a weight, if it can be one."""
        node = producer(matrix)
        if matrix.ndim != 2:
            return None
        if node and node.op.name == "transpose" and node not in self._reserved:
            source = self._replaced.get(key_of(node.present_inputs[0]), node.present_inputs[0])
            if isinstance(source, Weight):
                return source
        if not self._is_constant(matrix):
            return None
        transposed = matrix.T
        self._note(producer(transposed))  # type: ignore[arg-type]
        return self._computed(transposed)

    def _multiplied(self, weight: Any) -> Any:
        """Decode ggml's blocks for an exact product. With them, activations are rounded to 8 bits."""
        is_in_blocks = isinstance(weight, Weight) and weight.dtype.block > 1
        return weight.astype(F32) if self._is_exact and is_in_blocks else weight
