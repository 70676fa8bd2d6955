"""sdrt inspect"""

import argparse
import os
from collections import Counter
from pathlib import Path

from sdrt.cli import common, flags, records
from sdrt.errors import ModelError
from sdrt.printing import size_text


def add_to(commands: common.Commands) -> None:
    add = common.add_command(
        commands, "inspect", "say what a model holds, or print the command that made a picture", run
    ).add_argument
    add("model", metavar="MODEL|PICTURE", help=f"a picture, a video, or {flags.MODEL_HELP}")
    add("--tensors", action="store_true", help="list every tensor")


def run(arguments: argparse.Namespace) -> None:
    from sdrt.pipeline.identify import identify
    from sdrt.weights.file_kinds import MODEL, kind_of
    from sdrt.weights.files import open_tensors
    from sdrt.weights.folders import is_part_folder
    from sdrt.weights.locate import open_checkpoint, open_part

    if arguments.model.lower().endswith((".png", ".jpg", ".jpeg", ".webp", ".gif", ".mp4", ".webm")):
        return records.print_command(Path(arguments.model))
    path = Path(arguments.model)
    checkpoint = open_part(path) if is_part_folder(path) else open_checkpoint(arguments.model)
    try:
        family, checkpoint = identify(checkpoint)
        facts = [("name", checkpoint.name), ("family", family.name)]
    except ModelError:
        kind = kind_of(name for part in checkpoint.parts.values() for name in part.tensors) or MODEL
        facts = [("name", checkpoint.name), ("family", "none that sdrt runs") if kind is MODEL else ("is", str(kind))]
    if os.path.isfile(arguments.model):
        file = open_tensors(Path(arguments.model))
        facts += [("format", file.format), *((key, _shortened(value)) for key, value in file.metadata.items())]
    for name, part in checkpoint.parts.items():
        if weights := part.tensors.values():
            types = ", ".join(f"{count} {dtype}" for dtype, count in Counter(x.dtype for x in weights).most_common())
            size = size_text(sum(x.dtype.nbytes(x.shape) for x in weights))
            facts.append((name, f"{len(weights)} tensors ({types}), {sum(x.size for x in weights):,} values, {size}"))
    common.print_table(facts)
    if arguments.tensors:
        print()
        common.print_table(
            (key, x.dtype, x.shape) for part in checkpoint.parts.values() for key, x in part.tensors.items()
        )


def _shortened(value: object) -> str:
    text = f"{len(value)} items" if isinstance(value, list) and len(value) > 8 else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
