"""What a kernel is told when it is chosen and prepared: the metadata of a match."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sdrt.errors import KernelError
from sdrt.graph.dtypes import BF16, F16, F32, DType, as_dtype, promote
from sdrt.graph.tensor import Node, Tensor, outputs_of
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format, Layout, aligned
from sdrt.kernels.pattern import Binding, unrequested_attributes

# With fewer keys, the attention "auto" is exact: on an H100, quantising them costs more than it saves.
SAGE_PAYS_FROM = 4096


@dataclass(frozen=True)
class DeviceInfo:
    """What a kernel may know of its device."""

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
        convolution: str,
        precise: bool,
    ) -> None:
        # In the order of the pattern's names, with None for those that are absent.
        self.inputs: dict[str, Tensor | None] = {**dict.fromkeys(names), **binding.names}
        self.outputs: list[Tensor] = [tensor for node in binding.roots for tensor in outputs_of(node)]
        self.device = device
        self.binding = binding
        self.detail = binding.detail
        # The options that were given to `jit`.
        self.precision = precision
        self.attention = attention
        self.convolution = convolution
        self.precise = precise
        # These are filled in when the kernel is prepared.
        self.formats: dict[str | int, Format | Layout] = {}
        self.workspace_bytes = 0
        self.reason = ""  # that `refuse` was given

    def __getitem__(self, name: str) -> Tensor:
        """Return an input that is present."""
        tensor = self.inputs.get(name)
        if tensor is None:
            raise KernelError(f"this match has no input {name!r}; it has {self.inputs}")
        return tensor

    def refuse(self, reason: str) -> bool:
        """Return False, for `supports` or `preferred` to return. `explain` then shows the reason."""
        self.reason = reason
        return False

    def needs(self, conditions: Mapping[str, Any]) -> bool:
        """Say whether all the conditions hold, or else `refuse` with the description of the first that does not."""
        return all(holds or self.refuse(f"it needs {description}") for description, holds in conditions.items())

    def has(self, label: str) -> bool:
        """Say whether the op with this label (by default its name) is part of the match."""
        return any(pattern.label == label for pattern in self.binding.nodes)

    def attrs(self, label: str | None = None) -> Mapping[str, Any]:
        """Return the attributes of one op, by default the one that the match ends in."""
        node = self._node(label) if label else self.binding.roots[0]
        return node.attrs

    def attribute_names(self) -> set[str]:
        """Return the names of the attributes of all the matched ops."""
        return {name for node in self.binding.nodes.values() for name in node.attrs}

    def unrequested_attributes(self) -> set[str]:
        """Return the attributes that a kernel must ask for, and that the pattern did not."""
        return unrequested_attributes(self.binding)

    def result(self, label: str) -> Tensor:
        """Return what one op of the match would give by itself."""
        return outputs_of(self._node(label))[0]

    def is_weight(self, name: str) -> bool:
        """Say whether an input is known ahead of the run, and so can be asked for in a Layout."""
        return isinstance(self.inputs[name], Weight)

    def product_type(self, *names: str) -> DType:
        """Return the type to multiply these inputs in.

        That is the plan's precision, or else 16 bits only if all of them have 16.
        """
        dtype = self.precision or promote(*(self[name].dtype for name in names))
        return dtype if dtype in (F16, BF16) else F32

    def format(self, operand: str | int) -> Any:
        """Return the Format or Layout chosen for an input (by name) or an output (by number).

        For `prepare` only.
        """
        if operand not in self.formats:
            raise KernelError(
                f"no format is chosen for {operand!r}; formats are known in prepare, for present operands"
            )
        return self.formats[operand]

    def pointer(self, operand: str | int, offset: int = 0, dtype: Any = None) -> Pointer | None:
        """Return an input (None if it is absent) or an output, as an argument of a launch.

        For `prepare` only.
        """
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
