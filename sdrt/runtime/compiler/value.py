"""A value as the compiler sees it: a tensor that has been given memory and a format."""

from typing import NamedTuple

from sdrt.graph.dtypes import I8, DType, Shape
from sdrt.kernels.formats import Format


class Value(NamedTuple):
    """One view of a piece of memory.

    Reshaping and transposing give another view of the same storage.
    """

    storage: int  # numbers the pieces of memory within a program
    shape: Shape
    format: Format

    @property
    def stored(self) -> tuple[DType, Shape]:
        """The type and the shape of the array that holds it. Codes with scales are plain bytes."""
        if self.format.has_scales:
            return I8, (self.format.nbytes(self.shape),)
        return self.format.dtype, self.format.stored_shape(self.shape)

    def __repr__(self) -> str:
        return f"{self.storage}:{self.format}{self.shape}"
