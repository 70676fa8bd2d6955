"""Turning the rewrite's choices into a program.

Each value gets a format, and is converted where a reader wants another.
"""

import math
from collections.abc import Hashable, Iterator, Sequence

from sdrt.cancelling import raise_if_cancelled
from sdrt.graph.dtypes import F32, I8, device_type
from sdrt.graph.tensor import BoundInput, Node, Tensor, key_of, outputs_of
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import ALIGNMENT, Format, Layout, long_axes, plain, same_bytes
from sdrt.kernels.match import DeviceInfo
from sdrt.kernels.registry import is_built_in
from sdrt.runtime.compiler import lowering
from sdrt.runtime.compiler.format_selection import FormatSelector
from sdrt.runtime.compiler.program import InPlaceConcat, Program
from sdrt.runtime.compiler.program_builder import ProgramBuilder
from sdrt.runtime.compiler.rewrite import KernelCheck, KernelChoice, Rewritten, Unit, nodes_of
from sdrt.runtime.compiler.value import Value
from sdrt.runtime.compiler.views import VIEW_OPS, reshaped_format, view_format


def assemble(
    whole: Rewritten, pieces: Sequence[Rewritten], devices: Sequence[DeviceInfo], is_sound: KernelCheck | None
) -> Iterator[Program]:
    """Yield a program for each piece of a rewritten graph.

    Values pass from piece to piece in the formats that they have in the whole, so cutting changes
    no result.
    """
    selector = FormatSelector(whole)
    passed_formats: dict[Hashable, Format] = {}
    for piece in pieces:
        builder = ProgramBuilder(devices, is_sound)
        assembler = _Assembler(builder, selector)
        for tensor in piece.graph.inputs:
            form = passed_formats.get(key_of(tensor)) or Format(device_type(tensor.dtype))
            assembler.add_input(tensor, form)
        for unit in piece.units:
            assembler.add_unit(unit)
        for tensor in piece.graph.outputs:
            output = assembler.add_output(tensor, is_result=whole.graph.is_output(tensor))
            passed_formats[key_of(tensor)] = output.format
        yield builder.program


class _Assembler:
    """Goes through one piece's units, and keeps track of the value that each tensor has become."""

    def __init__(self, builder: ProgramBuilder, selector: FormatSelector) -> None:
        self._builder = builder
        self._program = builder.program
        self._selector = selector
        self._values: dict[Hashable, Value] = {}

    def add_input(self, tensor: Tensor, form: Format) -> None:
        value = self._builder.new_value(tensor.shape, form)
        self._values[key_of(tensor)] = value
        if isinstance(tensor, BoundInput):
            self._program.bound_inputs.append(len(self._program.inputs))
        self._program.inputs.append(value)

    def add_unit(self, unit: Unit) -> None:
        """Append the steps of a kernel or a node. Views and in-place concatenations need none."""
        raise_if_cancelled()
        if isinstance(unit, KernelChoice):
            if self._try_concat_in_place(unit):
                return
            self._add_kernel(unit)
        elif unit.op.name in VIEW_OPS:
            self._add_view(unit)
            return
        else:
            self._add_stock(unit)
        for node in nodes_of(unit):
            self._program.step_of[node] = len(self._program.steps) - 1

    def add_output(self, tensor: Tensor, is_result: bool) -> Value:
        """Make a tensor an output: in C order if the function returns it, or else as it lies."""
        if is_result:
            form = Format(device_type(tensor.dtype))
            value = self._read(tensor, form)
        else:
            value = self._value_of(tensor)
        self._program.outputs.append(value)
        return value

    def _value_of(self, tensor: Tensor) -> Value:
        """Return a tensor's value as it lies now. A weight's is in the plain format."""
        if isinstance(tensor, Weight):
            return self._builder.bind_weight(tensor, plain(tensor), on_cpu=False)
        return self._values[key_of(tensor)]

    def _read(self, tensor: Tensor, form: Format | Layout, on_cpu: bool = False) -> Value:
        """Return a tensor's value in a format, converting it if need be."""
        if isinstance(tensor, Weight):
            return self._builder.bind_weight(tensor, form, on_cpu)
        assert isinstance(form, Format)
        return self._builder.convert(self._values[key_of(tensor)], form)

    def _add_view(self, node: Node) -> None:
        value = self._value_of(node.present_inputs[0])
        form = view_format(node, value.format)
        if not form:  # any view can be taken of plain values in C order
            dtype = F32 if value.format.dtype is I8 else value.format.dtype
            value = self._builder.convert(value, Format(dtype))
            form = view_format(node, value.format)
            assert form
        result = outputs_of(node)[0]
        self._values[key_of(result)] = Value(value.storage, result.shape, form)

    def _add_stock(self, node: Node) -> None:
        rule = lowering.LOWERINGS[node.op.name]
        result = outputs_of(node)[0]
        attrs = dict(node.attrs)
        inputs: list[Value | None]
        if rule.any_order:
            order = self._common_order(node)
            inputs = [self._read_in_order(tensor, result.ndim, order) for tensor in node.present_inputs]
            if order and "axis" in attrs:
                attrs["axis"] = order.index(attrs["axis"])
        else:
            order = rule.result_order
            inputs = [
                None if tensor is None else self._read(tensor, rule.reads(node, position))
                for position, tensor in enumerate(node.inputs)
            ]
        dtype = result.dtype if node.op.name == "cast" else plain(result).dtype
        value = self._builder.add_stock_step(node.op.name, attrs, inputs, result.shape, Format(dtype, order))
        self._values[key_of(result)] = value

    def _common_order(self, node: Node) -> tuple[int, ...] | None:
        """Choose the order of axes for a pointwise op or a concatenation. None is C order.

        They work on memory as it lies, so they follow an operand that has the result's axes.
        """
        result_shape, _ = node.results[0]
        is_concat = "axis" in node.attrs
        for tensor in node.present_inputs:
            if isinstance(tensor, Weight):
                continue
            if is_concat or tensor.shape == result_shape:
                form = self._values[key_of(tensor)].format
                if form.order and long_axes(form, tensor.shape) != long_axes(Format(), tensor.shape):
                    return form.order
        return None

    def _read_in_order(self, tensor: Tensor, ndim: int, order: tuple[int, ...] | None) -> Value:
        """Return a tensor's plain values in an order of `ndim` axes.

        Missing ones lead, with size 1.
        """
        value = self._value_of(tensor)
        shape = (1,) * (ndim - tensor.ndim) + tensor.shape
        if shape != value.shape:
            form = reshaped_format(value.format, value.shape, shape)
            assert form
            value = Value(value.storage, shape, form)
        wanted = Format(plain(tensor).dtype, order) if order else plain(tensor)
        return self._builder.convert(value, wanted)

    def _add_kernel(self, choice: KernelChoice) -> None:
        match = choice.match
        supported = self._selector.supported[choice]
        on_cpu = self._builder.runs_on_cpu(choice)
        inputs: list[Value | None] = []
        for name, tensor in match.inputs.items():
            if tensor is None:
                inputs.append(None)
                continue
            form = self._input_format(tensor, supported[name])
            match.formats[name] = form
            inputs.append(self._read(tensor, form, on_cpu))
        for number in range(len(match.outputs)):
            match.formats[number] = self._selector.output_format(choice, number)

        outputs = self._builder.add_kernel_step(choice, inputs)
        for tensor, value in zip(match.outputs, outputs, strict=True):
            self._values[key_of(tensor)] = value

    def _input_format(self, tensor: Tensor, supported: Sequence[Format | Layout]) -> Format | Layout:
        """Choose the supported format that a tensor is in already, or else the first."""
        current = Format(tensor.dtype) if isinstance(tensor, Weight) else self._values[key_of(tensor)].format
        for form in supported:
            if isinstance(form, Format) and same_bytes(form, current, tensor.shape):
                return form
        return supported[0]

    def _try_concat_in_place(self, choice: KernelChoice) -> bool:
        """Leave out a kernel that would only copy other kernels' results one after another.

        Those kernels then write straight into the concatenation. Returns whether that was possible.
        """
        node = choice.nodes[-1]
        is_lone_concat = len(choice.nodes) == 1 and node.op.name == "concat"
        if not is_lone_concat or not is_built_in(choice.kernel.prepare):
            return False
        result = choice.match.outputs[0]
        form = self._selector.output_format(choice, 0)
        parts = [self._values[key_of(tensor)] for tensor in node.present_inputs if not isinstance(tensor, Weight)]

        storages = {part.storage for part in parts} & self._builder.relocatable
        if len(storages) != len(node.inputs):  # each part must be a different kernel's result
            return False
        outer_size = math.prod(result.shape[: node.attrs["axis"]])
        if outer_size > 1 or form.order or form.has_scales:  # the parts would be interleaved
            return False
        if any(part.format != form or form.nbytes(part.shape) % ALIGNMENT for part in parts):
            return False

        self._builder.relocatable -= storages
        whole = self._builder.new_value(result.shape, form)
        self._values[key_of(result)] = whole
        self._program.concats.append(InPlaceConcat(tuple(parts), whole))
        return True
