"""A value as the runtime sees it."""

from typing import NamedTuple

from sdrt.graph.dtypes import Shape
from sdrt.kernels.formats import Format


class Value(NamedTuple):
    """One reading of a piece of memory. Reshaping and transposing give another reading of the same storage."""

    storage: int
    shape: Shape
    format: Format

    def __repr__(self) -> str:
        return f"{self.storage}:{self.format}{self.shape}"
