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
MULTIPLY_IN_F16 = ("vulkan", "metal")  # where ggml narrows even F32 operands of a product


@dataclass(frozen=True)
class Dense:
    """A contiguous ggml tensor, read as values of `shape` in C order.

    Its own axes do not matter.
    """

    data: CData
    shape: Shape


def four_axes(shape: Shape) -> Shape:
    """Turn a shape into ggml's four sizes, innermost first.

    Axes past four fold into the outermost.
    """
    ne2, ne1, ne0 = (1, 1, 1, *shape)[-3:]
    return ne0, ne1, ne2, math.prod(shape[:-3])


def _free_all(chunks: list[CData]) -> None:
    for chunk in chunks:
        lib.ggml_free(chunk)


class Context:
    """A ggml context that grows as tensors are added. `ctx.op(...)` calls `ggml_op(ctx, ...)`.

    ggml's own contexts have a fixed size, so this one is a list of them, called chunks.
    """

    def __init__(self, kind: str) -> None:
        """`kind` is that of the device."""
        self.kind = kind
        self.is_cpu = kind == "cpu"
        self.multiplies_in_f16 = kind in MULTIPLY_IN_F16
        self.count = 0  # no fewer than the tensors made
        self._chunks: list[CData] = []
        self._tensor_chunk: CData = None
        LOCK.free_with(self, functools.partial(_free_all, self._chunks))

    def new_chunk(self, nbytes: int) -> CData:
        """Make a ggml context that holds descriptions but no values, and is freed with this one."""
        chunk = lib.ggml_init({"mem_size": nbytes, "mem_buffer": ffi.NULL, "no_alloc": True})
        self._chunks.append(chunk)
        return chunk

    def for_next_tensor(self) -> CData:
        """Return a ggml context with room for one more tensor."""
        if self.count % _TENSORS_PER_CHUNK == 0:
            self._tensor_chunk = self.new_chunk(_TENSORS_PER_CHUNK * lib.ggml_tensor_overhead())
        self.count += 1
        return self._tensor_chunk

    def __getattr__(self, op: str) -> Callable[..., CData]:
        function = getattr(lib, f"ggml_{op}")

        def make(*arguments: Any) -> CData:
            return function(self.for_next_tensor(), *arguments)

        return make

    def leaf(self, dtype: DType, shape: Shape) -> CData:
        """Make a tensor that no op computes: an input or a weight."""
        return self.new_tensor_4d(dtype.ggml, *four_axes(shape))

    def shaped(self, data: CData, *shape: int) -> CData:
        """Reshape a tensor to these sizes, in NumPy's order. One may be -1."""
        if -1 in shape:
            known = math.prod(size for size in shape if size != -1)
            missing = lib.ggml_nelements(data) // known
            shape = tuple(missing if size == -1 else size for size in shape)
        sizes = four_axes(shape)
        return data if tuple(data.ne) == sizes else self.reshape_4d(data, *sizes)

    def rows(self, x: Dense) -> CData:
        """Reshape to a matrix, keeping the last axis."""
        width = x.shape[-1] if x.shape else 1
        return self.shaped(x.data, -1, width)

    def as_f32(self, data: CData) -> CData:
        return data if data.type == lib.GGML_TYPE_F32 else self.cast(data, lib.GGML_TYPE_F32)
