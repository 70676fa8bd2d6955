"""One trace of a function: its execution plans, and running them in turn."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Tensor, key_of
from sdrt.kernels.tuner import compiling_ahead
from sdrt.runtime.compiler.options import Options
from sdrt.runtime.compiler.program import BoundWeight
from sdrt.runtime.compiler.report import PlanReport, concatenated
from sdrt.runtime.cutting import DeviceSplit, make_plans
from sdrt.runtime.devices.array import to_device
from sdrt.runtime.devices.device import Device
from sdrt.runtime.devices.memory import Span
from sdrt.runtime.devices.store import WeightKey
from sdrt.runtime.devices.streaming import SlotAssignment, StreamedBlock, StreamingConfig
from sdrt.runtime.footprint import Footprint, LiveArray, footprints
from sdrt.runtime.plan import Argument, ExecutionPlan
from sdrt.runtime.state import apply_writes
from sdrt.runtime.tracing import Results
from sdrt.runtime.trees import leaves, map_leaves

PlanCallback: TypeAlias = Callable[[ExecutionPlan, list[Argument]], None]


class BlockKey(NamedTuple):
    """Identifies a streamed block, so that a function's traces share its staging buffer."""

    device: Device
    staged: bool
    weights: frozenset[WeightKey]


StreamedBlocks: TypeAlias = dict[BlockKey, StreamedBlock]


class _Turn(NamedTuple):
    """A plan, and the keys of the values that it reads, makes, and is the last to need."""

    plan: ExecutionPlan
    reads: list[Hashable]
    makes: list[Hashable]
    frees: list[Hashable]
    unkept: frozenset[int]  # the numbers of the results that need not outlast its workspace


class Traced:
    """A function, compiled for one signature of its arguments."""

    def __init__(self, graph: Graph, results: Results, split: DeviceSplit, options: Options, cut: bool) -> None:
        """Compile a graph. `results` are from its trace."""
        compiled, self.plans = make_plans(graph, split, options, cut)
        self.graph, self.results = with_new_outputs(compiled, graph, results)

        self._shared_arguments = _find_shared_arguments(self.graph, self.plans)
        self._last_reader: dict[Hashable, ExecutionPlan] = {}
        for plan in self.plans:
            for tensor in plan.graph.inputs:
                self._last_reader[key_of(tensor)] = plan
        # The first plan starts on its own kernels when it loads.
        self._uncompiled_kernels = [kernel for plan in self.plans[1:] for kernel in plan.kernels]

        # A call only looks things up, by the keys that are found here.
        self._input_keys = _keys(self.graph.inputs)
        self._rows_keys = _keys([write.rows for write in self.results.writes])
        starts = [write.at for write in self.results.writes]
        self._start_keys = [key_of(at) if isinstance(at, Tensor) else None for at in starts]
        self._turns = [self._turn_of(plan) for plan in self.plans]

    def _turn_of(self, plan: ExecutionPlan) -> _Turn:
        reads, makes = _keys(plan.graph.inputs), _keys(plan.graph.outputs)
        kept = {*_keys(leaves(self.results.returned)), *self._start_keys}
        needed = {*kept, *self._rows_keys}
        frees = [key for key in (*reads, *makes) if self._last_reader.get(key, plan) is plan and key not in needed]
        # The last plan's rows can go from its workspace straight to their states.
        is_direct = plan is self.plans[-1] and all(write.state.device is plan.device for write in self.results.writes)
        unkept = frozenset(number for number, key in enumerate(makes) if is_direct and key not in kept)
        return _Turn(plan, reads, makes, list(dict.fromkeys(frees)), unkept)

    @functools.cached_property
    def footprints(self) -> dict[Device, Footprint]:
        """The memory that a call needs on each device."""
        return footprints(self.plans, self._last_reader, self._shared_arguments)

    @functools.cached_property
    def report(self) -> PlanReport:
        """The steps of all the plans, as one."""
        return concatenated([plan.report() for plan in self.plans])

    def run(self, arguments: Sequence[Argument], after_plan: PlanCallback | None = None) -> Any:
        """Run the plans in turn, write the states, and return device arrays in the structure of the function's results.

        `after_plan` is called with each plan and its arguments, once that plan has run. Then no state is written.
        """
        states = [state.array for state in self.results.read]
        values: dict[Hashable, Any] = dict(zip(self._input_keys, (*arguments, *states), strict=True))
        if self._uncompiled_kernels:  # a block by itself has too few kernels to keep the cores busy
            with compiling_ahead(self._uncompiled_kernels):
                self._uncompiled_kernels = []
        for key, shared in self._shared_arguments.items():
            values[key] = to_device(values[key], shared.device)

        for plan, reads, makes, frees, unkept in self._turns:
            inputs = [values[key] for key in reads]
            values.update(zip(makes, plan.run(inputs, unkept), strict=True))
            if after_plan:
                after_plan(plan, inputs)
            del inputs
            for key in frees:
                del values[key]
        if self._rows_keys and not after_plan:
            self._write_states(values)
        return _replace_tensors(self.results.returned, values)

    def _write_states(self, values: dict[Hashable, Any]) -> None:
        writes = self.results.writes
        traced_starts = {key: np.asarray(values[key]).item() for key in set(self._start_keys) - {None}}
        starts = [traced_starts.get(key, write.at) for key, write in zip(self._start_keys, writes, strict=True)]
        rows = [values[key] for key in self._rows_keys]
        apply_writes(writes, [each if isinstance(each, Span) else each.span for each in rows], starts)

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


def _keys(items: Sequence[Any]) -> list[Hashable]:
    return [key_of(item) for item in items if isinstance(item, Tensor)]


def _replace_tensors(tree: Any, by_key: Mapping[Hashable, Any]) -> Any:
    return map_leaves(lambda leaf: by_key.get(key_of(leaf), leaf) if isinstance(leaf, Tensor) else leaf, tree)
