"""The symbolic tensors that traced functions compute with, and the nodes that make them."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.blocks import Block, current_block
from sdrt.graph.dtypes import DType, Shape
from sdrt.graph.op_registry import Op

# The ops behind Tensor's operators and methods, by name. This package's __init__.py fills it.
METHOD_OPS: dict[str, Callable[..., "Tensor"]] = {}

# While a function is traced, this lists the tensors that its ops return, so that one which it keeps
# can be found.
made_while_tracing: ContextVar[list["weakref.ref[Tensor]"] | None] = ContextVar("made", default=None)

_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Node:
    """One application of an op to its inputs."""

    op: Op
    inputs: Sequence["Tensor | None"]  # None for an optional operand that is absent
    attrs: Mapping[str, Any]
    results: Sequence[tuple[Shape, DType]]
    block: Block | None = field(default_factory=current_block.get)
    # It rises in the order of tracing, so inputs come first.
    serial: int = field(default_factory=_serials.__next__)
    present_inputs: list["Tensor"] = field(init=False)  # `inputs` without the Nones

    def __post_init__(self) -> None:
        self.set_inputs(self.inputs)

    def set_inputs(self, inputs: Sequence["Tensor | None"]) -> None:
        self.inputs = inputs
        self.present_inputs = [tensor for tensor in inputs if tensor is not None]


_Operator = Callable[["Tensor", Any], "Tensor"]


def _operators(name: str) -> tuple[_Operator, _Operator]:
    """Make the method that applies a binary op, and the one that has its operands the other way round."""
    return lambda self, other: METHOD_OPS[name](self, other), lambda self, other: METHOD_OPS[name](other, self)


def _reduction(name: str) -> Callable[..., "Tensor"]:
    """Make a method such as `sum`. NumPy's function of that name calls it too, with arguments of its own."""

    def method(
        self: "Tensor", axis: Any = None, keepdims: bool = False, *, dtype: None = None, out: None = None
    ) -> "Tensor":
        if dtype is not None or out is not None:
            raise GraphError(f"{name}: a tensor takes no dtype or out; use astype")
        return METHOD_OPS[name](self, axis, keepdims)

    return method


class Tensor:
    """A shape and a type, in NumPy's axis order.

    It has no values until `sdrt.jit` runs its graph.
    """

    __slots__ = ("__weakref__", "_index", "_node", "dtype", "shape")
    __array_ufunc__ = None  # makes `array + tensor` call our reflected operators

    def __init__(self, shape: Shape, dtype: DType, node: Node | None = None, index: int = 0) -> None:
        """Make a handle on result number `index` of `node`. A graph's input has no node."""
        self.shape = shape
        self.dtype = dtype
        self._node = node
        self._index = index
        if node is not None:
            made = made_while_tracing.get()
            if made is not None:
                made.append(weakref.ref(self))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return METHOD_OPS["transpose"](self)

    def reshape(self, *shape: Any) -> "Tensor":
        return METHOD_OPS["reshape"](self, _one_or_many(shape))

    def transpose(self, *axes: Any) -> "Tensor":
        return METHOD_OPS["transpose"](self, _one_or_many(axes) if axes else None)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        return METHOD_OPS["swapaxes"](self, first, second)

    def astype(self, dtype: Any) -> "Tensor":
        return METHOD_OPS["cast"](self, dtype)

    sum = _reduction("sum")
    mean = _reduction("mean")
    max = _reduction("max")
    min = _reduction("min")
    argmax = _reduction("argmax")

    def __getitem__(self, key: Any) -> "Tensor":
        return METHOD_OPS["index"](self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("len: a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __matmul__, __rmatmul__ = _operators("matmul")

    def __pow__(self, exponent: float) -> "Tensor":
        return METHOD_OPS["power"](self, exponent)

    def __neg__(self) -> "Tensor":
        return METHOD_OPS["multiply"](self, -1)

    def __abs__(self) -> "Tensor":
        return METHOD_OPS["abs"](self)

    def __eq__(self, other: object) -> Any:
        return METHOD_OPS["equal"](self, other) if _is_numeric(other) else False

    def __ne__(self, other: object) -> Any:
        return METHOD_OPS["not_equal"](self, other) if _is_numeric(other) else True

    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __and__, __rand__ = _operators("logical_and")
    __or__, __ror__ = _operators("logical_or")
    __xor__, __rxor__ = _operators("logical_xor")

    def __invert__(self) -> "Tensor":
        return METHOD_OPS["logical_not"](self)

    __hash__ = object.__hash__

    def _has_no_values(self, *_: Any, **__: Any) -> NoReturn:
        raise GraphError(
            f"{self} has no values while a function is traced, so Python and NumPy cannot read it, or branch on it. "
            "Use sdrt.ops inside a function wrapped in sdrt.jit, and read what that function returns."
        )

    __array__ = __bool__ = __float__ = __int__ = _has_no_values

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype})"


def _is_numeric(value: object) -> bool:
    return isinstance(value, int | float) or hasattr(value, "__array__")


def _one_or_many(values: tuple[Any, ...]) -> Any:
    """Let a method take both `f(2, 3)` and `f((2, 3))`."""
    return values[0] if len(values) == 1 else values


def producer(tensor: Tensor) -> Node | None:
    """Return the node that makes this tensor, or None for an input or a weight."""
    return tensor._node


def outputs_of(node: Node) -> list[Tensor]:
    """Return new handles on a node's results. Compare them by `key_of`.

    A node does not hold its tensors, so that graphs have no reference cycles.
    """
    return [Tensor(shape, dtype, node, index) for index, (shape, dtype) in enumerate(node.results)]


class BoundInput(Tensor):
    """An input that is the same device array in every call, so that a plan reads it where it lies."""

    __slots__ = ()


def another_handle(tensor: Tensor) -> Tensor:
    """Return a new handle on the same value, which must be a node's result."""
    return Tensor(tensor.shape, tensor.dtype, tensor._node, tensor._index)


def key_of(tensor: Tensor) -> Hashable:
    """Return a key that is equal for two handles on the same value."""
    return id(tensor) if tensor._node is None else (tensor._node.serial, tensor._index)
