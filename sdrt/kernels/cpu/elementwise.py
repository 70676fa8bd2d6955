"""Comparisons, selection, rounding and integer arithmetic."""

import struct

from sdrt.graph.ops.elementwise import OPERATIONS
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.match import Match
from sdrt.kernels.registry import kernel


@kernel("cpu.elementwise", "sdrt.elementwise", priority=10)
def elementwise(match: Match) -> CFunction:
    operation = OPERATIONS.index(match.attrs()["operation"])
    strides = [tensor is not None and tensor.size > 1 for tensor in match.inputs.values()]
    state = struct.pack("6q", operation, match.outputs[0].size, match["a"].dtype.is_float, *strides)
    return CFunction(library.sdrt_elementwise, state)  # of a `struct elementwise_params`
