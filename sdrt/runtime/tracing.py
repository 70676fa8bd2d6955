"""Calling a function on symbolic tensors to get its graph."""

import gc
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sdrt.errors import GraphError
from sdrt.graph.dtypes import DType, Shape
from sdrt.graph.graph import Graph, reachable_nodes
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Tensor, another_handle, key_of, made_while_tracing, producer
from sdrt.runtime.trees import leaves, map_leaves


@dataclass(frozen=True)
class ArrayArgument:
    """Stands for an array argument in a call's signature."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class FixedArgument:
    """Any other argument. It is part of the signature, so a new value traces again."""

    key: Hashable
    value: Any = field(compare=False)


def trace(name: str, function: Callable[..., Any], call: Any) -> tuple[Graph, Any]:
    """The graph, and what the function returned. `call` is its (args, kwargs), with the classes above as leaves.

    Python runs the function only this once, so a value that it keeps would never be updated, and is an error.
    """
    handed_out: list[weakref.ref[Tensor]] = []
    graph, results = _trace_with_own_handles(name, function, call, handed_out)
    if any(handle() is not None for handle in handed_out):
        gc.collect()  # it may only be in a cycle
    if kept := [tensor for handle in handed_out if (tensor := handle()) is not None]:
        raise GraphError(
            f"{name} keeps the traced value {kept[-1]} in an attribute, a list or another object that outlives the "
            "call, where later calls would not update it. To keep state, take it as an argument and return its new "
            "value: `y, state = step(x, state)`."
        )
    return graph, results


def _trace_with_own_handles(
    name: str, function: Callable[..., Any], call: Any, handed_out: list[weakref.ref[Tensor]]
) -> tuple[Graph, Any]:
    """Nothing in the result holds a tensor that the function saw, so those that stay alive are kept by it."""
    inputs: list[Tensor] = []

    def stand_in(leaf: ArrayArgument | FixedArgument) -> Any:
        if isinstance(leaf, FixedArgument):
            return leaf.value
        inputs.append(Tensor(leaf.shape, leaf.dtype))
        return inputs[-1]

    args, kwargs = map_leaves(stand_in, call)
    handed_out += map(weakref.ref, inputs)
    token = made_while_tracing.set(handed_out)
    try:
        returned = function(*args, **kwargs)
    finally:
        made_while_tracing.reset(token)

    results = map_leaves(lambda leaf: checks.tensor(name, leaf) if isinstance(leaf, np.ndarray) else leaf, returned)
    if not (outputs := {key_of(leaf): leaf for leaf in leaves(results) if isinstance(leaf, Tensor)}):
        raise GraphError(
            f"{name} must return tensors, alone or in tuples, lists or dicts; it returned {returned!r:.80}"
        )

    own_inputs = {id(tensor): Tensor(tensor.shape, tensor.dtype) for tensor in inputs}

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and producer(leaf):
            return another_handle(leaf)
        return own_inputs.get(id(leaf), leaf)

    for node in reachable_nodes(inputs, outputs.values()):
        node.set_inputs([own(tensor) for tensor in node.inputs])
    return Graph(list(own_inputs.values()), [own(tensor) for tensor in outputs.values()]), map_leaves(own, results)
