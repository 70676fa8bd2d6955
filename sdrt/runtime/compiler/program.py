"""A graph with every choice made: which steps run, on which memory, in which formats."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sdrt.graph.node import Node
from sdrt.graph.weight import Weight
from sdrt.kernels.call import Prepared
from sdrt.kernels.formats import Format, Layout
from sdrt.runtime.compiler.rewrite import Choice
from sdrt.runtime.compiler.value import Value


@dataclass(frozen=True)
class HeldWeight:
    value: Value
    weight: Weight = field(repr=False)
    layout: Format | Layout
    on_cpu: bool  # for a kernel that falls back to the CPU

    @property
    def key(self) -> tuple[int, Format | Layout]:
        return id(self.weight), self.layout


@dataclass(frozen=True)
class StockStep:
    """Its values are all in C order: shapes are given as they lie in memory."""

    op: str
    attrs: Mapping[str, Any]
    inputs: tuple[Value | None, ...]
    output: Value
    converts: bool = False

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.output,)


@dataclass(frozen=True)
class KernelStep:
    choice: Choice = field(repr=False)
    prepared: Prepared = field(repr=False)
    identity: str  # the kernel and the attributes that it was prepared with
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    workspace: int
    on_cpu: bool


@dataclass(frozen=True)
class Join:
    """Results that their kernels write side by side, so that joining them moves nothing."""

    parts: tuple[Value, ...]
    whole: Value


@dataclass
class Program:
    inputs: list[Value] = field(default_factory=list)
    weights: list[HeldWeight] = field(default_factory=list)
    steps: list[StockStep | KernelStep] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    step_of: dict[Node, int] = field(default_factory=dict, repr=False)

    def signature(self) -> bytes:
        """Covers edges, shapes, formats, placement and kernels, and not which weights are used."""
        return hashlib.sha256(repr(self).encode()).digest()
