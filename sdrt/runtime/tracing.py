"""Calling a function on symbolic tensors to get its graph."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sdrt.errors import GraphError
from sdrt.graph.dtypes import DType, Shape
from sdrt.graph.graph import Graph, reachable_nodes
from sdrt.graph.ops import checks
from sdrt.graph.tensor import Tensor, another_handle, key_of, made_while_tracing, producer
from sdrt.runtime.state import State, StateUses, Write, state_uses
from sdrt.runtime.trees import leaves, map_leaves


@dataclass(frozen=True)
class ArrayArgument:
    """Stands for an array argument in a call's signature."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class StaticArgument:
    """Any other argument. It is part of the signature, so a new value traces again."""

    value: Any


class Results(NamedTuple):
    """What a function returned, and what it does with states."""

    returned: Any
    read: list[State]  # which are its graph's last inputs
    writes: list[Write]


def trace(name: str, function: Callable[..., Any], signature: Any) -> tuple[Graph, Results]:
    """Call a function on symbolic tensors, and return its graph and its results.

    `signature` is the call's (args, kwargs), with the two classes above as leaves.
    Python runs the function only this once, so a tensor that it keeps would never be updated, and
    is an error.
    """
    seen: list[weakref.ref[Tensor]] = []
    graph, results = _trace_with_own_handles(name, function, signature, seen)
    for generation in (0, 2):  # they may only be in a cycle, and collecting all generations takes long
        if _still_alive(seen):
            gc.collect(generation)
    if leaked := _still_alive(seen):
        raise GraphError(
            f"{name} keeps the traced value {leaked[-1]} in an attribute, a list or another object that outlives the "
            "call, where later calls would not update it. To keep state, write it to an `sdrt.State`, or take it as an "
            "argument and return its new value: `y, state = step(x, state)`."
        )
    return graph, results


@contextlib.contextmanager
def set_to(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def apart_from_other_traces() -> contextlib.AbstractContextManager[None]:
    """Make tensors that do not count as kept by a function that is being traced around this."""
    return set_to(made_while_tracing, None)


def _still_alive(references: list[weakref.ref[Tensor]]) -> list[Tensor]:
    tensors = (reference() for reference in references)
    return [tensor for tensor in tensors if tensor is not None]


def _trace_with_own_handles(
    name: str, function: Callable[..., Any], signature: Any, seen: list[weakref.ref[Tensor]]
) -> tuple[Graph, Results]:
    """Trace a function, and add to `seen` every Tensor object that it was given or made.

    The result holds none of those objects, only other handles on the same values. So any that
    stay alive afterwards are kept by the function.
    """
    inputs: list[Tensor] = []

    def make_argument(leaf: ArrayArgument | StaticArgument) -> Any:
        if isinstance(leaf, StaticArgument):
            return leaf.value
        tensor = Tensor(leaf.shape, leaf.dtype)
        inputs.append(tensor)
        return tensor

    args, kwargs = map_leaves(make_argument, signature)
    uses = StateUses()
    with set_to(made_while_tracing, seen), set_to(state_uses, uses):
        returned = function(*args, **kwargs)
    inputs += uses.inputs.values()
    seen.extend(map(weakref.ref, inputs))

    def array_as_constant(leaf: Any) -> Any:
        return checks.tensor(name, leaf) if isinstance(leaf, np.ndarray) else leaf

    results = Results(map_leaves(array_as_constant, returned), list(uses.inputs), uses.writes)
    input_ids = set(map(id, inputs))
    computed_starts = [write.at for write in uses.writes if id(write.at) not in input_ids]
    wanted = leaves((results.returned, [write.rows for write in uses.writes], computed_starts))
    outputs = {key_of(leaf): leaf for leaf in wanted if isinstance(leaf, Tensor)}
    if not outputs:
        raise GraphError(
            f"{name} must return tensors, alone or in tuples, lists or dicts; it returned {returned!r:.80}"
        )

    own_inputs = {id(tensor): type(tensor)(tensor.shape, tensor.dtype) for tensor in inputs}

    def own_handle(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and producer(leaf):
            return another_handle(leaf)
        return own_inputs.get(id(leaf), leaf)

    for node in reachable_nodes(inputs, outputs.values()):
        node.set_inputs([own_handle(tensor) for tensor in node.inputs])
    own_outputs = [own_handle(tensor) for tensor in outputs.values()]
    graph = Graph(list(own_inputs.values()), own_outputs)
    return graph, map_leaves(own_handle, results)
