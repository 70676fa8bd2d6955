"""The table of lowerings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sdrt.ggml.library import CData
from sdrt.graph.dtypes import DType
from sdrt.graph.node import Node
from sdrt.kernels.formats import Format, plain
from sdrt.kernels.match import DeviceInfo

Emit = Callable[..., CData]


def read_plain(node: Node, position: int) -> Format:
    tensor = node.inputs[position]
    assert tensor is not None
    return plain(tensor)


@dataclass(frozen=True)
class Lowering:
    """`emit` takes a Context, the result, the operands and the attributes, and returns a contiguous tensor."""

    emit: Emit
    any_order: bool = False  # it works on memory however the axes lie
    reads: Callable[[Node, int], Format] = read_plain
    result_order: tuple[int, ...] | None = None
    when: Callable[[Node, DeviceInfo, DType | None], bool] | None = None  # elsewhere the op's reference serves


LOWERINGS: dict[str, Lowering] = {}


def lowers(op: str, **options: Any) -> Callable[[Emit], Emit]:
    def register(emit: Emit) -> Emit:
        LOWERINGS[op] = Lowering(emit, **options)
        return emit

    return register


def covers(node: Node, device: DeviceInfo, precision: DType | None) -> bool:
    rule = LOWERINGS.get(node.op.name)
    return node.op.name == "reshape" or (rule is not None and (rule.when is None or rule.when(node, device, precision)))
