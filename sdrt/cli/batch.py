"""sdrt batch"""

import argparse
import contextlib
import functools
import logging
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdrt.cli import common, flags, ray_flags
from sdrt.declarations import checking
from sdrt.errors import SdrtError

if TYPE_CHECKING:
    from sdrt.batch.manifest import Manifest
    from sdrt.batch.tasks import Task
    from sdrt.pipeline.pipeline import Pipeline


def add_to(commands: common.Commands) -> None:
    summary = "make the pictures of a file of prompts that a folder lacks"
    usage = "%(prog)s PROMPTS -o DIR -m MODEL [settings, for rows that do not say]"
    parser = common.add_command(commands, "batch", summary, run, usage=usage)
    add = parser.add_argument
    add("prompts", metavar="PROMPTS", type=Path, help="text with one on each line, or CSV or JSON Lines with settings")
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="for the pictures and their manifest")
    add("--format", choices=["png", "jpg", "webp", "mp4", "webm", "gif"], help="(default: png, or mp4 for video)")
    add("--encoding", help="of that file, such as cp1251 or shift_jis (default: Unicode or Windows-1252)")
    ray_flags.add_to(add)
    flags.add_model_flags(parser)
    flags.add_setting_flags(parser)
    flags.add_runtime_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from sdrt.atomic import Inputs
    from sdrt.batch import manifest, migration, prompts, tasks

    shared = checking.check(flags.setting_values(arguments))
    ray_flags.check(arguments)
    source = Path(os.path.expanduser(arguments.prompts))
    folder = Path(os.path.expanduser(arguments.output))
    rows = prompts.read_rows(source, arguments.encoding)
    pipeline = flags.load(arguments if arguments.ray is None else common.changed(arguments, device=["cpu"]))
    typed = vars(arguments) | {"model": flags.chosen_model(arguments)}
    loaded_with = {name: str(typed[name]) for name in migration.MODEL_ARGUMENTS if typed[name]}
    with _each_notice_once():
        wanted = tasks.plan_tasks(source, rows, shared, pipeline, arguments.format and f".{arguments.format}")
        inputs = Inputs([source, *(file.path for file in pipeline.files), *(x for task in wanted for x in task.reads)])
        with manifest.opened(folder, wanted, inputs, loaded_with) as record:
            missing = record.missing(wanted, inputs)
            failed = _make(arguments, pipeline, missing, record)
    print(f"{len(missing) - failed} made, {len(wanted) - len(missing)} there already")
    if failed:
        raise SdrtError(f"{failed} could not be made, as printed above. Running this again tries only those.")


def _make(arguments: argparse.Namespace, pipeline: "Pipeline", missing: list["Task"], record: "Manifest") -> int:
    """Make and write the pictures, and return how many failed."""
    from sdrt.batch.tasks import Made, as_file, draw
    from sdrt.pictures.writing import keeping_frames

    def write(task: "Task", result: Any) -> None:
        with keeping_frames(result, Path(os.path.expanduser(arguments.output), task.file)):
            record.add(task, result if isinstance(result, Made) else as_file(task, result))  # Ray's workers encode

    if arguments.ray is not None and missing:
        results = _on_ray(arguments, missing)
    else:
        results = ((task, draw(pipeline, task)) for task in missing)
    failed = 0
    writer = common.writer(in_background=pipeline.device.kind != "cpu")
    with contextlib.closing(results), common.progress_bar("pictures") as progress, writer as start:
        for done, (task, result) in enumerate(results, start=1):
            if isinstance(result, SdrtError):
                logging.getLogger("sdrt").error("line %d: %s", task.line, result)
                failed += 1
            else:
                start(functools.partial(write, task, result))
            progress(done, len(missing))
    return failed


@contextlib.contextmanager
def _each_notice_once() -> Iterator[None]:
    """Drop a message that has been logged before, as one about a flag would be for every row."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in seen
        seen.add(record.getMessage())
        return not known

    logging.getLogger("sdrt").addFilter(is_new)
    try:
        yield
    finally:
        logging.getLogger("sdrt").removeFilter(is_new)


def _on_ray(arguments: argparse.Namespace, missing: list["Task"]) -> Generator[tuple["Task", Any], None, None]:
    from sdrt.batch.on_ray import shared_out

    with ray_flags.joined(arguments) as cluster:
        yield from shared_out(cluster, functools.partial(_load_in_worker, arguments, os.getcwd()), missing)


def _load_in_worker(arguments: argparse.Namespace, folder: str, threads: int | None) -> "Pipeline":
    return flags.load(ray_flags.in_worker(arguments, folder, threads))
