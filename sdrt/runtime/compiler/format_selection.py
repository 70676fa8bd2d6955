"""Selecting, among the formats that a kernel supports, those that need the fewest conversions."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from sdrt.errors import KernelError
from sdrt.graph.dtypes import ACTIVATION_TYPES, I8, I32, device_type
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import FP8_ROWS, INT8_ROWS, Format, Layout, plain, same_bytes
from sdrt.runtime.compiler import lowering
from sdrt.runtime.compiler.rewrite import KernelChoice, Rewritten, Unit
from sdrt.runtime.compiler.views import VIEW_OPS, view_format

# For each input by its name, and each output by its number: the formats, best first.
SupportedFormats: TypeAlias = dict[str | int, Sequence[Format | Layout]]

_VIEW_DEPTH = 8  # how many views ahead to look
_LOSSY_COST = 1000  # so high that a format which loses range is taken only if all do


def supported_formats(choice: KernelChoice) -> SupportedFormats:
    """Ask a kernel which formats it takes for each present input and each output, and check them."""
    kernel = choice.kernel
    match = choice.match
    stated = kernel.stated_formats(match)
    operands: dict[str | int, Tensor | None] = dict([*match.inputs.items(), *enumerate(match.outputs)])
    if unknown := set(stated) - set(operands):
        raise KernelError(
            f"kernel {kernel.full_name} gives formats for {unknown}, but its operands are {list(operands)}"
        )

    supported: SupportedFormats = {}
    for key, tensor in operands.items():
        if tensor is None:
            continue
        one_or_several = stated.get(key, plain(tensor))
        formats = one_or_several if isinstance(one_or_several, Sequence) else [one_or_several]
        if not formats or not all(_can_hold(form, tensor) for form in formats):
            raise KernelError(f"kernel {kernel.full_name}: {key!r}, {tensor}, cannot be had as {one_or_several}")
        supported[key] = formats
    return supported


def _can_hold(form: object, tensor: Tensor) -> bool:
    """Say whether the runtime can give a kernel this tensor in this format."""
    is_weight = isinstance(tensor, Weight)
    if not isinstance(form, Format):
        return isinstance(form, Layout) and is_weight
    if form.has_scales and not is_weight:  # an activation, quantised row by row
        return form in (INT8_ROWS, FP8_ROWS) and tensor.ndim > 0 and tensor.dtype.is_float
    if form.dtype not in ACTIVATION_TYPES:  # a quantised weight, which comes only as it is stored
        is_readable = form.dtype.ggml is not None or form.has_scales
        return form == Format(tensor.dtype) and is_readable and form.dtype is not I8
    is_permutation = form.order is None or sorted(form.order) == list(range(tensor.ndim))
    is_float = form.dtype is not I32
    return is_permutation and is_float == tensor.dtype.is_float


class FormatSelector:
    """Chooses the formats of kernels' outputs, by looking at what reads them."""

    def __init__(self, rewritten: Rewritten) -> None:
        self._graph = rewritten.graph
        self._choice_of: dict[Node, KernelChoice] = {}
        self.supported: dict[KernelChoice, SupportedFormats] = {}
        for unit in rewritten.units:
            if isinstance(unit, KernelChoice):
                self.supported[unit] = supported_formats(unit)
                for node in unit.nodes:
                    self._choice_of[node] = unit

    def output_format(self, choice: KernelChoice, number: int) -> Format:
        """Choose the format that a kernel writes an output in.

        Among equals, the kernel's first wins.
        """
        tensor = choice.match.outputs[number]
        candidates = [form for form in self.supported[choice][number] if isinstance(form, Format)]
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda form: self._total_cost(tensor, form, _VIEW_DEPTH))

    def _total_cost(self, tensor: Tensor, form: Format, view_depth: int) -> float:
        """Add up the conversions that a tensor's readers would need, if it were written in `form`."""
        total: float = 0
        if self._graph.is_output(tensor):
            total += _conversion_cost(tensor, form, [Format(device_type(tensor.dtype))])

        readers: list[Unit] = [self._choice_of.get(node, node) for node in self._graph.users(tensor)]
        for reader in dict.fromkeys(readers):
            if isinstance(reader, KernelChoice):
                for name, operand in reader.match.inputs.items():
                    if operand is not None and key_of(operand) == key_of(tensor):
                        total += _conversion_cost(tensor, form, self.supported[reader][name])
                continue
            is_view = reader.op.name in VIEW_OPS
            viewed = view_format(reader, form) if is_view and view_depth else None
            if viewed:  # a view is free, so its own readers decide
                total += self._total_cost(outputs_of(reader)[0], viewed, view_depth - 1)
            else:
                total += _conversion_cost(tensor, form, [_stock_format(reader, tensor, form)])
        return total


def _conversion_cost(tensor: Tensor, form: Format, accepted: Sequence[Format | Layout]) -> float:
    """Score writing a tensor in `form` for one reader: 0 if it takes that, and 1 for a conversion.

    Narrowing for a reader that wants the tensor wider loses range, and is barred.
    """
    if any(isinstance(other, Format) and same_bytes(form, other, tensor.shape) for other in accepted):
        return 0
    if form == FP8_ROWS:  # nothing converts it
        return math.inf
    is_full_width = form.dtype is plain(tensor).dtype
    if is_full_width or any(other.dtype is form.dtype for other in accepted):
        return 1
    return _LOSSY_COST


def _stock_format(node: Node, tensor: Tensor, written: Format) -> Format:
    """Return the format in which a stock op would read a tensor that was `written` in another."""
    any_order = node.op.name not in VIEW_OPS and lowering.LOWERINGS[node.op.name].any_order
    return Format(plain(tensor).dtype, written.order if any_order else None)
