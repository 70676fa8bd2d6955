"""Where ggml tensors are made, and the step between NumPy's shapes and ggml's four reversed axes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.dtypes import DType, Shape
from sdrt.runtime.devices.lock import LOCK

_TENSORS_PER_CHUNK = 1024


@dataclass(frozen=True)
class Dense:
    """Values in C order. `data` is contiguous, and its own axes are of no account."""

    data: CData
    shape: Shape


def four_axes(shape: Shape) -> Shape:
    """ggml's sizes, innermost first, with any axes past four folded into the outermost."""
    inner = (1, 1, 1, *shape)[:-4:-1]
    return (*inner, math.prod(shape[:-3]))


def _free_all(chunks: list[CData]) -> None:
    for chunk in chunks:
        lib.ggml_free(chunk)


class Context:
    """`context.op(...)` calls `ggml_op`. It grows as tensors are added."""

    def __init__(self, is_cpu: bool) -> None:
        self.is_cpu = is_cpu
        self.count = 0  # no fewer than the tensors made
        self._chunks: list[CData] = []
        LOCK.free_with(self, functools.partial(_free_all, self._chunks))

    def chunk(self, nbytes: int) -> CData:
        self._chunks.append(lib.ggml_init((nbytes, ffi.NULL, True)))
        return self._chunks[-1]

    def room(self) -> CData:
        """A ggml context with room for one more tensor."""
        if self.count % _TENSORS_PER_CHUNK == 0:
            self._current = self.chunk(_TENSORS_PER_CHUNK * lib.ggml_tensor_overhead())
        self.count += 1
        return self._current

    def __getattr__(self, op: str) -> Callable[..., CData]:
        function = getattr(lib, f"ggml_{op}")

        def make(*arguments: Any) -> CData:
            return function(self.room(), *arguments)

        return make

    def leaf(self, dtype: DType, shape: Shape) -> CData:
        return self.new_tensor_4d(dtype.ggml, *four_axes(shape))

    def shaped(self, data: CData, *shape: int) -> CData:
        """`data` with these sizes, in NumPy's order. One may be -1."""
        known = math.prod(size for size in shape if size != -1)
        sizes = four_axes(tuple(lib.ggml_nelements(data) // known if size == -1 else size for size in shape))
        return data if tuple(data.ne) == sizes else self.reshape_4d(data, *sizes)

    def rows(self, x: Dense) -> CData:
        return self.shaped(x.data, -1, (1, *x.shape)[-1])

    def widened(self, data: CData) -> CData:
        return data if data.type == lib.GGML_TYPE_F32 else self.cast(data, lib.GGML_TYPE_F32)
