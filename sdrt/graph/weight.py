"""Tensors whose values are known before a graph runs."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import GraphError, ModelError
from sdrt.graph import dlpack
from sdrt.graph.dtypes import F16, F32, DType, Shape, as_dtype, as_host_array
from sdrt.graph.tensor import Tensor

Bytes = NDArray[np.uint8]

_VALUES_AT_ONCE = 1 << 18
_allowance: ContextVar[Iterator[int] | None] = ContextVar("allowance", default=None)


class Weight(Tensor):
    """A named, constant tensor. Each device keeps one copy for each layout that its kernels want."""

    __slots__ = ("_pick_rows", "_read", "_release", "name")

    def __init__(self, values: Any, name: str = "weight") -> None:
        """Takes a copy of `values`."""
        array = as_host_array(dlpack.host_view(values), name).copy()
        raw = array.reshape(-1).view(np.uint8)
        self._fill(name, array.shape, as_dtype(array.dtype), lambda: raw)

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

    def _fill(
        self,
        name: str,
        shape: Shape,
        dtype: DType,
        read: Callable[[], Bytes] | None,
        release: Callable[[], None] | None = None,
        pick_rows: Callable[[int, int], "Weight"] | None = None,
    ) -> "Weight":
        Tensor.__init__(self, shape, dtype)
        self.name, self._read, self._release, self._pick_rows = name, read, release, pick_rows
        return self

    def _alias(self) -> "Weight":
        return Weight.__new__(Weight)._fill(
            self.name, self.shape, self.dtype, self._read, self._release, self._pick_rows
        )

    def _rows(self, start: int, stop: int) -> "Weight":
        shape = (stop - start, *self.shape[1:])
        if self._pick_rows:
            return self._pick_rows(start, stop)
        if self.ndim == 1 and self.dtype.quantised:
            return derived_weight(self, shape, F32, lambda: self.numpy()[start:stop])
        row = self.dtype.nbytes(self.shape[1:])
        return derived_weight(self, shape, self.dtype, lambda: stored_bytes(self)[start * row : stop * row])


def lazy_weight(
    name: str, shape: Shape, dtype: DType, read: Callable[[], Bytes], release: Callable[[], None] | None = None
) -> Weight:
    """A weight whose bytes come from `read` when a device needs them; `release` then lets their pages go."""
    return Weight.__new__(Weight)._fill(name, shape, dtype, read, release)


def derived_weight(
    source: Weight,
    shape: Shape,
    dtype: DType,
    make: Callable[[], NDArray[Any]],
    pick_rows: Callable[[int, int], Weight] | None = None,
) -> Weight:
    """A weight computed from another on demand. `make` returns values of `dtype`, or a quantised type's bytes.

    `pick_rows` gives a range of its rows without computing the others.
    """

    def read() -> Bytes:
        return np.ascontiguousarray(make()).reshape(-1).view(np.uint8)

    return Weight.__new__(Weight)._fill(source.name, shape, dtype, read, source._release, pick_rows)


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """The same values in another shape, decoded to F16 if their quantisation does not fit its rows."""
    if shape == weight.shape:
        return weight
    if (shape or (1,))[-1] % weight.dtype.block or type(weight) is not Weight:
        return derived_weight(weight, shape, F16, lambda: weight.numpy().astype(np.float16))
    return Weight.__new__(Weight)._fill(weight.name, shape, weight.dtype, weight._read, weight._release)


def alias(weight: Weight) -> Weight:
    """Another handle on the same bytes. Devices keep their copies by handle, and free them with it."""
    return weight._alias()


def rows_of(weight: Weight, start: int, stop: int, read_once: bool = False) -> Weight:
    """With `read_once`, a weight that can only be computed whole is computed now, for many slices to share."""
    if read_once and type(weight) is Weight and not weight._pick_rows:
        raw = stored_bytes(weight)
        weight = lazy_weight(weight.name, weight.shape, weight.dtype, lambda: raw, weight._release)
    return weight._rows(start, stop)


def row_runs(shape: Shape) -> list[slice]:
    """The first axis, in pieces small enough to decode at once."""
    step = max(1, _VALUES_AT_ONCE // math.prod(shape[1:]))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def gathered(table: Weight, ids: Iterable[int]) -> NDArray[np.float32]:
    """These rows, decoded on the host, so that a large table never has to reach a device."""
    table = rows_of(table, 0, len(table), read_once=True)
    row = functools.cache(lambda i: rows_of(table, i, i + 1).numpy().astype(np.float32))
    return np.concatenate([row(int(i)) for i in ids])


def placeholder(*shape: int) -> Weight:
    """A weight with a shape and no values yet, for `Module.load` to replace."""
    if (left := _allowance.get()) and next(left, None) is None:
        raise ModelError("its configuration describes far more layers than any model has. Download it again.")
    return Weight.__new__(Weight)._fill("unloaded", tuple(shape), F32, None)


@contextlib.contextmanager
def at_most(placeholders: int) -> Iterator[None]:
    """For building networks whose sizes come from a file."""
    token = _allowance.set(iter(range(placeholders)))
    try:
        yield
    finally:
        _allowance.reset(token)


def is_loaded(weight: Weight) -> bool:
    return weight._read is not None


def stored_bytes(weight: Weight) -> Bytes:
    if weight._read is None:
        raise GraphError(f"a weight of shape {weight.shape} has no values; call load() on its module first")
    return weight._read()


def release_pages(weight: Weight) -> None:
    if weight._release:
        weight._release()
