"""Circular padding, with which convolutions draw a picture that tiles without seams."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Axes(NamedTuple):
    rows: bool = False  # the last row is followed by the first
    columns: bool = False


_NEITHER = Axes()
circular_axes: ContextVar[Axes] = ContextVar("circular_axes", default=_NEITHER)


@contextlib.contextmanager
def circular(axes: Axes) -> Iterator[None]:
    """Make each `nn.Conv2d` that runs within wrap around these axes, where it would pad with zeros."""
    token = circular_axes.set(axes)
    try:
        yield
    finally:
        circular_axes.reset(token)
