"""Many small copies in one launch. The driver's would each take the card two microseconds."""

import triton
import triton.language as tl

from sdrt.ggml.driver import Driver
from sdrt.kernels.compiling import Parameter
from sdrt.kernels.match import DeviceInfo
from sdrt.kernels.triton_launch import launcher_outside_graphs

_BLOCK = 2048


@triton.jit
def copy_many(table: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A program has one row of the table: where to, where from, and how many bytes, which is an even number."""
    row = table + 3 * tl.program_id(0)
    to = tl.load(row).to(tl.pointer_type(tl.int16))
    source = tl.load(row + 1).to(tl.pointer_type(tl.int16))
    count = tl.load(row + 2).to(tl.int32) // 2
    for start in range(0, count, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(to + offsets, tl.load(source + offsets, offsets < count), offsets < count)


def launch(driver: Driver, device: DeviceInfo, stream: int, table: int, rows: int) -> None:
    """Queue the kernel, which is compiled on its first use. `table` is an address on the card."""
    parameters = (Parameter("table", "*i64"), Parameter("BLOCK", "constexpr", _BLOCK))
    launcher_outside_graphs(driver, device, stream, copy_many, parameters, warps=8)(rows, table)
