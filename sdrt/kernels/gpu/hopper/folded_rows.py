"""Folding the rotation and quantising of a kernel's result into that kernel, as stages that use `row_queue`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from sdrt.graph.dtypes import DType
from sdrt.graph.graph import Graph
from sdrt.graph.tensor import Node, Tensor, key_of, outputs_of
from sdrt.kernels import fusion, pattern
from sdrt.kernels.formats import INT8_ROWS, Format
from sdrt.kernels.gpu import rows
from sdrt.kernels.gpu.configs import FEW_ROWS
from sdrt.kernels.gpu.hopper import launching, row_kernels, row_queue
from sdrt.kernels.gpu.hopper.rows import described
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Binding
from sdrt.kernels.stages import Stage
from sdrt.kernels.triton_launch import TritonLaunch

_STAGE = "rows"  # with which the names of these stages start
_LEAST_WIDTH = 3 * row_kernels.GROUP  # padded, that gives each of a consumer's four warps a square


def passes_over(result: Tensor, graph: Graph, free: Collection[Node]) -> dict[str, Binding]:
    """Match the passes that rotate a matrix for INT8 products, by the names of their stages.

    There are none if anything else reads it, or if one has short rows, or so few that they are not quantised.
    """
    users = dict.fromkeys(graph.users(result))
    is_matrix = result.ndim == 2 and result.size < 2**31
    if not is_matrix or graph.is_output(result) or len(users) > row_queue.MAX_PASSES:
        return {}
    passes = {}
    for number, user in enumerate(users):
        path = [user]
        while _keeps_rows(path[-1], is_first=len(path) == 1):
            following = graph.users(outputs_of(path[-1])[0])
            if len(following) != 1:
                return {}
            path += following
        is_rotation = path[-1].op.name == "rotate" and path[-1].attrs == {"group": row_kernels.GROUP, "codes": "i8"}
        if not is_rotation or not all(node in free for node in path):
            return {}
        binding = next(pattern.find([fusion.ROWS], path[-1], graph, path), None)
        if not binding or len(binding.nodes) != len(path):
            return {}
        if binding.detail.region.rows <= FEW_ROWS or binding.detail.region.width < _LEAST_WIDTH:
            return {}
        passes[f"{_STAGE}{number}"] = binding
    return passes


def _keeps_rows(node: Node, is_first: bool) -> bool:
    """Say whether each row of a node's result comes from one row of its input, in order."""
    shape, _ = node.results[0]
    if node.op.name == "slice":
        return is_first and node.attrs["axis"] == 0 and node.attrs["step"] == 1
    if node.op.name == "concat":
        return node.attrs["axis"] == 1
    return node.op.name == "multiply" and node.present_inputs[0].shape == shape and node.present_inputs[1].ndim == 1


def _stages(match: Match) -> list[Stage]:
    return [Stage(match, name) for name in match.detail.bindings if name.startswith(_STAGE)]


def formats(match: Match, compute: DType) -> dict[Any, Any]:
    """List the formats of what the passes read from other kernels, and of what they write."""
    listed: dict[Any, Any] = {}
    for stage in _stages(match):
        listed |= stage.formats_of_whole({**rows.input_formats(stage, stage.detail, compute), 0: INT8_ROWS})
    return listed


class FoldedRows:
    """The passes of one match. Making it claims scratch memory, in which the stage `source` is to leave its result."""

    def __init__(self, match: Match, source: Stage, form: Format) -> None:
        self._match = match
        self._stages = _stages(match)
        self._counts = match.scratch(4 * row_queue.COUNTS.value, "i32")
        result = match.scratch(form.nbytes(source.outputs[0].shape), form.dtype)
        source.keep_in(0, result, form)
        for stage in self._stages:
            for name, tensor in stage.inputs.items():
                if tensor is not None and key_of(tensor) not in match.detail.names:
                    stage.keep_in(name, result, Format(form.dtype))

    @property
    def clearing(self) -> Callable[[], TritonLaunch]:
        """What compiles the launch that must come first."""
        return functools.partial(launching.launch, self._match, row_queue.clear, 1, self._counts)

    def queue(self, early_tasks: int, early_rows: int) -> row_queue.Queue:
        """Describe the passes to a kernel whose first so many tasks complete so many rows."""
        first_rows = (stage.attrs("slice")["start"] if stage.has("slice") else 0 for stage in self._stages)
        return row_queue.Queue(
            self._counts,
            launching.RowCount(early_tasks),
            launching.RowCount(early_rows),
            tuple(map(launching.RowCount, first_rows)),
            tuple(map(described, self._stages)),
        )
