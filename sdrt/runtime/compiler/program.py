"""A graph with every choice made: which steps run, on which memory, in which formats."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sdrt.graph.tensor import Node
from sdrt.graph.weight import Weight
from sdrt.kernels.call import Prepared
from sdrt.kernels.formats import Format, Layout
from sdrt.runtime.compiler.rewrite import KernelChoice
from sdrt.runtime.compiler.value import Value
from sdrt.runtime.devices.store import WeightKey


@dataclass(frozen=True)
class BoundWeight:
    """A weight that the program reads, in one layout, and the value that stands for it."""

    value: Value
    weight: Weight = field(repr=False)
    layout: Format | Layout
    on_cpu: bool  # for a kernel that falls back to the CPU

    @property
    def key(self) -> WeightKey:
        return id(self.weight), self.layout


@dataclass(frozen=True)
class StockStep:
    """One op for stock ggml.

    Its values are all in C order: shapes are given as they lie in memory.
    """

    op: str
    attrs: Mapping[str, Any]
    inputs: tuple[Value | None, ...]
    output: Value
    is_conversion: bool = False  # the compiler added it, to change a value's format

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.output,)

    @property
    def op_names(self) -> tuple[str, ...]:
        return ("convert",) if self.is_conversion else (self.op,)


@dataclass(frozen=True)
class KernelStep:
    """One call of a kernel, which may fuse several ops."""

    choice: KernelChoice = field(repr=False)
    prepared: Prepared = field(repr=False)
    identity: str  # the kernel and the attributes that it was prepared with
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    workspace: int
    on_cpu: bool

    @property
    def op_names(self) -> tuple[str, ...]:
        return tuple(node.op.name for node in self.choice.nodes)


@dataclass(frozen=True)
class InPlaceConcat:
    """Results that their kernels write side by side, so that concatenating them moves nothing."""

    parts: tuple[Value, ...]
    whole: Value


@dataclass
class Program:
    """The steps of one plan, in running order.

    Fields that are left out of `repr` are not hashed.
    """

    inputs: list[Value] = field(default_factory=list)
    bound_inputs: list[int] = field(default_factory=list)  # the positions of those that are read where they lie
    weights: list[BoundWeight] = field(default_factory=list)
    steps: list[StockStep | KernelStep] = field(default_factory=list)
    concats: list[InPlaceConcat] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    step_of: dict[Node, int] = field(default_factory=dict, repr=False)

    def signature(self) -> bytes:
        """Hash the edges, shapes, formats, placement and kernels, but not which weights are used."""
        return hashlib.sha256(repr(self).encode()).digest()

    def dependencies(self) -> list[tuple[int, ...]]:
        """List, for each step, the earlier steps whose results it reads."""
        parts_of = {concat.whole.storage: concat.parts for concat in self.concats}
        writer_of: dict[int, int] = {}
        dependencies = []
        for number, step in enumerate(self.steps):
            read: list[Value] = []
            for value in step.inputs:
                if value:
                    read += parts_of.get(value.storage, [value])
            writers = [writer_of[value.storage] for value in read if value.storage in writer_of]
            dependencies.append(tuple(dict.fromkeys(writers)))
            for value in step.outputs:
                writer_of[value.storage] = number
        return dependencies
