"""What a plan says about itself."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Refusal:
    kernel: str
    node: str
    reason: str
    step: int | None = None  # the one that took the node instead, unless the op was replaced by its reference


@dataclass(frozen=True)
class StepReport:
    ops: tuple[str, ...]  # "convert" for a change of format
    kernel: str | None  # None for stock ggml
    device: str
    shapes: tuple[tuple[int, ...], ...]  # of its results, as they lie in memory for a stock step
    reads: tuple[int, ...] = ()  # the earlier steps of its plan whose results it takes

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

    def listing(self) -> str:
        """Every step, each with the kernels that were refused there."""
        described = self._described()
        lines = [f"{i:5}  " + "\n         ".join(described[i]) for i in range(len(self.steps))]
        return "\n".join([*lines, *described[None]])

    def graphviz(self) -> str:
        """The same, for `dot`. Kernels are green, and what fell to another device is red."""
        lines = ["digraph plan {", "node [shape=box, style=filled, fillcolor=white, fontname=monospace]"]
        for number, text in self._described().items():
            label = "".join(line.replace("\\", "\\\\").replace('"', '\\"') + "\\l" for line in text)
            if number is None:
                lines += [f'replaced [shape=note, label="{label}"]'] * bool(text)
                continue
            step = self.steps[number]
            colour = "mistyrose" if step.device != self.device else "palegreen" if step.kernel else "white"
            lines += [f'{number} [label="{label}", fillcolor={colour}]', *(f"{i} -> {number}" for i in step.reads)]
        return "\n".join([*lines, "}\n"])

    def _described(self) -> dict[int | None, list[str]]:
        lines: dict[int | None, list[str]] = defaultdict(list)
        for number, step in enumerate(self.steps):
            shapes = ", ".join(str(list(shape)) for shape in step.shapes)
            lines[number].append(f"{step.label} on {step.device}: {'+'.join(step.ops)} -> {shapes}")
        for refusal in self.refusals:
            lines[refusal.step].append(f"{refusal.kernel} refused at {refusal.node}: {refusal.reason}")
        return lines


def in_sequence(reports: Sequence[PlanReport]) -> PlanReport:
    """Plans that run in turn, as one."""
    steps, refusals = list[StepReport](), list[Refusal]()
    for report in reports:
        first = len(steps)
        steps += [replace(step, reads=tuple(first + i for i in step.reads)) for step in report.steps]
        refusals += [x if x.step is None else replace(x, step=first + x.step) for x in report.refusals]
    workspace, splits = max(x.workspace_bytes for x in reports), sum(x.splits for x in reports)
    return PlanReport(reports[0].device, tuple(steps), tuple(refusals), workspace, splits)
