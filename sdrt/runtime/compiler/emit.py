"""Making a program's ggml graph."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence

from sdrt.ggml.library import CData, ffi, lib
from sdrt.graph.dtypes import I8, DType
from sdrt.kernels.formats import aligned
from sdrt.runtime.compiler.kernel_node import NO_SOURCE, KernelNode, Operand
from sdrt.runtime.compiler.lowering import LOWERINGS
from sdrt.runtime.compiler.lowering.context import Context, Dense
from sdrt.runtime.compiler.program import BoundWeight, InPlaceConcat, KernelStep, Program, StockStep
from sdrt.runtime.compiler.rewrite import MAX_SOURCES
from sdrt.runtime.compiler.value import Value
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.memory import Span


def _point_at(leaf: CData, span: Span) -> None:
    """Give a leaf memory of its own, which ggml's allocator then leaves alone."""
    leaf.buffer = span.buffer
    leaf.data = ffi.cast("void *", span.address)


class GgmlGraph:
    """A program's ggml graph, and everything that it points at.

    A scheduler edits its graph, so each needs its own.
    """

    def __init__(
        self,
        program: Program,
        devices: Sequence[Device],
        locate: Callable[[BoundWeight], Span],
        bound_inputs: Mapping[int, Span],
    ) -> None:
        """Emit a program.

        `devices` is the plan's, then the CPU; `locate` gives a weight's memory, and `bound_inputs` that of inputs.
        """
        self._device = devices[0]
        self._cpu = devices[-1]
        self._ctx = Context(self._device.kind)
        self._tensors: dict[int, CData] = {}  # by storage
        self._concat_of: dict[int, InPlaceConcat] = {}  # by the storage of each part
        for concat in program.concats:
            for part in concat.parts:
                self._concat_of[part.storage] = concat
        self._concat_buffers: dict[InPlaceConcat, CData] = {}
        self.pins: list[tuple[CData, Device]] = []  # where the scheduler must put each tensor
        self.exceeds_a_buffer = False
        self.kernels: list[KernelNode] = []

        self._weight_spans = [locate(bound) for bound in program.weights]
        self._weight_storages = {bound.value.storage for bound in program.weights}
        for bound, span in zip(program.weights, self._weight_spans, strict=True):
            _point_at(self._emit_leaf(bound.value), span)

        self.inputs = self._emit_inputs(program)  # by position among the arguments
        for position in self.inputs.keys() & bound_inputs.keys():
            _point_at(self.inputs[position], bound_inputs[position])
        self._input_storages = {program.inputs[position].storage for position in self.inputs}
        tensors_by_step = [self._emit_step(step) for step in program.steps]
        self.outputs = [self._emit_output(value) for value in program.outputs]

        self.size = self._ctx.count + 1
        graph_context = self._ctx.new_chunk(lib.ggml_graph_overhead_custom(self.size, False))
        self.graph = lib.ggml_new_graph_custom(graph_context, self.size, False)
        self.step_of: dict[CData, int] = {}  # for each ggml node, the number of its step
        self._build_graph(tensors_by_step)
        self._pin_stock_nodes()

    def _build_graph(self, tensors_by_step: list[list[CData]]) -> None:
        """Add the tensors step by step, which keeps their order and keeps ggml's recursion shallow."""
        for leaf in self.inputs.values():
            lib.ggml_build_forward_expand(self.graph, leaf)
        for number, tensors in enumerate(tensors_by_step):
            for tensor in tensors:
                lib.ggml_build_forward_expand(self.graph, tensor)
            for index in range(len(self.step_of), lib.ggml_graph_n_nodes(self.graph)):
                self.step_of[lib.ggml_graph_node(self.graph, index)] = number
        for tensor in self.outputs:
            lib.ggml_build_forward_expand(self.graph, tensor)

    def _pin_stock_nodes(self) -> None:
        """Pin each stock node to the plan's device, or to the CPU if that device lacks its op or its size.

        Left to itself, the scheduler would spread from a node on the CPU to neighbours that the
        device can run.
        """
        for index in range(lib.ggml_graph_n_nodes(self.graph)):
            node = lib.ggml_graph_node(self.graph, index)
            if node.op != lib.GGML_OP_CUSTOM and not node.view_src:
                is_supported = self._fits(node) and lib.ggml_backend_supports_op(self._device.backend, node)
                self.pins.append((node, self._device if is_supported else self._cpu))

    def _fits(self, node: CData) -> bool:
        limit = self._device.arena.chunk_bytes
        fits = limit >= sys.maxsize or all(lib.ggml_nbytes(each) <= limit for each in (node, *node.src) if each)
        self.exceeds_a_buffer |= not fits
        return fits

    def _emit_leaf(self, value: Value) -> CData:
        dtype, shape = value.stored
        leaf = self._ctx.leaf(dtype, shape)
        self._tensors[value.storage] = leaf
        return leaf

    def _emit_inputs(self, program: Program) -> dict[int, CData]:
        """Make a leaf for each input that is read or returned."""
        used = {value.storage for value in program.outputs}
        for step in program.steps:
            for value in step.inputs:
                if value:
                    used.add(value.storage)

        leaves = {}
        for position, value in enumerate(program.inputs):
            if value.storage in used:
                leaves[position] = self._emit_leaf(value)
                self.pins.append((leaves[position], self._device))
        return leaves

    def _emit_output(self, value: Value) -> CData:
        tensor = self._tensors[value.storage]
        if tensor.op == lib.GGML_OP_NONE:  # an input or a weight, which is returned as a copy
            tensor = self._ctx.cont(tensor)
        lib.ggml_set_output(tensor)
        if tensor.view_src:
            lib.ggml_set_output(tensor.view_src)
        return tensor

    def _emit_step(self, step: StockStep | KernelStep) -> list[CData]:
        """Make a step's tensors, and return those to add to the graph, in order."""
        if isinstance(step, KernelStep):
            return self._emit_kernel(step)
        operands = [Dense(self._tensors[value.storage], value.shape) if value else None for value in step.inputs]
        result = LOWERINGS[step.op].emit(self._ctx, step.output, *operands, **step.attrs)
        self._tensors[step.output.storage] = result
        return [result]

    def _emit_kernel(self, step: KernelStep) -> list[CData]:
        """Make a kernel's custom node. Several outputs are views of that one node."""
        device = self._cpu if step.on_cpu else self._device
        sources, operands = self._kernel_inputs(step)
        workspace_source = NO_SOURCE
        if step.workspace:  # a node without sources, so that ggml's allocator measures and reuses it
            workspace_source = len(sources)
            sources.append(self._custom_node(device, I8, step.workspace, [], ffi.NULL))

        sizes = [value.format.nbytes(value.shape) for value in step.outputs]
        offsets = [0, *itertools.accumulate(map(aligned, sizes[:-1]))]
        kernel = KernelNode(step, device, operands, offsets, workspace_source, self._weight_spans)
        self.kernels.append(kernel)

        if len(step.outputs) > 1:
            node = self._custom_node(device, I8, offsets[-1] + sizes[-1], sources, kernel.record)
            for value, offset, nbytes in zip(step.outputs, offsets, sizes, strict=True):
                self._tensors[value.storage] = self._typed_view(node, value.format.dtype, offset, nbytes)
            return [node]

        [output] = step.outputs
        dtype, _ = output.stored
        node = self._custom_node(device, dtype, sizes[0], sources, kernel.record)
        self._tensors[output.storage] = node
        if concat := self._concat_of.get(output.storage):
            buffer = self._place_in_concat(output.storage, concat)
            return [buffer, node]
        return [node]

    def _kernel_inputs(self, step: KernelStep) -> tuple[list[CData], list[Operand]]:
        """Return the sources of a kernel's node, and where the bridge finds each of its inputs.

        A node has few sources, so weights are passed beside it. So are the plan's inputs, if need be.
        """
        passed_beside = self._weight_storages
        source_count = sum(value is not None and value.storage not in passed_beside for value in step.inputs)
        if source_count > MAX_SOURCES:
            passed_beside = self._weight_storages | self._input_storages

        sources: list[CData] = []
        operands = []
        for value in step.inputs:
            if value is None:
                operands.append(Operand(NO_SOURCE, ffi.NULL))
                continue
            tensor = self._tensors[value.storage]
            if value.storage in passed_beside:
                operands.append(Operand(NO_SOURCE, tensor))
                if value.storage in self._input_storages:
                    # The allocator cannot see this use, so it must never reuse the input.
                    lib.ggml_set_output(tensor)
            else:
                operands.append(Operand(len(sources), ffi.NULL))
                sources.append(tensor)
        return sources, operands

    def _place_in_concat(self, storage: int, concat: InPlaceConcat) -> CData:
        """Make a kernel's node a view into the buffer of a concatenation, and return that buffer."""
        storages = [part.storage for part in concat.parts]
        sizes = [part.format.nbytes(part.shape) for part in concat.parts]
        if concat not in self._concat_buffers:
            dtype = concat.whole.format.dtype
            self._concat_buffers[concat] = self._custom_node(self._device, dtype, sum(sizes), [], ffi.NULL)
        buffer = self._concat_buffers[concat]

        node = self._tensors[storage]
        node.view_src = buffer
        node.view_offs = sum(sizes[: storages.index(storage)])

        if all(part in self._tensors for part in storages):
            whole = self._ctx.view_1d(buffer, buffer.ne[0], 0)
            # The allocator frees a view only after a use, so the whole lists each part as a source.
            for number, part in enumerate(storages, start=1):
                whole.src[number] = self._tensors[part]
            self._tensors[concat.whole.storage] = whole
        return buffer

    def _custom_node(self, device: Device, dtype: DType, nbytes: int, sources: list[CData], record: CData) -> CData:
        """Make a node that is pinned to a device.

        With no `record` it runs nothing, and is only memory.
        """
        count = nbytes // dtype.block_bytes
        node = lib.sdrt_custom_node(self._ctx.for_next_tensor(), dtype.ggml, count, sources, len(sources), record)
        self.pins.append((node, device))
        return node

    def _typed_view(self, node: CData, dtype: DType, offset: int, nbytes: int) -> CData:
        """Make a view of some of a node's bytes, with a type of its own."""
        view = self._ctx.view_1d(node, nbytes, offset)
        view.type = dtype.ggml
        view.ne[0] = nbytes // dtype.block_bytes
        view.nb[0] = dtype.block_bytes
        return view
