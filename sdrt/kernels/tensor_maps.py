"""Describing a matrix to TMA, the engine of sm_90 that copies whole tiles into shared memory."""

from typing import Any, NamedTuple

from sdrt.ggml.library import CData, ffi
from sdrt.kernels.call import Call
from sdrt.kernels.match import Pointer


class TensorMap(NamedTuple):
    """A row-major matrix, as an argument of a Gluon kernel. Tiles hold zeros where they pass its edges."""

    pointer: Pointer
    shape: tuple[int, int]
    tile: tuple[int, int]  # its rows are 32, 64 or 128 bytes long
    row_step: int = 1  # it has every so many rows of what lies in memory

    @property
    def value_bytes(self) -> int:
        return self.pointer.dtype.block_bytes

    def triton_type(self, element: str) -> str:
        """Spell its type, given that of its values. Each row of a tile is swizzled as a whole."""
        layout = f"NVMMASharedLayout({self.tile[1] * self.value_bytes}, {8 * self.value_bytes})"
        return f"tensordesc<{element}{list(self.tile)},{layout}>"

    def arguments(self, call: Call) -> list[Any]:
        """Return pointers to what Triton passes for it: the descriptor, the sizes and the strides."""
        assert call.driver
        row_stride = self.row_step * self.shape[1]
        start = call.address(self.pointer)
        descriptor: CData = call.driver.tensor_map(start, self.value_bytes, self.shape, row_stride, self.tile)
        sizes = [ffi.new("int32_t *", size) for size in self.shape]
        strides = [ffi.new("int64_t *", stride) for stride in (row_stride, 1)]
        return [descriptor, *sizes, *strides]
