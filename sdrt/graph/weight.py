"""Tensors whose values are known before a graph runs."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import GraphError, ModelError
from sdrt.graph.dlpack import host_view
from sdrt.graph.dtypes import F16, F32, DType, Shape, as_dtype, as_host_array
from sdrt.graph.tensor import Tensor

Bytes = NDArray[np.uint8]

_VALUES_PER_CHUNK = 1 << 18
_placeholders_left: ContextVar[Iterator[int] | None] = ContextVar("placeholders_left", default=None)
_blas_callers = threading.Semaphore(32)  # NumPy's OpenBLAS has buffers for 128 threads, its own 64 included


def host_product(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Return a @ b, for work on weights that many threads do at once."""
    with _blas_callers:
        return a @ b


class Derivation(NamedTuple):
    """How a matrix follows from another: it is rotate((source + up @ down) / balance), stored in its own type.

    The weight can be read on the host all the same. With this, a GPU can compute it far sooner.
    """

    source: "Weight"
    low_rank: Callable[[], tuple[NDArray[Any], NDArray[Any]]] | None = None  # returns (down, up)
    rank: int = 0  # of those
    group: int = 0  # of ConvRot's rotation
    balance: NDArray[np.float32] | None = None  # a factor for each column


class Weight(Tensor):
    """A named, constant tensor.

    Each device keeps one copy for each layout that its kernels want.
    """

    __slots__ = ("_pick_rows", "_read", "derivation", "name", "release")

    def __init__(self, values: Any, name: str = "weight") -> None:
        """Hold a copy of `values`."""
        array = as_host_array(host_view(values), name).copy()
        raw = array.reshape(-1).view(np.uint8)
        self.init_lazy(name, array.shape, as_dtype(array.dtype), lambda: raw)

    def init_lazy(
        self,
        name: str,
        shape: Shape,
        dtype: DType,
        read: Callable[[], Bytes] | None,
        release: Callable[[], None] | None = None,
        pick_rows: Callable[[int, int], "Weight"] | None = None,
    ) -> None:
        """Initialise a weight from functions in place of values.

        It is for `lazy_weight` and subclasses.
        """
        Tensor.__init__(self, shape, dtype)
        self.name = name
        self.release = release
        self.derivation: Derivation | None = None
        self._read = read
        self._pick_rows = pick_rows

    def numpy(self) -> NDArray[Any]:
        """Return the values, read-only. Quantised ones come decoded to F32."""
        raw = stored_bytes(self)
        if self.dtype.quantised:
            from sdrt.ggml.quants import dequantise  # which loads ggml

            assert self.dtype.ggml is not None
            return dequantise(raw, self.dtype.ggml).reshape(self.shape)
        array = raw.view(self.dtype.numpy).reshape(self.shape)
        array.flags.writeable = False
        return array

    def new_handle(self) -> "Weight":
        """Return another weight that reads the same bytes."""
        return lazy_weight(self.name, self.shape, self.dtype, self._read, self.release, self._pick_rows)

    def slice_rows(self, start: int, stop: int) -> "Weight":
        """Return a range of the first axis as a weight, without reading anything yet."""
        if self._pick_rows:
            return self._pick_rows(start, stop)
        shape = (stop - start, *self.shape[1:])
        if self.ndim == 1 and self.dtype.quantised:  # the range may cut through a block
            return derived_weight(self, shape, F32, lambda: self.numpy()[start:stop])
        row_bytes = self.dtype.nbytes(self.shape[1:])
        byte_range = slice(start * row_bytes, stop * row_bytes)
        return derived_weight(self, shape, self.dtype, lambda: stored_bytes(self)[byte_range])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:  # type: ignore[override]
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, {self.shape}, {self.dtype})"


def lazy_weight(
    name: str,
    shape: Shape,
    dtype: DType,
    read: Callable[[], Bytes] | None,
    release: Callable[[], None] | None = None,
    pick_rows: Callable[[int, int], Weight] | None = None,
) -> Weight:
    """Make a weight whose bytes are read only when a device needs them.

    read: returns the bytes. A placeholder has None.
    release: lets the pages go that `read` touched.
    pick_rows: returns a range of the rows without computing the others.
    """
    weight = Weight.__new__(Weight)
    weight.init_lazy(name, shape, dtype, read, release, pick_rows)
    return weight


def derived_weight(
    source: Weight,
    shape: Shape,
    dtype: DType,
    make: Callable[[], NDArray[Any]],
    pick_rows: Callable[[int, int], Weight] | None = None,
) -> Weight:
    """Make a weight that is computed from `source` on demand.

    `make` returns values of `dtype`, or a quantised type's bytes. `pick_rows` is as for
    `lazy_weight`.
    """

    def read() -> Bytes:
        return as_bytes(make())

    return lazy_weight(source.name, shape, dtype, read, source.release, pick_rows)


def as_bytes(array: NDArray[Any]) -> Bytes:
    """Return an array's bytes, flat and in C order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """Return the same values in another shape.

    They are decoded to F16 if their quantisation does not fit its rows.
    """
    if shape == weight.shape:
        return weight
    row_length = shape[-1] if shape else 1
    if row_length % weight.dtype.block or type(weight) is not Weight:
        return derived_weight(weight, shape, F16, lambda: weight.numpy().astype(np.float16))
    return lazy_weight(weight.name, shape, weight.dtype, weight._read, weight.release)


def alias(weight: Weight) -> Weight:
    """Return another handle on the same bytes.

    Devices keep their copies by handle, and free them with it.
    """
    handle = weight.new_handle()
    handle.derivation = weight.derivation
    return handle


def rows_of(weight: Weight, start: int, stop: int, read_once: bool = False) -> Weight:
    """Return `weight[start:stop]` as a weight.

    With `read_once`, a weight that can only be computed whole is computed now, for many slices to
    share.
    """
    if read_once and type(weight) is Weight and not weight._pick_rows:
        raw = stored_bytes(weight)
        weight = lazy_weight(weight.name, weight.shape, weight.dtype, lambda: raw, weight.release)
    return weight.slice_rows(start, stop)


def row_runs(shape: Shape) -> list[slice]:
    """Split the first axis into chunks that are small enough to decode at once."""
    rows = shape[0]
    step = max(1, _VALUES_PER_CHUNK // math.prod(shape[1:]))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def gathered(table: Weight, ids: Iterable[int]) -> NDArray[np.float32]:
    """Decode rows on the host, so that a large embedding table never has to reach a device."""
    table = rows_of(table, 0, len(table), read_once=True)

    @functools.cache
    def decode_row(index: int) -> NDArray[np.float32]:
        return rows_of(table, index, index + 1).numpy().astype(np.float32)

    return np.concatenate([decode_row(int(index)) for index in ids])


def placeholder(*shape: int) -> Weight:
    """Make a weight with a shape and no values yet, for `Module.load` to replace."""
    left = _placeholders_left.get()
    if left is not None and next(left, None) is None:
        raise ModelError("its configuration describes far more layers than any model has. Download it again.")
    return lazy_weight("unloaded", shape, F32, read=None)


@contextlib.contextmanager
def at_most(placeholders: int) -> Iterator[None]:
    """Limit how many placeholders are made within, for a network whose sizes come from a file."""
    token = _placeholders_left.set(iter(range(placeholders)))
    try:
        yield
    finally:
        _placeholders_left.reset(token)


def is_loaded(weight: Weight) -> bool:
    """Tell whether a weight has values, as a placeholder does not."""
    return weight._read is not None


def stored_bytes(weight: Weight) -> Bytes:
    """Read a weight's bytes as they are stored, without decoding them."""
    if weight._read is None:
        raise GraphError(f"a weight of shape {weight.shape} has no values; call load() on its module first")
    return weight._read()


def release_pages(weight: Weight) -> None:
    """Let go of the mapped file's pages that reading this weight touched."""
    if weight.release:
        weight.release()
