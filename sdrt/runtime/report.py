"""What a plan says about itself."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Refusal:
    kernel: str
    node: str
    reason: str


@dataclass(frozen=True)
class StepReport:
    ops: tuple[str, ...]  # "convert" for a change of format
    kernel: str | None  # None for stock ggml
    device: str
    shapes: tuple[tuple[int, ...], ...]  # of its results, as they lie in memory for a stock step

    @property
    def label(self) -> str:
        return self.kernel or f"ggml {self.ops[0]}"


@dataclass(frozen=True)
class PlanReport:
    device: str
    steps: tuple[StepReport, ...]
    refusals: tuple[Refusal, ...]
    workspace_bytes: int
    splits: int

    @property
    def fallbacks(self) -> tuple[StepReport, ...]:
        """The steps that the plan's device left to the CPU."""
        return tuple(step for step in self.steps if step.device != self.device)

    def __str__(self) -> str:
        lines = [
            f"{self.device}: {len(self.steps)} steps, {self.splits} split(s), workspace {self.workspace_bytes:,} bytes"
        ]
        taken = Counter((step.label, "+".join(step.ops), step.device) for step in self.steps)
        lines += [f"{count:6} x {label}: {ops} on {device}" for (label, ops, device), count in taken.most_common()]
        refused = Counter((item.kernel, item.node.partition("(")[0], item.reason) for item in self.refusals)
        lines += [f"{count:6} x {kernel} refused at {op}: {reason}" for (kernel, op, reason), count in refused.items()]
        return "\n".join(lines)
