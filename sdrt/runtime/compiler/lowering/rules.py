"""The table of lowerings: for each op, how stock ggml runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sdrt.ggml.library import CData
from sdrt.graph.dtypes import DType
from sdrt.graph.tensor import Node
from sdrt.kernels.formats import Format, plain
from sdrt.kernels.match import DeviceInfo

Emit = Callable[..., CData]


def read_plain(node: Node, position: int) -> Format:
    """Ask for an operand as F32 or I32, in C order."""
    tensor = node.inputs[position]
    assert tensor is not None
    return plain(tensor)


@dataclass(frozen=True)
class Lowering:
    """How one op becomes ggml nodes."""

    # Takes a Context, the result, the operands and the attributes, and returns a contiguous tensor.
    emit: Emit
    # Whether the op works on memory however the axes lie. If so, the next two are not used.
    any_order: bool = False
    # Gives the format to read the operand at a position in.
    reads: Callable[[Node, int], Format] = read_plain
    # The order of the result's axes in memory, if it is not C order.
    result_order: tuple[int, ...] | None = None
    # Says whether it suits a node, a device and a precision. Elsewhere the op's reference serves.
    when: Callable[[Node, DeviceInfo, DType | None], bool] | None = None


LOWERINGS: dict[str, Lowering] = {}


def lowers(op: str, **options: Any) -> Callable[[Emit], Emit]:
    """Register the decorated function as an op's lowering. The options are `Lowering`'s fields."""

    def register(emit: Emit) -> Emit:
        LOWERINGS[op] = Lowering(emit, **options)
        return emit

    return register


def can_lower(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    """Say whether stock ggml can run a node."""
    if node.op.name == "reshape":  # it is always a view, and needs no lowering
        return True
    rule = LOWERINGS.get(node.op.name)
    if rule is None:
        return False
    return rule.when is None or rule.when(node, device, precision)
