"""The symbolic value that traced functions compute with."""

import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import sdrt  # ops build Tensors, so the operators reach `sdrt.ops` only when they are called
from sdrt.errors import GraphError, ShapeError
from sdrt.graph.dtypes import DType, Shape
from sdrt.graph.node import Node

made_while_tracing: ContextVar[list["weakref.ref[Tensor]"] | None] = ContextVar("made", default=None)


class Tensor:
    """A shape and a type, in NumPy's axis order. It has no values until `sdrt.jit` runs its graph."""

    __slots__ = ("__weakref__", "_index", "_node", "dtype", "shape")
    __array_ufunc__ = None  # makes `array + tensor` call our reflected operators

    def __init__(self, shape: Shape, dtype: DType, _node: Node | None = None, _index: int = 0) -> None:
        self.shape, self.dtype, self._node, self._index = shape, dtype, _node, _index
        if _node is not None and (made := made_while_tracing.get()) is not None:
            made.append(weakref.ref(self))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return sdrt.ops.transpose(self)

    def reshape(self, *shape: Any) -> "Tensor":
        return sdrt.ops.reshape(self, _one_or_many(shape))

    def transpose(self, *axes: Any) -> "Tensor":
        return sdrt.ops.transpose(self, _one_or_many(axes) if axes else None)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        return sdrt.ops.swapaxes(self, first, second)

    def astype(self, dtype: Any) -> "Tensor":
        return sdrt.ops.cast(self, dtype)

    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> "Tensor":
        return sdrt.ops.sum(self, axis, keepdims)

    def mean(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> "Tensor":
        return sdrt.ops.mean(self, axis, keepdims)

    def __getitem__(self, key: Any) -> "Tensor":
        from sdrt.graph.ops.indexing import index

        return index(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("len: a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __add__(self, other: Any) -> "Tensor":
        return sdrt.ops.add(self, other)

    def __radd__(self, other: Any) -> "Tensor":
        return sdrt.ops.add(other, self)

    def __sub__(self, other: Any) -> "Tensor":
        return sdrt.ops.subtract(self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return sdrt.ops.subtract(other, self)

    def __mul__(self, other: Any) -> "Tensor":
        return sdrt.ops.multiply(self, other)

    def __rmul__(self, other: Any) -> "Tensor":
        return sdrt.ops.multiply(other, self)

    def __truediv__(self, other: Any) -> "Tensor":
        return sdrt.ops.divide(self, other)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return sdrt.ops.divide(other, self)

    def __matmul__(self, other: Any) -> "Tensor":
        return sdrt.ops.matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return sdrt.ops.matmul(other, self)

    def __pow__(self, exponent: float) -> "Tensor":
        return sdrt.ops.power(self, exponent)

    def __neg__(self) -> "Tensor":
        return sdrt.ops.multiply(self, -1)

    def __abs__(self) -> "Tensor":
        return sdrt.ops.abs(self)

    def __eq__(self, other: object) -> bool:
        if other is self or not (isinstance(other, Tensor | int | float) or hasattr(other, "__array__")):
            return other is self
        self._has_no_values()

    __hash__ = object.__hash__

    def _has_no_values(self, *_: Any, **__: Any) -> NoReturn:
        raise GraphError(
            f"{self} has no values while a function is traced, so Python and NumPy cannot read or compare it. "
            "Use sdrt.ops inside a function wrapped in sdrt.jit, and read what that function returns."
        )

    __array__ = __bool__ = __float__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = _has_no_values

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype})"


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def producer(tensor: Tensor) -> Node | None:
    return tensor._node


def outputs_of(node: Node) -> list[Tensor]:
    """Fresh handles: a node does not hold its tensors, so that graphs have no cycles. Compare them by `key_of`."""
    return [Tensor(shape, dtype, node, index) for index, (shape, dtype) in enumerate(node.results)]


def another_handle(tensor: Tensor) -> Tensor:
    """On a value that a node makes."""
    return Tensor(tensor.shape, tensor.dtype, tensor._node, tensor._index)


def key_of(tensor: Tensor) -> Hashable:
    """Equal for two handles on the same value."""
    return id(tensor) if tensor._node is None else (tensor._node.serial, tensor._index)
