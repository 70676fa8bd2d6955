"""Kernels that run several matches in turn, and pass values between them in forms of their own.

The `detail` of such a kernel's match is a Stages.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from sdrt.graph.dtypes import F32, as_dtype
from sdrt.graph.tensor import Node, Tensor, key_of, producer
from sdrt.kernels.formats import Format
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.pattern import Binding, Fusion
from sdrt.kernels.registry import Formats


class Stages(NamedTuple):
    """The parts of a fusion, and the whole's name for each tensor that comes from outside."""

    bindings: Mapping[str, Binding]
    names: Mapping[Hashable, str]

    def wiring(self) -> Any:
        """Return what tells these stages from others of the same ops and shapes."""
        wiring = []
        for stage, binding in self.bindings.items():
            sources = [self.names.get(key_of(tensor)) for tensor in binding.names.values() if tensor is not None]
            wiring.append((stage, sources, binding.detail and binding.detail.wiring()))
        return wiring


def fused(bindings: Mapping[str, Binding], between: Iterable[Node], passed: Iterable[Tensor]) -> Fusion:
    """Fuse named matches and the nodes between them. Tensors that are `passed` inside the kernel are no inputs.

    The outputs are the results that none of those nodes reads.
    """
    passed_keys = {key_of(tensor) for tensor in passed}
    nodes = {*between, *(node for binding in bindings.values() for node in binding.nodes.values())}
    inputs = {}
    names: dict[Hashable, str] = {}
    for stage, binding in bindings.items():
        for name, tensor in binding.names.items():
            if tensor is not None and key_of(tensor) not in passed_keys:
                inputs[names.setdefault(key_of(tensor), f"{stage} {name}")] = tensor
    read = {producer(tensor) for node in nodes for tensor in node.present_inputs}
    roots = tuple(root for binding in bindings.values() for root in binding.roots if root not in read)
    return Fusion(nodes, inputs, Stages(bindings, names), roots)


class Stage(Match):
    """One part of a match, which looks to a kernel's code like a match of its own."""

    def __init__(self, whole: Match, name: str) -> None:
        stages: Stages = whole.detail
        binding = stages.bindings[name]
        options = (whole.precision, whole.attention, whole.convolution, whole.precise)
        super().__init__(binding, (), whole.device, *options)
        self._whole = whole
        self._targets: dict[str | int, str | int] = {
            own: stages.names[key_of(tensor)]
            for own, tensor in self.inputs.items()
            if tensor is not None and key_of(tensor) in stages.names
        }
        if binding.roots[0] in whole.binding.roots:
            self._targets[0] = whole.binding.roots.index(binding.roots[0])
        self.formats = {own: whole.formats[target] for own, target in self._targets.items() if target in whole.formats}
        self._kept: dict[str | int, Pointer] = {}

    def keep_in(self, operand: str | int, scratch: Pointer, form: Format) -> None:
        """Say where an operand lies that is passed inside the kernel."""
        self._kept[operand] = scratch
        self.formats[operand] = form

    def formats_of_whole(self, formats: Formats) -> dict[Any, Any]:
        """Give the formats of this stage's operands under the whole's names, without those passed inside it."""
        return {self._targets[own]: choices for own, choices in formats.items() if own in self._targets}

    def pointer(self, operand: str | int, offset: int = 0, dtype: Any = None) -> Pointer | None:
        if scratch := self._kept.get(operand):
            return Pointer(None, as_dtype(dtype or scratch.dtype), scratch.offset + offset)
        return self._whole.pointer(self._targets[operand], offset, dtype)

    def scratch(self, nbytes: int, dtype: Any = F32) -> Pointer:
        return self._whole.scratch(nbytes, dtype)
