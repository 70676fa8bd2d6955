"""A value as the runtime sees it."""

from typing import NamedTuple

from sdrt.graph.dtypes import I8, DType, Shape
from sdrt.kernels.formats import Format


class Value(NamedTuple):
    """One reading of a piece of memory. Reshaping and transposing give another reading of the same storage."""

    storage: int
    shape: Shape
    format: Format

    @property
    def stored(self) -> tuple[DType, Shape]:
        """The array that holds it."""
        if self.format.has_scales:
            return I8, (self.format.nbytes(self.shape),)
        return self.format.dtype, self.format.stored_shape(self.shape)

    def __repr__(self) -> str:
        return f"{self.storage}:{self.format}{self.shape}"
