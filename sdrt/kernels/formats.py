"""How a value lies in memory.

Graphs know only shapes; kernels say which formats they read and write.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from sdrt.graph.dtypes import F32, I8, I32, DType, Shape, as_dtype
from sdrt.graph.op_registry import declare
from sdrt.graph.scaled import E4M3, SCALED_TYPES
from sdrt.graph.tensor import Tensor

ALIGNMENT = 256
CHANNELS_LAST = (0, 2, 3, 1)

# The planner adds these where INT8 rows meet another format; stock ggml has no such conversion.
QUANTISE_ROWS = declare("quantise_rows", "x")
DEQUANTISE_ROWS = declare("dequantise_rows", "x")


def aligned(nbytes: int) -> int:
    """Round up to a multiple of ALIGNMENT."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, init=False)
class Format:
    """Dense values of `dtype`, with the axes laid out in `order`, outermost first.

    The type i8 means INT8 with row scales: the codes, and from the next multiple of 256 bytes one
    F32 scale for each run along the last axis. A quantised type means a weight's own blocks, or its
    codes and scales laid out likewise.
    """

    dtype: DType
    order: tuple[int, ...] | None  # None for C order, the default

    def __init__(self, dtype: Any = F32, order: tuple[int, ...] | None = None) -> None:
        if order is not None:
            order = tuple(order)
            if order == tuple(range(len(order))):
                order = None
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "order", order)

    def __hash__(self) -> int:
        return hash((id(self.dtype), self.order))  # each picture's plan looks every weight up

    @property
    def has_scales(self) -> bool:
        """Whether a scale for each row follows the codes."""
        return self.dtype is I8 or (self.dtype.quantised and self.dtype.ggml is None)

    def axes(self, shape: Shape) -> tuple[int, ...]:
        """Return the axes as they lie in memory, outermost first."""
        return self.order or tuple(range(len(shape)))

    def stored_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order) if self.order else shape

    def strides(self, shape: Shape) -> tuple[int, ...]:
        """Return the stride of each axis of `shape`, in elements."""
        axes = self.axes(shape)
        stored = self.stored_shape(shape)
        return tuple(math.prod(stored[axes.index(axis) + 1 :]) for axis in range(len(shape)))

    def nbytes(self, shape: Shape) -> int:
        if self.has_scales:
            return aligned(math.prod(shape)) + 4 * math.prod(shape[:-1])
        return self.dtype.nbytes(shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.order) if self.order else ''}"


@dataclass(frozen=True)
class Layout:
    """A kernel's own arrangement of a weight, which `make` packs once from its values.

    Layouts with one name are shared.
    """

    name: str
    dtype: Any
    make: Callable[[NDArray[Any]], NDArray[Any]] = field(compare=False, repr=False)
    # The count of packed values for a weight's shape, if that is not the weight's own.
    size: Callable[[Shape], int] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))


_FLOATS = Format(F32)
_INTEGERS = Format(I32)
INT8_ROWS = Format(I8)
FP8_ROWS = Format(SCALED_TYPES[E4M3])  # only ever read as it was written: nothing converts it


def plain(tensor: Tensor) -> Format:
    """Return the format that stock ggml computes on, and that a kernel gets by default."""
    return _FLOATS if tensor.dtype.is_float else _INTEGERS


def long_axes(form: Format, shape: Shape) -> list[int]:
    """Return the axes longer than 1, outermost first. The place of the others does not matter."""
    return [axis for axis in form.axes(shape) if shape[axis] > 1]


def same_bytes(first: Format, second: Format, shape: Shape) -> bool:
    """Say whether a value of this shape has the same bytes in both formats."""
    if first.dtype is not second.dtype:
        return False
    return first.order == second.order or long_axes(first, shape) == long_axes(second, shape)
