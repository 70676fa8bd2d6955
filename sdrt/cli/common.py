"""Adding a subcommand, combining its arguments, and its output."""

import argparse
import contextlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeAlias

from sdrt.atomic import Output, tidy_on_signals
from sdrt.cli.parsing import Parser
from sdrt.errors import SdrtError, SettingError
from sdrt.printing import table_lines

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


def add_command(commands: Commands, name: str, summary: str, run: Callable[..., None], **options: Any) -> Parser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, **options)
    parser.add_argument("-v", "--verbose", action="store_true", help="show ggml's own messages")
    parser.set_defaults(run=run)
    return parser


def changed(arguments: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    return argparse.Namespace(**vars(arguments) | changes)


def with_others(parser: Parser, given: argparse.Namespace, others: argparse.Namespace) -> argparse.Namespace:
    """Take the flags that were `given`, and for the rest those of `others`."""
    own = {name: value for name, value in vars(given).items() if value != parser.get_default(name)}
    if own.keys() & {"model", "diffusion_model"}:
        own = {"model": None, "diffusion_model": None} | own
    return changed(others, **own)


def add_output_flags(add_first: Callable[..., Any], add: Callable[..., Any]) -> None:
    """`add_first` takes the one that belongs on the first page of the help."""
    add_first(
        "-o",
        "--output",
        metavar="FILE",
        help=".png, .jpg, .webp, .mp4, .webm, .gif; %%03d counts (default: a free name)",
    )
    add("--output-begin-idx", type=int, metavar="N", help="the first number of several pictures (default: 0)")
    add("--compression-quality", type=int, metavar="N", help="of JPEG, WebP and video, from 0 to 100 (default: 95)")
    add("--disable-image-metadata", action="store_true", help="do not record the settings in the picture")


def picture_output(arguments: argparse.Namespace, count: int, **options: Any) -> Output:
    from sdrt.pictures import writing

    if (arguments.output_begin_idx or 0) < 0 or not 0 <= (arguments.compression_quality or 0) <= 100:
        raise SettingError("--output-begin-idx must be at least 0, and --compression-quality from 0 to 100")
    return writing.picture_output(arguments.output, count, arguments.output_begin_idx or 0, **options)


def save(picture: Any, output: Output, arguments: argparse.Namespace) -> None:
    from sdrt.pictures import writing

    writing.save_to(picture, output, not arguments.disable_image_metadata, arguments.compression_quality)


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        packages = " ".join(name.replace("_", "-") for name in missing)
        raise SdrtError(f"this needs sdrt's extra `{extra}`. Install it with `pip install {packages}`.")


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


@contextlib.contextmanager
def writer(in_background: bool) -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yield a function that runs a job of encoding and writing a picture.

    In the background, one job overlaps the making of the next picture. Its error is raised when the next is given.
    The last is finished on the way out, also after Ctrl-C.
    """
    if not in_background:
        yield lambda job: job()
        return
    pending: list[futures.Future[None]] = []

    def finish() -> None:
        if pending:
            futures.wait(pending)
            pending.pop().result()

    def start(job: Callable[[], None]) -> None:
        finish()
        pending.append(pool.submit(job))

    with tidy_on_signals(), futures.ThreadPoolExecutor(1, "sdrt-writer") as pool:
        try:
            yield start
        finally:
            finish()


def printable(value: object) -> str:
    """Text from a file, with nothing left in it that a terminal would act on."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines([[printable(cell) for cell in row] for row in rows]):
        print(line)
