"""sdrt convert"""

import argparse

from sdrt.cli import common, flags
from sdrt.declarations.parts import HUB_OPTIONS, MODEL_OPTIONS, PARTS
from sdrt.printing import size_text


def add_to(commands: common.Commands) -> None:
    add = common.add_command(commands, "convert", "write a model, or one part of one, as a GGUF", run).add_argument
    add("model", metavar="MODEL", help=f"{flags.MODEL_HELP}; or a denoiser, a text encoder or a VAE alone")
    add("-o", "--output", required=True, help="the GGUF file to write")
    flags.add_declared(add, MODEL_OPTIONS, "type", "prediction")
    flags.add_declared(add, PARTS)
    flags.add_declared(add, HUB_OPTIONS)
    add("--dry-run", action="store_true", help="print the file's name and size, and write nothing")


def run(arguments: argparse.Namespace) -> None:
    from sdrt.atomic import default_output
    from sdrt.pipeline.conversion import convert_to, gguf_output

    output = default_output("output.gguf") if arguments.output is None else gguf_output(arguments.output)
    given = flags.values_of(arguments, PARTS | HUB_OPTIONS)
    prediction = arguments.prediction
    with common.progress_bar("converting") as progress:
        checkpoint = convert_to(output, arguments.model, given, prediction, arguments.type, progress, arguments.dry_run)
    if arguments.dry_run:
        size = sum(x.dtype.nbytes(x.shape) for part in checkpoint.parts.values() for x in part.tensors.values())
        print(f"would write {common.printable(output.path)} (about {size_text(size)})")
    else:
        print(f"{common.printable(output.path)} ({size_text(output.path.stat().st_size)})")
