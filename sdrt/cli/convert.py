"""sdrt convert"""

import argparse
import os

import sdrt
from sdrt.cli import common, flags
from sdrt.memory.report import size_text


def add_to(commands: common.Commands) -> None:
    add = common.add_command(commands, "convert", "write a model as one self-contained GGUF", run).add_argument
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("-o", "--output", required=True, help="the GGUF file to write")
    add("--type", help=flags.TYPE_HELP)
    flags.add_part_flags(add)


def run(arguments: argparse.Namespace) -> None:
    output = os.path.expanduser(arguments.output)
    with common.progress_bar("converting") as progress:
        sdrt.convert(arguments.model, output, arguments.type, progress, **flags.part_options(arguments))
    print(f"{common.printable(output)} ({size_text(os.path.getsize(output))})")
