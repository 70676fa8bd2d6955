"""Appending steps to a program, and the steps that convert a value from one format to another."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from sdrt.errors import KernelError
from sdrt.graph.dtypes import F32, I8, Shape
from sdrt.graph.graph import Graph
from sdrt.graph.op_registry import Op
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of
from sdrt.graph.weight import Weight
from sdrt.kernels.call import CFunction, Prepared
from sdrt.kernels.formats import DEQUANTISE_ROWS, QUANTISE_ROWS, Format, Layout, long_axes, same_bytes
from sdrt.kernels.match import DeviceInfo
from sdrt.kernels.registry import is_built_in
from sdrt.kernels.tuner import Autotuner
from sdrt.runtime.compiler.format_selection import supported_formats
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.program import BoundWeight, KernelStep, Program, StockStep
from sdrt.runtime.compiler.rewrite import KernelCheck, KernelChoice, rewrite
from sdrt.runtime.compiler.value import Value


class ProgramBuilder:
    """Makes a program's values and steps. Each conversion and each weight's layout is made once."""

    def __init__(self, devices: Sequence[DeviceInfo], is_sound: KernelCheck | None) -> None:
        self.program = Program()
        # The storages that a kernel fills, and could as well fill as a part of a concatenation.
        self.relocatable: set[int] = set()
        self._devices = devices
        self._is_sound = is_sound
        self._storages = itertools.count()
        self._bound_weights: dict[Hashable, Value] = {}
        self._conversions: dict[tuple[Value, Format], Value] = {}
        self._tuners: dict[tuple[Any, ...], tuple[Autotuner, int]] = {}  # with their workspaces' bytes

    def new_value(self, shape: Shape, form: Format) -> Value:
        """Make a value with a storage of its own."""
        return Value(next(self._storages), shape, form)

    def runs_on_cpu(self, choice: KernelChoice) -> bool:
        """Say whether a kernel falls back from the plan's device to the CPU."""
        return choice.match.device != self._devices[0]

    def bind_weight(self, weight: Weight, layout: Format | Layout, on_cpu: bool) -> Value:
        """Return the value that stands for a weight in a layout."""
        key = (id(weight), layout, on_cpu)
        if key not in self._bound_weights:
            form = layout if isinstance(layout, Format) else Format(layout.dtype)
            value = self.new_value(weight.shape, form)
            self.program.weights.append(BoundWeight(value, weight, layout, on_cpu))
            self._bound_weights[key] = value
        return self._bound_weights[key]

    def add_stock_step(
        self,
        op: str,
        attrs: Mapping[str, Any],
        inputs: Sequence[Value | None],
        shape: Shape,
        form: Format,
        is_conversion: bool = False,
    ) -> Value:
        """Append an op of stock ggml, and return its result, which has this shape and format."""
        output = self.new_value(shape, form)
        stored_inputs = tuple(_in_memory_order(value) if value else None for value in inputs)
        step = StockStep(op, attrs, stored_inputs, _in_memory_order(output), is_conversion)
        self.program.steps.append(step)
        return output

    def add_kernel_step(self, choice: KernelChoice, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
        """Prepare a kernel whose formats have been chosen, append its call, and return its results."""
        match = choice.match
        identity = _identity(choice)
        prepared = self._prepared_once(choice, identity)
        outputs = tuple(
            self.new_value(tensor.shape, match.format(number)) for number, tensor in enumerate(match.outputs)
        )
        on_cpu = self.runs_on_cpu(choice)
        if len(outputs) == 1 and not on_cpu:
            self.relocatable.add(outputs[0].storage)
        step = KernelStep(
            choice=choice,
            prepared=prepared,
            identity=identity,
            inputs=tuple(inputs),
            outputs=outputs,
            workspace=match.workspace_bytes,
            on_cpu=on_cpu,
        )
        self.program.steps.append(step)
        return outputs

    def _prepared_once(self, choice: KernelChoice, identity: str) -> Prepared:
        """Prepare a kernel. Equal steps of one of ours on a GPU, as in a network's blocks, share their launches."""
        match = choice.match
        keys = [tensor is not None and key_of(tensor) for tensor in match.inputs.values()]
        inputs = [None if x is None else (type(x), x.shape) for x in match.inputs.values()]
        key = (identity, *match.formats.items(), *inputs, *map(keys.index, keys))
        if key in self._tuners:
            tuner, match.workspace_bytes = self._tuners[key]
            return tuner
        prepared = _prepare(choice)
        if isinstance(prepared, Autotuner) and is_built_in(choice.kernel.prepare):
            self._tuners[key] = prepared, match.workspace_bytes
        return prepared

    def convert(self, value: Value, form: Format) -> Value:
        """Return a value in another format, appending whatever steps that takes."""
        if same_bytes(value.format, form, value.shape):
            return Value(value.storage, value.shape, form)
        key = (value, form)
        if key not in self._conversions:
            nearer = self._convert_one_step(value, form)
            self._conversions[key] = self.convert(nearer, form)
        return self._conversions[key]

    def _convert_one_step(self, value: Value, target: Format) -> Value:
        """Do the first of these that is needed: dequantise, transpose, cast to F32, leave F32."""
        current = value.format
        shape = value.shape
        if current.dtype is I8:
            return self._convert_by_kernel(DEQUANTISE_ROWS, value)
        if long_axes(current, shape) != long_axes(target, shape):
            axes = tuple(current.axes(shape).index(axis) for axis in target.axes(shape))
            transposed = Format(current.dtype, target.order)
            return self.add_stock_step("transpose", {"axes": axes}, [value], shape, transposed, is_conversion=True)
        if current.dtype is F32 and target.dtype is I8:
            return self._convert_by_kernel(QUANTISE_ROWS, value)
        dtype = target.dtype if current.dtype is F32 else F32
        return self.add_stock_step("cast", {}, [value], shape, Format(dtype, current.order), is_conversion=True)

    def _convert_by_kernel(self, op: Op, value: Value) -> Value:
        """Append a conversion that stock ggml lacks, choosing its kernel on a graph of that one op."""
        x = Tensor(value.shape, F32)
        graph = Graph([x], outputs_of(Node(op, [x], {}, [(value.shape, F32)])))
        [choice] = rewrite(graph, self._devices, Options(), self._is_sound).units
        assert isinstance(choice, KernelChoice)
        choice.match.formats = {key: formats[0] for key, formats in supported_formats(choice).items()}
        [converted] = self.add_kernel_step(choice, [value])
        return converted


def _in_memory_order(value: Value) -> Value:
    """Describe the same bytes in C order, by permuting the shape."""
    if not value.format.order:
        return value
    return Value(value.storage, value.format.stored_shape(value.shape), Format(value.format.dtype))


def _prepare(choice: KernelChoice) -> Prepared:
    """Reserve a kernel's workspace, call its `prepare`, and check what it returns."""
    kernel = choice.kernel
    match = choice.match
    workspace = kernel.workspace(match) if callable(kernel.workspace) else kernel.workspace
    if not isinstance(workspace, int) or workspace < 0:
        raise KernelError(f"kernel {kernel.full_name}: its workspace must be a number of bytes, got {workspace!r}")
    match.scratch(workspace)

    prepared = kernel.prepare(match)
    if isinstance(prepared, CFunction):
        return prepared
    functions = prepared if isinstance(prepared, Sequence) else [prepared]
    if not functions or not all(map(callable, functions)):
        raise KernelError(f"kernel {kernel.full_name} must return a CFunction, a callable or a list of callables")
    return prepared


def _identity(choice: KernelChoice) -> str:
    """Write down all that a kernel's `prepare` could see, for the program's signature."""
    match = choice.match
    ops = [(node.op.name, node.attrs, node.results) for node in choice.nodes]
    wiring = match.detail and match.detail.wiring()
    input_types = [None if tensor is None else tensor.dtype for tensor in match.inputs.values()]
    options = (match.precision, match.attention, match.convolution, match.precise)
    return repr((choice.kernel.serial, ops, wiring, input_types, match.device, options))
