"""Flags and output that several subcommands share."""

import argparse
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import sdrt

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

MODEL_HELP = "a catalogue name, a hub repository, a diffusers folder, or a GGUF or safetensors file"
TYPE_HELP = "store the weights as f32, f16, bf16, int8, fp8, q8_0, q6_K, q5_K, q4_K, q4_0, ... (default: as they are)"
_DEVICE_HELP = "cpu, cuda:0, or by part: te=cpu,vae=cuda0,diffusion=cuda0+cuda1 (default: the first GPU)"
_PARTS = {
    "vae": "the VAE",
    "clip_l": "the first text encoder",
    "clip_g": "SDXL's second one",
    "t5xxl": "FLUX.1's T5",
    "llm": "the language model that encodes the text",
    "tokenizer": "the vocabulary",
}


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], None], **options: Any
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
    parser.add_argument("-v", "--verbose", action="store_true", help="show ggml's own messages")
    parser.set_defaults(run=run)
    return parser


def add_size_flags(add: Callable[..., Any]) -> None:
    add("-W", "--width", type=int, help="in pixels (default: the model's)")
    add("-H", "--height", type=int, help="in pixels (default: the model's)")


def add_part_flags(add: Callable[..., Any]) -> None:
    for name, what in _PARTS.items():
        add(f"--{name}", *["--qwen2vl"] * (name == "llm"), help=f"a file or folder to use as {what}")
    add("--prediction", choices=["eps", "v"], help="what the model predicts, for a file that does not say")


def part_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in (*_PARTS, "prediction")}


def add_runtime_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("runtime").add_argument
    add("--device", "--backend", default="", help=_DEVICE_HELP)
    add("--max-vram", type=float, metavar="GIB", help="the most to use on each GPU (default: what is free)")
    add("--max-ram", type=float, metavar="GIB", help="the most host memory to use (default: what is free)")
    add("--clip-on-cpu", action="store_true", help="as te=cpu")
    add("--vae-on-cpu", action="store_true", help="as vae=cpu")
    add("-t", "--threads", type=int, help="CPU threads (default, or 0 and below: the physical cores available)")
    add("--type", help=TYPE_HELP)
    add("--attention", help="sage (or sage1, sage2, sage2++): faster and lossy, on a GPU (default: exact)")
    add("--stock", action="store_true", help="turn sdrt's kernels off")
    add("--disable-kernel", action="append", default=[], metavar="NAME", help="turn one kernel off; may be repeated")
    add("--no-capture", action="store_true", help="do not capture and replay GPU work")


def runtime_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Applies --threads, and returns the rest as arguments for a pipeline."""
    from sdrt.placement import devices_by_role

    if (arguments.threads or 0) > 0:
        sdrt.device("cpu").set_threads(arguments.threads)
    switches = {"stock": arguments.stock, "disable": arguments.disable_kernel, "capture": not arguments.no_capture}
    entries = [*arguments.device.split(","), *["te=cpu"] * arguments.clip_on_cpu, *["vae=cpu"] * arguments.vae_on_cpu]
    named = {role.strip(): name for role, _, name in (entry.rpartition("=") for entry in entries if entry)}
    devices = devices_by_role(devices_by_role(named.pop("", None)) | named)
    switches |= {"max_vram": arguments.max_vram, "max_ram": arguments.max_ram}
    return {"device": devices, "type": arguments.type, **switches} | (
        {"attention": arguments.attention} if arguments.attention else {}
    )


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """On standard error. It appears with the first update, so that it does not cover a download's."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = progress.Progress(label, *columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task(label, total=None)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def printable(value: object) -> str:
    """Text from a file, with nothing left in it that a terminal would act on."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
