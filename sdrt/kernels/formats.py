"""How a value lies in memory. Graphs know only shapes; kernels say which formats they read and write."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from sdrt.graph.dtypes import F32, I8, I32, DType, Shape, as_dtype
from sdrt.graph.node import declare
from sdrt.graph.scaled import E4M3, SCALED_TYPES
from sdrt.graph.tensor import Tensor

ALIGNMENT = 256
CHANNELS_LAST = (0, 2, 3, 1)

# The planner adds these where INT8 rows meet another format; stock ggml has no such conversion.
QUANTISE_ROWS, DEQUANTISE_ROWS = declare("quantise_rows", "x"), declare("dequantise_rows", "x")


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, init=False)
class Format:
    """Dense values of `dtype`, with the axes laid out in `order`, outermost first (by default, as in C).

    The type i8 means INT8 with row scales: the codes, and from the next multiple of 256 bytes one F32 scale for each
    run along the last axis. A quantised type means a weight's own blocks, or its codes and scales in that way.
    """

    dtype: DType
    order: tuple[int, ...] | None

    def __init__(self, dtype: Any = F32, order: tuple[int, ...] | None = None) -> None:
        plain = order is None or tuple(order) == tuple(range(len(order)))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "order", None if plain or order is None else tuple(order))

    @property
    def has_scales(self) -> bool:
        return self.dtype is I8 or (self.dtype.quantised and self.dtype.ggml is None)

    def axes(self, shape: Shape) -> tuple[int, ...]:
        return self.order or tuple(range(len(shape)))

    def stored_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order) if self.order else shape

    def strides(self, shape: Shape) -> tuple[int, ...]:
        """For each axis, in elements."""
        axes, stored = self.axes(shape), self.stored_shape(shape)
        return tuple(math.prod(stored[axes.index(axis) + 1 :]) for axis in range(len(shape)))

    def nbytes(self, shape: Shape) -> int:
        if self.has_scales:
            return aligned(math.prod(shape)) + 4 * math.prod(shape[:-1])
        return self.dtype.nbytes(shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.order) if self.order else ''}"


@dataclass(frozen=True)
class Layout:
    """A kernel's own arrangement of a weight, made once from its values. Layouts with one name are shared."""

    name: str
    dtype: Any
    make: Callable[[NDArray[Any]], NDArray[Any]] = field(compare=False, repr=False)
    size: Callable[[Shape], int] | None = field(default=None, compare=False, repr=False)  # if not the weight's own

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))


_FLOATS, _INTEGERS = Format(F32), Format(I32)
INT8_ROWS = Format(I8)
FP8_ROWS = Format(SCALED_TYPES[E4M3])  # only ever read as it was written: nothing converts it


def plain(tensor: Tensor) -> Format:
    """What stock ggml computes on, and what a kernel gets unless it says otherwise."""
    return _FLOATS if tensor.dtype.is_float else _INTEGERS


def long_axes(form: Format, shape: Shape) -> list[int]:
    """The order of the axes whose place matters."""
    return [axis for axis in form.axes(shape) if shape[axis] > 1]


def same_bytes(first: Format, second: Format, shape: Shape) -> bool:
    if first.dtype is not second.dtype:
        return False
    return first.order == second.order or long_axes(first, shape) == long_axes(second, shape)
