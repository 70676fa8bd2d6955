"""sdrt bench"""

import argparse
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sdrt.atomic import Inputs, written_atomically
from sdrt.cli import common, flags, runtime_flags
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError
from sdrt.printing import size_text
from sdrt.weights import catalogue

if TYPE_CHECKING:
    from sdrt.runtime.compiler.report import StepReport


def add_to(commands: common.Commands) -> None:
    parser = common.add_command(commands, "bench", "time one denoising step", run)
    add = parser.add_argument
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("--real-weights", action="store_true", help="download a catalogue model, instead of drawing random weights")
    flags.add_declared(add, SETTINGS, "width", "height", "video_frames")
    add("-b", "--batch-count", type=int, help="pictures in the step (default: as many as generate makes at once)")
    add("--cfg-scale", type=float, help="1 times a single pass (default: the model's)")
    add("--repeats", type=int, default=9, help="timed steps, after the warm-up (default: %(default)s)")
    add("--profile", action="store_true", help="list the time by kernel")
    add("--explain", action="store_true", help="print the plan: kernels, refusals and fallbacks")
    add("--graphviz", metavar="FILE", help="draw the plan into this .dot file")
    flags.add_runtime_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from sdrt.diagnostics import bench
    from sdrt.diagnostics.random_models import random_checkpoint
    from sdrt.weights.locate import open_checkpoint

    if arguments.repeats < 1:
        raise SettingError(f"--repeats must be at least 1, got {arguments.repeats}")
    options = runtime_flags.options(arguments)
    card = None if arguments.real_weights or os.path.exists(arguments.model) else catalogue.find_card(arguments.model)
    checkpoint = random_checkpoint(card, arguments.type) if card else open_checkpoint(arguments.model)
    subject = bench.StepBench(checkpoint, **options)
    step = subject.step(flags.values_of(arguments, ["width", "height", "video_frames", "batch_count", "cfg_scale"]))
    [seconds] = bench.median_seconds([step], arguments.repeats)

    device = subject.device
    plan = subject.explain()
    size = f"{subject.settings.width}x{subject.settings.height}"
    size += f", {subject.settings.video_frames} frames" if subject.settings.video_frames else ""
    threads = f", {device.info.processors} threads" if device.kind == "cpu" else ""
    weights = size_text(device.stats().weight_bytes)
    workspace = size_text(plan.workspace_bytes)
    common.print_table(
        [
            ("model", f"{subject.name}, {'random' if card else 'real'} weights, {size}, batch {subject.batch}"),
            ("device", f"{device.name}, {device.description}{threads}"),
            ("kernels", f"{sum(bool(item.kernel) for item in plan.steps)} of {len(plan.steps)} operations"),
            ("fallbacks", f"{len(plan.fallbacks)} to the CPU, {plan.splits} split(s)"),
            ("memory", f"weights {weights}, workspace {workspace}"),
            ("step", f"{seconds * 1e3:.2f} ms, the median of {arguments.repeats}"),
        ]
    )
    if arguments.explain:
        print(f"\n{plan}")
    if arguments.graphviz:
        drawing = Path(arguments.graphviz).expanduser()
        Inputs(file.path for file in subject.files).protect(drawing)
        with written_atomically(drawing) as partial:
            partial.write_text(plan.graphviz(), "utf-8")
    if arguments.profile:
        print()
        print_profile(subject.profile())


def print_profile(timings: Sequence[tuple["StepReport", float]]) -> None:
    seconds: dict[str, float] = defaultdict(float)
    for step, elapsed in timings:
        seconds[step.label] += elapsed
    calls = Counter(step.label for step, _ in timings)
    total = sum(seconds.values())
    ranked = sorted(seconds.items(), key=lambda pair: -pair[1])
    rows = [(label, calls[label], f"{time * 1e3:.3f}", f"{time / total:.1%}") for label, time in ranked]
    common.print_table([("kernel", "calls", "ms", "share"), *rows])
