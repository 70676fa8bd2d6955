"""The table of every op that a graph can hold, by name.

A new op's name starts with "sdrt.", since a user's program may have defined the plain one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sdrt.errors import GraphError


@dataclass(frozen=True, eq=False)
class Op:
    """A kind of node, such as `add` or `attention`.

    `reference` computes the op from other ops. It takes the operands, then the attributes by name.
    """

    name: str
    operands: tuple[str, ...]  # their names; empty where their number varies
    reference: Callable[..., Any] | None = None
    commutative: bool = False


OPS: dict[str, Op] = {}


def declare(
    name: str,
    operands: str,
    reference: Callable[..., Any] | None = None,
    commutative: bool = False,
) -> Op:
    """Register a new op. `operands` names its operands, separated by spaces."""
    if name in OPS:
        raise GraphError(f"an op named {name!r} exists already; choose another name")
    OPS[name] = Op(name, tuple(operands.split()), reference, commutative)
    return OPS[name]
