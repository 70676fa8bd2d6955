"""Making a program's ggml graph."""

import itertools
from collections.abc import Callable, Sequence

from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.dtypes import I8, DType
from sdrt.kernels.formats import aligned
from sdrt.runtime.compiler.kernel_node import KernelNode
from sdrt.runtime.compiler.lowering import LOWERINGS
from sdrt.runtime.compiler.lowering.context import Context, Dense
from sdrt.runtime.compiler.program import HeldWeight, Join, KernelStep, Program, StockStep
from sdrt.runtime.compiler.rewrite import MAX_SOURCES
from sdrt.runtime.compiler.value import Value
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.memory import Span


class Emitted:
    """A ggml graph, and everything that it points at. A scheduler edits its graph, so each needs its own."""

    def __init__(self, program: Program, devices: Sequence[Device], locate: Callable[[HeldWeight], Span]) -> None:
        self._devices, self._context = devices, Context(is_cpu=devices[0].kind == "cpu")
        self._tensors: dict[int, CData] = {}
        self._spans = [locate(held) for held in program.weights]
        self._weights = {held.value.storage for held in program.weights}
        self._joins = {part.storage: join for join in program.joins for part in join.parts}
        self._rooms: dict[Join, CData] = {}
        self.pins: list[tuple[CData, Device]] = []
        self.kernels: list[KernelNode] = []

        for held, span in zip(program.weights, self._spans, strict=True):
            leaf = self._leaf(held.value)
            leaf.buffer, leaf.data = span.buffer, ffi.cast("void *", span.address)
        used = {value.storage for step in program.steps for value in step.inputs if value}
        used |= {value.storage for value in program.outputs}
        self.inputs = {i: self._leaf(value) for i, value in enumerate(program.inputs) if value.storage in used}
        self._input_storages = {program.inputs[i].storage for i in self.inputs}
        self.pins += [(leaf, devices[0]) for leaf in self.inputs.values()]

        results = [self._kernel(step) if isinstance(step, KernelStep) else self._stock(step) for step in program.steps]
        self.outputs = [self._output(value) for value in program.outputs]

        self.size = self._context.count + 1
        room = self._context.chunk(lib.ggml_graph_overhead_custom(self.size, False))
        self.graph = lib.ggml_new_graph_custom(room, self.size, False)
        for leaf in self.inputs.values():
            lib.ggml_build_forward_expand(self.graph, leaf)
        self.step_of: dict[CData, int] = {}
        for number, tensors in enumerate(results):  # step by step, which keeps the order and ggml's recursion shallow
            for tensor in tensors:
                lib.ggml_build_forward_expand(self.graph, tensor)
            for index in range(len(self.step_of), lib.ggml_graph_n_nodes(self.graph)):
                self.step_of[lib.ggml_graph_node(self.graph, index)] = number
        for tensor in self.outputs:
            lib.ggml_build_forward_expand(self.graph, tensor)
        # Left to itself, the scheduler would spread from a node on the CPU to neighbours that the device can run.
        for node in (lib.ggml_graph_node(self.graph, i) for i in range(lib.ggml_graph_n_nodes(self.graph))):
            if node.op != lib.GGML_OP_CUSTOM and not node.view_src:
                self.pins.append((node, devices[0 if lib.ggml_backend_supports_op(devices[0].backend, node) else -1]))

    def _leaf(self, value: Value) -> CData:
        self._tensors[value.storage] = self._context.leaf(*value.stored)
        return self._tensors[value.storage]

    def _output(self, value: Value) -> CData:
        tensor = self._tensors[value.storage]
        if tensor.op == lib.GGML_OP_NONE:
            tensor = self._context.cont(tensor)
        lib.ggml_set_output(tensor)
        if tensor.view_src:
            lib.ggml_set_output(tensor.view_src)
        return tensor

    def _stock(self, step: StockStep) -> list[CData]:
        operands = [value and Dense(self._tensors[value.storage], value.shape) for value in step.inputs]
        self._tensors[step.output.storage] = LOWERINGS[step.op].emit(
            self._context, step.output, *operands, **step.attrs
        )
        return [self._tensors[step.output.storage]]

    def _kernel(self, step: KernelStep) -> list[CData]:
        device = self._devices[-1 if step.on_cpu else 0]
        beside = self._weights
        if sum(value is not None and value.storage not in beside for value in step.inputs) > MAX_SOURCES:
            beside = beside | self._input_storages
        sources: list[CData] = []
        operands = []
        for value in step.inputs:
            tensor = self._tensors[value.storage] if value else ffi.NULL
            if value and value.storage not in beside:
                operands.append((len(sources), ffi.NULL))
                sources.append(tensor)
                continue
            operands.append((-1, tensor))
            if value and value.storage in self._input_storages:
                lib.ggml_set_output(tensor)  # the allocator cannot see this use, so it must never reuse the input
        if step.workspace:
            sources.append(self._custom(device, I8, step.workspace, [], ffi.NULL))

        sizes = [value.format.nbytes(value.shape) for value in step.outputs]
        offsets = [0, *itertools.accumulate(map(aligned, sizes[:-1]))]
        workspace_source = len(sources) - 1 if step.workspace else -1
        self.kernels.append(KernelNode(step, device, operands, offsets, workspace_source, self._spans))
        dtype = step.outputs[0].stored[0] if len(sizes) == 1 else I8
        node = self._custom(device, dtype, offsets[-1] + sizes[-1], sources, self.kernels[-1].record)
        for value, offset, nbytes in zip(step.outputs, offsets, sizes, strict=True):
            self._tensors[value.storage] = (
                node if len(sizes) == 1 else self._part(node, value.format.dtype, offset, nbytes)
            )
        join = self._joins.get(step.outputs[0].storage)
        return [self._place(step.outputs[0].storage, join), node] if join else [node]

    def _place(self, storage: int, join: Join) -> CData:
        """Makes a kernel's node a view of the join's room, which is returned."""
        dtype, sizes = join.whole.format.dtype, [part.format.nbytes(part.shape) for part in join.parts]
        if join not in self._rooms:
            self._rooms[join] = self._custom(self._devices[0], dtype, sum(sizes), [], ffi.NULL)
        room, node, storages = self._rooms[join], self._tensors[storage], [part.storage for part in join.parts]
        node.view_src, node.view_offs = room, sum(sizes[: storages.index(storage)])
        if all(each in self._tensors for each in storages):
            self._tensors[join.whole.storage] = whole = self._context.view_1d(room, room.ne[0], 0)
            for number, each in enumerate(storages, start=1):  # the allocator frees a view only after a use
                whole.src[number] = self._tensors[each]
        return room

    def _custom(self, device: Device, dtype: DType, nbytes: int, sources: list[CData], record: CData) -> CData:
        count, room = nbytes // dtype.block_bytes, self._context.room()
        node = lib.sdrt_custom_node(room, dtype.ggml, count, sources, len(sources), record)
        self.pins.append((node, device))
        return node

    def _part(self, node: CData, dtype: DType, offset: int, nbytes: int) -> CData:
        """One of several outputs: a view of the node's bytes, given its own type."""
        view = self._context.view_1d(node, nbytes, offset)
        view.type, view.ne[0], view.nb[0] = dtype.ggml, nbytes // dtype.block_bytes, dtype.block_bytes
        return view
