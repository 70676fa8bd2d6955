"""sdrt inspect"""

import argparse
import os
from collections import Counter
from pathlib import Path

from sdrt.cli import common
from sdrt.errors import ModelError


def add_to(commands: common.Commands) -> None:
    add = common.add_command(commands, "inspect", "say what a model holds", run).add_argument
    add("model", metavar="MODEL", help=common.MODEL_HELP)
    add("--tensors", action="store_true", help="list every tensor")


def run(arguments: argparse.Namespace) -> None:
    from sdrt import families
    from sdrt.locate import open_checkpoint
    from sdrt.weights.files import open_tensors

    checkpoint = open_checkpoint(arguments.model)
    try:
        family, checkpoint = families.identify(checkpoint)
        facts = [("name", checkpoint.name), ("family", family.name)]
    except ModelError:
        facts = [("name", checkpoint.name), ("family", "none that sdrt runs")]
    if os.path.isfile(arguments.model):
        file = open_tensors(Path(arguments.model))
        facts += [("format", file.format), *((key, _shortened(value)) for key, value in file.metadata.items())]
    for name, part in checkpoint.parts.items():
        if weights := part.tensors.values():
            types = ", ".join(f"{count} {dtype}" for dtype, count in Counter(x.dtype for x in weights).most_common())
            size = common.size_text(sum(x.dtype.nbytes(x.shape) for x in weights))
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
