"""Tensors whose values are known before a graph runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import GraphError
from sdrt.graph.dtypes import F16, F32, DType, Shape, as_dtype, as_host_array
from sdrt.graph.tensor import Tensor

Bytes = NDArray[np.uint8]


class Weight(Tensor):
    """A named, constant tensor. Each device keeps one copy for each layout that its kernels want."""

    __slots__ = ("_read", "_release", "name")

    def __init__(self, values: Any, name: str = "weight") -> None:
        """Takes a copy of `values`."""
        array = as_host_array(values, name).copy()
        raw = array.reshape(-1).view(np.uint8)
        _fill(self, name, array.shape, as_dtype(array.dtype), lambda: raw, None)

    def numpy(self) -> NDArray[Any]:
        """The values, read-only. Quantised ones come decoded to F32."""
        raw = stored_bytes(self)
        if self.dtype.quantised:
            from sdrt.ggml.quants import dequantise

            assert self.dtype.ggml is not None
            return dequantise(raw, self.dtype.ggml).reshape(self.shape)
        array = raw.view(self.dtype.numpy).reshape(self.shape)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:  # type: ignore[override]
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, {self.shape}, {self.dtype})"

    name: str
    _read: Callable[[], Bytes] | None
    _release: Callable[[], None] | None


def _fill(
    weight: Weight,
    name: str,
    shape: Shape,
    dtype: DType,
    read: Callable[[], Bytes] | None,
    release: Callable[[], None] | None,
) -> Weight:
    Tensor.__init__(weight, shape, dtype)
    weight.name, weight._read, weight._release = name, read, release
    return weight


def lazy_weight(
    name: str, shape: Shape, dtype: DType, read: Callable[[], Bytes], release: Callable[[], None] | None = None
) -> Weight:
    """A weight whose bytes come from `read` when a device needs them; `release` then lets their pages go."""
    return _fill(Weight.__new__(Weight), name, shape, dtype, read, release)


def derived_weight(source: Weight, shape: Shape, dtype: DType, make: Callable[[], NDArray[Any]]) -> Weight:
    """A weight computed from another on demand. `make` returns values of `dtype`, or a quantised type's bytes."""

    def read() -> Bytes:
        return np.ascontiguousarray(make()).reshape(-1).view(np.uint8)

    return lazy_weight(source.name, shape, dtype, read, source._release)


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """The same values in another shape, decoded to F16 if quantised blocks would straddle its rows."""
    if shape == weight.shape:
        return weight
    if (shape or (1,))[-1] % weight.dtype.block:
        return derived_weight(weight, shape, F16, lambda: weight.numpy().astype(np.float16))
    return alias(weight, shape)


def alias(weight: Weight, shape: Shape | None = None) -> Weight:
    """Another handle on the same bytes. Devices keep their copies by handle, and free them with it."""
    shape = weight.shape if shape is None else shape
    return _fill(Weight.__new__(Weight), weight.name, shape, weight.dtype, weight._read, weight._release)


def rows_of(weight: Weight, start: int, stop: int) -> Weight:
    shape = (stop - start, *weight.shape[1:])
    if weight.ndim == 1 and weight.dtype.quantised:
        return derived_weight(weight, shape, F32, lambda: weight.numpy()[start:stop])
    row = weight.dtype.nbytes(weight.shape[1:])
    return derived_weight(weight, shape, weight.dtype, lambda: stored_bytes(weight)[start * row : stop * row])


def placeholder(*shape: int) -> Weight:
    """A weight with a shape and no values yet, for `Module.load` to replace."""
    return _fill(Weight.__new__(Weight), "unloaded", tuple(shape), F32, None, None)


def is_loaded(weight: Weight) -> bool:
    return weight._read is not None


def stored_bytes(weight: Weight) -> Bytes:
    if weight._read is None:
        raise GraphError(f"a weight of shape {weight.shape} has no values; call load() on its module first")
    return weight._read()


def release_pages(weight: Weight) -> None:
    if weight._release:
        weight._release()
