"""Ops, the nodes that apply them, and the marks around a network's repeated blocks."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sdrt.errors import GraphError
from sdrt.graph.dtypes import DType, Shape

if TYPE_CHECKING:
    from sdrt.graph.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Op:
    """`reference` computes the op from other ops; it takes the operands, then the attributes by name."""

    name: str
    operands: tuple[str, ...]  # empty where their number varies
    reference: Callable[..., Any] | None = None
    commutative: bool = False


OPS: dict[str, Op] = {}


def declare(name: str, operands: str, reference: Callable[..., Any] | None = None, commutative: bool = False) -> Op:
    if name in OPS:
        raise GraphError(f"an op named {name!r} exists already; choose another name")
    OPS[name] = Op(name, tuple(operands.split()), reference, commutative)
    return OPS[name]


@dataclass(frozen=True, eq=False)
class Block:
    name: str


_current_block: ContextVar[Block | None] = ContextVar("block", default=None)
_serials = itertools.count()


@contextlib.contextmanager
def inside(mark: Block | None) -> Iterator[None]:
    token = _current_block.set(mark)
    try:
        yield
    finally:
        _current_block.reset(token)


def block(name: str = "block") -> contextlib.AbstractContextManager[None]:
    """Mark the ops traced within as one block, at whose ends a plan can be cut. The outermost mark counts."""
    return inside(_current_block.get() or Block(name))


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: Sequence["Tensor | None"]  # None for an optional operand that is absent
    attrs: Mapping[str, Any]
    results: Sequence[tuple[Shape, DType]]
    block: Block | None = field(default_factory=_current_block.get)
    serial: int = field(default_factory=_serials.__next__)  # rises in the order of tracing, so inputs come first
    present_inputs: list["Tensor"] = field(init=False)

    def __post_init__(self) -> None:
        self.set_inputs(self.inputs)

    def set_inputs(self, inputs: Sequence["Tensor | None"]) -> None:
        self.inputs = inputs
        self.present_inputs = [tensor for tensor in inputs if tensor is not None]
