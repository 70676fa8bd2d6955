"""What `explain` returns: a plan's steps, the kernels that were refused, and its workspace."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Refusal:
    """Why a kernel whose pattern matched at a node was not used there."""

    kernel: str
    node: str
    reason: str
    step: int | None = None  # that took the node instead; None if the op was replaced by its reference


@dataclass(frozen=True)
class StepReport:
    """One step of a plan: a call of a kernel, or an op of stock ggml."""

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
    """How a call would run. Printing it gives a summary."""

    device: str
    steps: tuple[StepReport, ...]
    refusals: tuple[Refusal, ...]
    workspace_bytes: int
    splits: int  # runs of steps on one device

    @property
    def fallbacks(self) -> tuple[StepReport, ...]:
        """The steps that the plan's device left to the CPU."""
        return tuple(step for step in self.steps if step.device != self.device)

    def __str__(self) -> str:
        lines = [
            f"{self.device}: {len(self.steps)} steps, {self.splits} split(s), workspace {self.workspace_bytes:,} bytes"
        ]
        steps = Counter(f"{step.label}: {'+'.join(step.ops)} on {step.device}" for step in self.steps)
        lines += [f"{count:6} x {text}" for text, count in steps.most_common()]

        refusals: Counter[str] = Counter()
        for refusal in self.refusals:
            op, _, _ = refusal.node.partition("(")
            refusals[f"{refusal.kernel} refused at {op}: {refusal.reason}"] += 1
        lines += [f"{count:6} x {text}" for text, count in refusals.items()]
        return "\n".join(lines)

    def listing(self) -> str:
        """List every step, each with the kernels that were refused there."""
        described = self._lines_by_step()
        lines = []
        for number in range(len(self.steps)):
            heading, *refusals = described[number]
            lines.append(f"{number:5}  {heading}")
            lines += [f"         {refusal}" for refusal in refusals]
        lines += described[None]
        return "\n".join(lines)

    def graphviz(self) -> str:
        """Draw the listing, for `dot`.

        Kernels are green, and what fell to another device is red.
        """
        lines = ["digraph plan {", "node [shape=box, style=filled, fillcolor=white, fontname=monospace]"]
        for number, text in self._lines_by_step().items():
            label = _graphviz_label(text)
            if number is None:
                lines.append(f'replaced [shape=note, label="{label}"]')
                continue
            step = self.steps[number]
            lines.append(f'{number} [label="{label}", fillcolor={self._colour(step)}]')
            lines += [f"{source} -> {number}" for source in step.reads]
        lines.append("}\n")
        return "\n".join(lines)

    def _colour(self, step: StepReport) -> str:
        if step.device != self.device:
            return "mistyrose"
        return "palegreen" if step.kernel else "white"

    def _lines_by_step(self) -> dict[int | None, list[str]]:
        """Describe each step, then its refusals. Those of ops that were replaced go under None."""
        lines: dict[int | None, list[str]] = defaultdict(list)
        for number, step in enumerate(self.steps):
            shapes = ", ".join(str(list(shape)) for shape in step.shapes)
            lines[number].append(f"{step.label} on {step.device}: {'+'.join(step.ops)} -> {shapes}")
        for refusal in self.refusals:
            lines[refusal.step].append(f"{refusal.kernel} refused at {refusal.node}: {refusal.reason}")
        return lines


def _graphviz_label(lines: list[str]) -> str:
    """Escape lines of text, and end each with Graphviz's left-aligning line break."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return "".join(line + "\\l" for line in escaped)


def concatenated(reports: Sequence[PlanReport]) -> PlanReport:
    """Combine the reports of plans that run in turn into one, numbering their steps through."""
    steps: list[StepReport] = []
    refusals: list[Refusal] = []
    for report in reports:
        offset = len(steps)
        for step in report.steps:
            reads = tuple(offset + source for source in step.reads)
            steps.append(replace(step, reads=reads))
        for refusal in report.refusals:
            if refusal.step is not None:
                refusal = replace(refusal, step=offset + refusal.step)
            refusals.append(refusal)
    return PlanReport(
        device=reports[0].device,
        steps=tuple(steps),
        refusals=tuple(refusals),
        workspace_bytes=max(report.workspace_bytes for report in reports),
        splits=sum(report.splits for report in reports),
    )
