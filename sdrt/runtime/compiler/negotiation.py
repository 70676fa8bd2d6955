"""Picking, among the formats that a kernel offers, those that need the fewest conversions."""

import math
from collections.abc import Sequence

from sdrt.errors import KernelError
from sdrt.graph.dtypes import ACTIVATION_TYPES, I8, I32, activation_type
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor, key_of, outputs_of
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import FP8_ROWS, INT8_ROWS, Format, Layout, plain, same_bytes
from sdrt.runtime.compiler import lowering
from sdrt.runtime.compiler.rewrite import Choice, Rewritten
from sdrt.runtime.compiler.views import VIEW_OPS, viewed

Offers = dict[str | int, Sequence[Format | Layout]]
_VIEW_DEPTH = 8  # how many views ahead to look


def offers_of(choice: Choice) -> Offers:
    """The formats that the kernel takes for each present input and each output, best first."""
    kernel, match = choice.kernel, choice.match
    stated = kernel.formats(match) if callable(kernel.formats) else kernel.formats
    operands: dict[str | int, Tensor | None] = {**match.inputs, **dict(enumerate(match.outputs))}  # type: ignore[dict-item]
    if unknown := set(stated) - set(operands):
        raise KernelError(
            f"kernel {kernel.full_name} gives formats for {unknown}, but its operands are {list(operands)}"
        )
    offers: Offers = {}
    for key, tensor in operands.items():
        if tensor is not None:
            given = stated.get(key, plain(tensor))
            offers[key] = given if isinstance(given, Sequence) else [given]
            if not offers[key] or not all(_can_hold(form, tensor) for form in offers[key]):
                raise KernelError(f"kernel {kernel.full_name}: {key!r}, {tensor}, cannot be had as {given}")
    return offers


def _can_hold(form: object, tensor: Tensor) -> bool:
    if not isinstance(form, Format):
        return isinstance(form, Layout) and isinstance(tensor, Weight)
    if form.has_scales and not isinstance(tensor, Weight):
        return form in (INT8_ROWS, FP8_ROWS) and tensor.ndim > 0 and tensor.dtype.is_float
    if form.dtype not in ACTIVATION_TYPES:
        return (
            form == Format(tensor.dtype) and (form.dtype.ggml is not None or form.has_scales) and form.dtype is not I8
        )
    ordered = form.order is None or sorted(form.order) == list(range(tensor.ndim))
    return ordered and (form.dtype is I32) != tensor.dtype.is_float


class Negotiator:
    def __init__(self, rewritten: Rewritten) -> None:
        self._graph = rewritten.graph
        choices = [unit for unit in rewritten.units if isinstance(unit, Choice)]
        self._choice_of = {node: choice for choice in choices for node in choice.nodes}
        self.offers = {choice: offers_of(choice) for choice in choices}

    def written(self, choice: Choice, number: int) -> Format:
        """The format to write this output in. Among equals, the kernel's first."""
        tensor = choice.match.outputs[number]
        offered = [x for x in self.offers[choice][number] if isinstance(x, Format)]
        if len(offered) == 1:
            return offered[0]
        return min(offered, key=lambda form: self._conversions(tensor, form, _VIEW_DEPTH))

    def _conversions(self, tensor: Tensor, form: Format, depth: int) -> float:
        """How many readers cannot take `form`. Narrowing for one that wants it wider loses range, and is barred."""

        def cost(accepted: Sequence[Format | Layout]) -> float:
            if any(isinstance(other, Format) and same_bytes(form, other, tensor.shape) for other in accepted):
                return 0
            if form == FP8_ROWS:
                return math.inf
            wide = form.dtype is plain(tensor).dtype
            return 1 if wide or any(other.dtype is form.dtype for other in accepted) else 1000

        total = cost([Format(activation_type(tensor.dtype))]) if self._graph.is_output(tensor) else 0
        for user in dict.fromkeys(self._choice_of.get(node, node) for node in self._graph.users(tensor)):
            if isinstance(user, Choice):
                named = [name for name, x in user.match.inputs.items() if x is not None and key_of(x) == key_of(tensor)]
                total += sum(cost(self.offers[user][name]) for name in named)
            elif depth and user.op.name in VIEW_OPS and (through := viewed(user, form)):
                total += self._conversions(outputs_of(user)[0], through, depth - 1)
            else:
                total += cost([_stock_format(user, tensor, form)])
        return total


def _stock_format(node: Node, tensor: Tensor, offered: Format) -> Format:
    any_order = node.op.name not in VIEW_OPS and lowering.LOWERINGS[node.op.name].any_order
    return Format(plain(tensor).dtype, offered.order if any_order else None)
