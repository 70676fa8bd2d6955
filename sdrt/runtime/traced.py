"""One trace of a function: its execution plans, and running them in turn."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Tensor, key_of
from sdrt.kernels.tuner import compiling_ahead
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.program import BoundWeight
from sdrt.runtime.compiler.report import PlanReport, concatenated
from sdrt.runtime.cutting import DeviceSplit, make_plans
from sdrt.runtime.devices.array import DeviceArray, to_device
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.store import WeightKey
from sdrt.runtime.devices.streaming import SlotAssignment, StreamedBlock, StreamingConfig
from sdrt.runtime.footprint import Footprint, LiveArray, footprints
from sdrt.runtime.plan import Argument, ExecutionPlan
from sdrt.runtime.trees import map_leaves

PlanCallback: TypeAlias = Callable[[ExecutionPlan, list[Argument]], None]


class BlockKey(NamedTuple):
    """Identifies a streamed block, so that a function's traces share its staging buffer."""

    device: Device
    staged: bool
    weights: frozenset[WeightKey]


StreamedBlocks: TypeAlias = dict[BlockKey, StreamedBlock]


class Traced:
    """A function, compiled for one signature of its arguments."""

    def __init__(self, graph: Graph, results: Any, split: DeviceSplit, options: Options, cut: bool) -> None:
        """Compile a graph. `results` is what the function returned when it was traced."""
        compiled, self.plans = make_plans(graph, split, options, cut)
        self.graph, self.results = with_new_outputs(compiled, graph, results)

        self._shared_arguments = _find_shared_arguments(self.graph, self.plans)
        self._last_reader: dict[Hashable, ExecutionPlan] = {}
        for plan in self.plans:
            for tensor in plan.graph.inputs:
                self._last_reader[key_of(tensor)] = plan
        # The first plan starts on its own kernels when it loads.
        self._uncompiled_kernels = [kernel for plan in self.plans[1:] for kernel in plan.kernels]

    @functools.cached_property
    def footprints(self) -> dict[Device, Footprint]:
        """The memory that a call needs on each device."""
        return footprints(self.plans, self._last_reader, self._shared_arguments)

    @functools.cached_property
    def report(self) -> PlanReport:
        """The steps of all the plans, as one."""
        return concatenated([plan.report() for plan in self.plans])

    def run(self, arguments: Sequence[Argument], after_plan: PlanCallback | None = None) -> Any:
        """Run the plans in turn, and return device arrays in the structure of the function's results.

        `after_plan` is called with each plan and its arguments, once that plan has run.
        """
        values: dict[Hashable, Argument] = dict(zip(map(key_of, self.graph.inputs), arguments, strict=True))
        returned: dict[Hashable, Argument] = {}
        if self._uncompiled_kernels:  # a block by itself has too few kernels to keep the cores busy
            with compiling_ahead(self._uncompiled_kernels):
                self._uncompiled_kernels = []
        for key, shared in self._shared_arguments.items():
            values[key] = to_device(values[key], shared.device)

        for plan in self.plans:
            input_keys = [key_of(tensor) for tensor in plan.graph.inputs]
            for key in input_keys:
                values[key] = _readable_on(plan.device, values[key])
            inputs = [values[key] for key in input_keys]
            for tensor, result in zip(plan.graph.outputs, plan.run(inputs), strict=True):
                values[key_of(tensor)] = result
                if self.graph.is_output(tensor):
                    returned[key_of(tensor)] = result
            if after_plan:
                after_plan(plan, inputs)
            # Free what no later plan reads.
            del inputs
            values = {key: value for key, value in values.items() if self._last_reader.get(key, plan) is not plan}
        return _replace_tensors(self.results, returned)

    @functools.cached_property
    def _kernels_by_device(self) -> set[tuple[str, str | None]]:
        return {(step.device, step.kernel) for plan in self.plans for step in plan.placements()}

    def labels(self, device: Device) -> list[str]:
        """List the kernels that run on a device, and then "ggml" if it runs stock ops too."""
        kernels = {kernel for name, kernel in self._kernels_by_device if name == device.name}
        labels = sorted(kernel for kernel in kernels if kernel)
        if None in kernels:
            labels.append("ggml")
        return labels

    def set_streaming(self, configs: Mapping[Device, StreamingConfig], known: StreamedBlocks) -> StreamedBlocks:
        """Tell each plan which of its weights to stream, if any, and through which slot.

        Returns the streamed blocks in use, which are taken from `known` where possible.
        """
        in_use: StreamedBlocks = {}
        assignments: dict[ExecutionPlan, SlotAssignment] = {}
        for device, config in configs.items():
            staging = device.streamer.staging if config.staged else None
            blocks: dict[ExecutionPlan, StreamedBlock] = {}
            for plan in self.plans:
                weights = _streamed_weights(plan, config) if plan.device is device else []
                if not weights:
                    continue
                key = BlockKey(device, config.staged, frozenset(bound.key for bound in weights))
                block = known.get(key)
                if block is None:
                    copies = [(bound.weight, bound.layout) for bound in weights]
                    block = StreamedBlock(copies, staging, device.loader, plan.may_derive)
                blocks[plan] = block
                in_use[key] = block
            assignments |= _assign_slots(blocks, config)

        for plan in self.plans:
            plan.set_streaming(assignments.get(plan))
        return in_use


def with_new_outputs(copy: Graph, graph: Graph, results: Any) -> tuple[Graph, Any]:
    """Return the copy of a graph, and what its function returned, which now refers to the copy."""
    return copy, _replace_tensors(results, dict(zip(map(key_of, graph.outputs), copy.outputs, strict=True)))


def _streamed_weights(plan: ExecutionPlan, config: StreamingConfig) -> list[BoundWeight]:
    on_device = (bound for bound in plan.program.weights if not bound.on_cpu)
    return [bound for bound in on_device if id(bound.weight) in config.weights]


def _assign_slots(
    blocks: dict[ExecutionPlan, StreamedBlock], config: StreamingConfig
) -> dict[ExecutionPlan, SlotAssignment]:
    """Give the blocks the slots in rotation. Each prefetches the next, and the last the first."""
    plans = list(blocks)
    assignments = {}
    for turn, plan in enumerate(plans):
        next_turn = (turn + 1) % len(plans)
        assignments[plan] = SlotAssignment(
            config=config,
            block=blocks[plan],
            slot=turn % config.slots,
            next_block=blocks[plans[next_turn]],
            next_slot=next_turn % config.slots,
        )
    return assignments


def _find_shared_arguments(graph: Graph, plans: Sequence[ExecutionPlan]) -> dict[Hashable, LiveArray]:
    """Find the arguments that several plans on one GPU read.

    They are uploaded once, since each plan's own upload would queue behind streamed weights.
    Ids stay on the host, where their range is checked.
    """
    readers: dict[Hashable, list[Device]] = defaultdict(list)
    for plan in plans:
        for tensor in plan.graph.inputs:
            readers[key_of(tensor)].append(plan.device)

    shared = {}
    for tensor in graph.inputs:
        devices = readers[key_of(tensor)]
        is_shared_on_one_device = len(devices) > 1 and len(set(devices)) == 1
        if tensor.dtype.is_float and is_shared_on_one_device and devices[0].driver:
            shared[key_of(tensor)] = LiveArray(devices[0], tensor.dtype.nbytes(tensor.shape))
    return shared


def _readable_on(device: Device, value: Argument) -> Argument:
    """Bring an array that is on another device to the host, from where a plan uploads it."""
    if isinstance(value, DeviceArray) and value.device is not device:
        return value.numpy()
    return value


def _replace_tensors(tree: Any, by_key: Mapping[Hashable, Any]) -> Any:
    return map_leaves(lambda leaf: by_key[key_of(leaf)] if isinstance(leaf, Tensor) else leaf, tree)
