"""What a kernel is told: the metadata of a match when it is chosen, and addresses when it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt.errors import KernelError
from sdrt.graph.dtypes import BF16, F16, F32, DType, as_dtype, promote
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor, outputs_of
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format, Layout, aligned
from sdrt.kernels.pattern import Binding, unrequested_attributes


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # "cpu", "cuda", "rocm" and so on
    architecture: str  # ggml's CPU variant, or as in "sm_90"
    processors: int  # threads on the CPU, multiprocessors on a GPU
    shared_memory: int = 0  # bytes that one block may use


@dataclass(frozen=True)
class Pointer:
    """Stands for an address that is known only when the kernel runs."""

    target: str | int | None  # an input's name, an output's number, or None for the workspace
    dtype: DType
    offset: int = 0


class Match:
    """A kernel's pattern, found in a graph. It holds shapes, types and attributes, and never values."""

    def __init__(
        self,
        binding: Binding,
        names: Sequence[str],
        device: DeviceInfo,
        precision: DType | None,
        attention: str,
        precise: bool,
    ) -> None:
        self.inputs: dict[str, Tensor | None] = {**dict.fromkeys(names), **binding.names}
        self.outputs: list[Tensor] = [tensor for node in binding.roots for tensor in outputs_of(node)]
        self.device = device
        self.precise = precise  # as given to `jit`
        self.binding, self.precision, self.detail = binding, precision, binding.detail
        self.attention = attention
        self.formats: dict[str | int, Format | Layout] = {}
        self.workspace_bytes = 0

    def __getitem__(self, name: str) -> Tensor:
        """An input that is present; `inputs` has None for those that are not."""
        if (tensor := self.inputs.get(name)) is None:
            raise KernelError(f"this match has no input {name!r}; it has {self.inputs}")
        return tensor

    def has(self, label: str) -> bool:
        """Whether the op with this label (by default its name) is part of the match."""
        return any(pattern.label == label for pattern in self.binding.nodes)

    def attrs(self, label: str | None = None) -> Mapping[str, Any]:
        """The attributes of one op, by default the one that the match ends in."""
        return (self._node(label) if label else self.binding.roots[0]).attrs

    def attribute_names(self) -> set[str]:
        """Of all the ops of the match."""
        return {name for node in self.binding.nodes.values() for name in node.attrs}

    def unrequested_attributes(self) -> set[str]:
        """Those that a kernel must ask for, and that the pattern did not."""
        return unrequested_attributes(self.binding)

    def result(self, label: str) -> Tensor:
        """What one op of the match would give by itself."""
        return outputs_of(self._node(label))[0]

    def is_weight(self, name: str) -> bool:
        """Whether an input is known ahead of the run, and so can be asked for in a Layout."""
        return isinstance(self.inputs[name], Weight)

    def product_type(self, *names: str) -> DType:
        """The type to multiply these inputs in: the plan's precision, or else 16 bits only if all have them."""
        dtype = self.precision or promote(*(self[name].dtype for name in names))
        return dtype if dtype in (F16, BF16) else F32

    def format(self, operand: str | int) -> Any:
        """The Format or Layout chosen for an input (by name) or an output (by number). For `prepare` only."""
        if operand not in self.formats:
            raise KernelError(
                f"no format is chosen for {operand!r}; formats are known in prepare, for present operands"
            )
        return self.formats[operand]

    def pointer(self, operand: str | int, offset: int = 0, dtype: Any = None) -> Pointer | None:
        """An input (None if it is absent) or an output, as an argument of a launch. For `prepare` only."""
        if isinstance(operand, str) and self.inputs[operand] is None:
            return None
        return Pointer(operand, as_dtype(dtype or self.format(operand).dtype), offset)

    def scratch(self, nbytes: int, dtype: Any = F32) -> Pointer:
        """Add to the workspace, and point at the part added. For `prepare` only."""
        start = aligned(self.workspace_bytes)
        self.workspace_bytes = start + int(nbytes)
        return Pointer(None, as_dtype(dtype), start)

    def _node(self, label: str) -> Node:
        for pattern, node in self.binding.nodes.items():
            if pattern.label == label:
                return node
        raise KernelError(f"this match has no op labelled {label!r}; ask has() first")
