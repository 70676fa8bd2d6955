"""The marks around a network's repeated blocks, at which a plan can be cut."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Block:
    """One use of `block`. Two of the same name are different blocks."""

    name: str


current_block: ContextVar[Block | None] = ContextVar("block", default=None)


def block(name: str = "block") -> contextlib.AbstractContextManager[None]:
    """Mark the ops traced within as one block, at whose ends a plan can be cut.

    Where marks nest, the outermost counts.
    """
    return inside_block(current_block.get() or Block(name))


@contextlib.contextmanager
def inside_block(mark: Block | None) -> Iterator[None]:
    """Put the nodes made within into this block, or into none."""
    token = current_block.set(mark)
    try:
        yield
    finally:
        current_block.reset(token)
