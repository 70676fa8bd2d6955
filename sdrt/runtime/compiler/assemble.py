"""Turning the rewrite's choices into a program: giving each value a format, and converting where readers differ."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from sdrt.errors import KernelError
from sdrt.graph.dtypes import F32, I8, DType, Shape, activation_type
from sdrt.graph.graph import Graph
from sdrt.graph.node import Node, Op
from sdrt.graph.tensor import Tensor, key_of, outputs_of
from sdrt.graph.weight import Weight
from sdrt.kernels.call import CFunction
from sdrt.kernels.formats import ALIGNMENT, DEQUANTISE_ROWS, QUANTISE_ROWS, Format, Layout, long_axes, plain, same_bytes
from sdrt.kernels.match import DeviceInfo
from sdrt.kernels.registry import is_built_in
from sdrt.runtime.compiler import lowering
from sdrt.runtime.compiler.negotiation import Negotiator, offers_of
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.program import HeldWeight, Join, KernelStep, Program, StockStep
from sdrt.runtime.compiler.rewrite import Choice, Rewritten, Vet, nodes_of, rewrite
from sdrt.runtime.compiler.value import Value
from sdrt.runtime.compiler.views import VIEW_OPS, reshaped, viewed


def assemble(
    whole: Rewritten, pieces: Sequence[Rewritten], devices: Sequence[DeviceInfo], is_sound: Vet | None
) -> Iterator[Program]:
    """Values pass from piece to piece in the formats that they have in the whole, so cutting changes no result."""
    negotiator, carried = Negotiator(whole), dict[Hashable, Format]()
    for piece in pieces:
        assembler = _Assembler(negotiator, devices, is_sound)
        for tensor in piece.graph.inputs:
            assembler.add_input(tensor, carried.get(key_of(tensor)) or Format(tensor.dtype))
        for unit in piece.units:
            assembler.add_unit(unit)
        for tensor in piece.graph.outputs:
            carried[key_of(tensor)] = assembler.add_output(tensor, is_result=whole.graph.is_output(tensor))
        yield assembler.program


def _as_stored(value: Value) -> Value:
    if not value.format.order:
        return value
    return Value(value.storage, value.format.stored_shape(value.shape), Format(value.format.dtype))


class _Assembler:
    def __init__(self, negotiator: Negotiator, devices: Sequence[DeviceInfo], is_sound: Vet | None) -> None:
        self.program, self._negotiator, self._devices, self._is_sound = Program(), negotiator, devices, is_sound
        self._storages = itertools.count()
        self._values: dict[Hashable, Value] = {}
        self._made: dict[Hashable, Value] = {}  # conversions and weight layouts, each made once
        self._movable: set[int] = set()  # storages that a kernel fills, and could fill as part of a join

    def add_input(self, tensor: Tensor, form: Format) -> None:
        self._values[key_of(tensor)] = value = self._new(tensor.shape, form)
        self.program.inputs.append(value)

    def add_unit(self, unit: Choice | Node) -> None:
        if isinstance(unit, Choice):
            if self._join_in_place(unit):
                return
            self.add_kernel(unit)
        elif unit.op.name in VIEW_OPS:
            self.add_view(unit)
            return
        else:
            self.add_stock(unit)
        self.program.step_of |= dict.fromkeys(nodes_of(unit), len(self.program.steps) - 1)

    def add_output(self, tensor: Tensor, is_result: bool) -> Format:
        value = self.read(tensor, Format(activation_type(tensor.dtype))) if is_result else self._current(tensor)
        self.program.outputs.append(value)
        return value.format

    def read(self, tensor: Tensor, form: Format | Layout, on_cpu: bool = False) -> Value:
        if isinstance(tensor, Weight):
            return self._hold(tensor, form, on_cpu)
        assert isinstance(form, Format)
        return self._convert(self._values[key_of(tensor)], form)

    def add_view(self, node: Node) -> None:
        value = self._current(node.present_inputs[0])
        if not viewed(node, value.format):
            value = self._convert(value, Format(F32 if value.format.dtype is I8 else value.format.dtype))
        form, result = viewed(node, value.format), outputs_of(node)[0]
        assert form
        self._values[key_of(result)] = Value(value.storage, result.shape, form)

    def add_stock(self, node: Node) -> None:
        rule, result, attrs = lowering.LOWERINGS[node.op.name], outputs_of(node)[0], dict(node.attrs)
        inputs: list[Value | None]
        if rule.any_order:
            order = self._common_order(node)
            inputs = [self._in_order(tensor, result.ndim, order) for tensor in node.present_inputs]
            if order and "axis" in attrs:
                attrs["axis"] = order.index(attrs["axis"])
        else:
            order = rule.result_order
            inputs = [None if x is None else self.read(x, rule.reads(node, i)) for i, x in enumerate(node.inputs)]
        dtype = result.dtype if node.op.name == "cast" else plain(result).dtype
        self._values[key_of(result)] = self._stock(node.op.name, attrs, inputs, result.shape, Format(dtype, order))

    def add_kernel(self, choice: Choice) -> None:
        match, offers = choice.match, self._negotiator.offers[choice]
        inputs: list[Value | None] = []
        for name, tensor in match.inputs.items():
            if tensor is None:
                inputs.append(None)
                continue
            match.formats[name] = self._nearest(tensor, offers[name])
            inputs.append(self.read(tensor, match.formats[name], match.device != self._devices[0]))
        for number in range(len(match.outputs)):
            match.formats[number] = self._negotiator.written(choice, number)
        self._values.update(zip(map(key_of, match.outputs), self._kernel(choice, inputs), strict=True))

    def _join_in_place(self, choice: Choice) -> bool:
        """Whether the kernel would only copy other kernels' results one after another, and so is left out."""
        node, result = choice.nodes[-1], choice.match.outputs[0]
        if choice.nodes[1:] or node.op.name != "concat" or not is_built_in(choice.kernel.prepare):
            return False
        parts = [self._values[key_of(x)] for x in node.present_inputs if not isinstance(x, Weight)]
        storages = {part.storage for part in parts} & self._movable
        form = self._negotiator.written(choice, 0)
        if (
            len(storages) != len(node.inputs)
            or math.prod(result.shape[: node.attrs["axis"]]) > 1
            or form.order
            or form.has_scales
            or any(part.format != form or form.nbytes(part.shape) % ALIGNMENT for part in parts)
        ):
            return False
        self._movable -= storages
        self._values[key_of(result)] = whole = self._new(result.shape, form)
        self.program.joins.append(Join(tuple(parts), whole))
        return True

    def _new(self, shape: Shape, form: Format) -> Value:
        return Value(next(self._storages), shape, form)

    def _current(self, tensor: Tensor) -> Value:
        return self._hold(tensor, plain(tensor), False) if isinstance(tensor, Weight) else self._values[key_of(tensor)]

    def _nearest(self, tensor: Tensor, offered: Sequence[Format | Layout]) -> Format | Layout:
        """The offer that the value is in already, or else the first."""
        now = Format(tensor.dtype) if isinstance(tensor, Weight) else self._values[key_of(tensor)].format
        return next((x for x in offered if isinstance(x, Format) and same_bytes(x, now, tensor.shape)), offered[0])

    def _common_order(self, node: Node) -> tuple[int, ...] | None:
        """Pointwise ops and joins work on memory as it lies, so they follow an operand that has the result's axes."""
        shape = node.results[0][0]
        for tensor in node.present_inputs:
            if not isinstance(tensor, Weight) and (tensor.shape == shape or "axis" in node.attrs):
                form = self._values[key_of(tensor)].format
                if form.order and long_axes(form, tensor.shape) != long_axes(Format(), tensor.shape):
                    return form.order
        return None

    def _in_order(self, tensor: Tensor, ndim: int, order: tuple[int, ...] | None) -> Value:
        value, shape = self._current(tensor), (1,) * (ndim - tensor.ndim) + tensor.shape
        padded = reshaped(value.format, value.shape, shape) if shape != value.shape else value.format
        assert padded
        return self._convert(
            Value(value.storage, shape, padded), Format(plain(tensor).dtype, order) if order else plain(tensor)
        )

    def _hold(self, weight: Weight, layout: Format | Layout, on_cpu: bool) -> Value:
        if (key := (id(weight), layout, on_cpu)) not in self._made:
            self._made[key] = self._new(weight.shape, layout if isinstance(layout, Format) else Format(layout.dtype))
            self.program.weights.append(HeldWeight(self._made[key], weight, layout, on_cpu))
        return self._made[key]

    def _convert(self, value: Value, form: Format) -> Value:
        if same_bytes(value.format, form, value.shape):
            return Value(value.storage, value.shape, form)
        if (value, form) not in self._made:
            self._made[value, form] = self._convert(self._step_towards(value, form), form)
        return self._made[value, form]

    def _step_towards(self, value: Value, form: Format) -> Value:
        now, shape = value.format, value.shape
        if now.dtype is I8:
            return self._converter(DEQUANTISE_ROWS, value)
        if long_axes(now, shape) != long_axes(form, shape):
            axes = tuple(now.axes(shape).index(axis) for axis in form.axes(shape))
            return self._stock(
                "transpose", {"axes": axes}, [value], shape, Format(now.dtype, form.order), converts=True
            )
        if now.dtype is F32 and form.dtype is I8:
            return self._converter(QUANTISE_ROWS, value)
        dtype: DType = form.dtype if now.dtype is F32 else F32
        return self._stock("cast", {}, [value], shape, Format(dtype, now.order), converts=True)

    def _converter(self, op: Op, value: Value) -> Value:
        """A conversion that only a kernel can do."""
        x = Tensor(value.shape, F32)
        graph = Graph([x], outputs_of(Node(op, [x], {}, [(value.shape, F32)])))
        [choice] = rewrite(graph, self._devices, Options(), self._is_sound).units
        assert isinstance(choice, Choice)
        choice.match.formats = {key: offered[0] for key, offered in offers_of(choice).items()}
        return self._kernel(choice, [value])[0]

    def _stock(
        self,
        op: str,
        attrs: Mapping[str, Any],
        inputs: Sequence[Value | None],
        shape: Shape,
        form: Format,
        converts: bool = False,
    ) -> Value:
        output = self._new(shape, form)
        stored = tuple(value and _as_stored(value) for value in inputs)
        self.program.steps.append(StockStep(op, attrs, stored, _as_stored(output), converts))
        return output

    def _kernel(self, choice: Choice, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
        kernel, match = choice.kernel, choice.match
        workspace = kernel.workspace(match) if callable(kernel.workspace) else kernel.workspace
        if not isinstance(workspace, int) or workspace < 0:
            raise KernelError(f"kernel {kernel.full_name}: its workspace must be a number of bytes, got {workspace!r}")
        match.scratch(workspace)
        prepared = kernel.prepare(match)
        runnable = prepared if isinstance(prepared, Sequence) else [prepared]
        if not isinstance(prepared, CFunction) and not (runnable and all(map(callable, runnable))):
            raise KernelError(f"kernel {kernel.full_name} must return a CFunction, a callable or a list of callables")
        outputs = tuple(self._new(tensor.shape, match.format(number)) for number, tensor in enumerate(match.outputs))
        ops = [(node.op.name, node.attrs, node.results) for node in choice.nodes]
        given = [None if tensor is None else tensor.dtype for tensor in match.inputs.values()]
        wiring = match.detail and (match.detail.steps, [first for _, first in match.detail.totals])
        options = (match.precision, match.attention, match.precise)
        identity = repr((kernel.serial, ops, wiring, given, match.device, options))
        on_cpu = match.device != self._devices[0]
        if len(outputs) == 1 and not on_cpu:
            self._movable.add(outputs[0].storage)
        self.program.steps.append(
            KernelStep(choice, prepared, identity, tuple(inputs), outputs, match.workspace_bytes, on_cpu)
        )
        return outputs
