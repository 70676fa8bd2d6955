"""A value as the runtime sees it."""

from dataclasses import dataclass

from sdrt.graph.dtypes import Shape
from sdrt.kernels.formats import Format


@dataclass(frozen=True)
class Value:
    """One reading of a piece of memory. Reshaping and transposing give another reading of the same storage."""

    storage: int
    shape: Shape
    format: Format
