"""The `sdrt` command. Each module adds one subcommand, and imports what it needs only when it runs."""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Sequence

import sdrt
from sdrt.cli import (
    add_backend,
    batch,
    bench,
    convert,
    download,
    flags,
    generate,
    inspect,
    listings,
    models,
    selftest,
    serve,
    shell,
    tune,
    upscale,
)
from sdrt.cli.parsing import Parser
from sdrt.errors import SdrtError, SettingError

_COMMANDS = [generate, upscale, batch, serve, models, download, convert, inspect]
_COMMANDS += [listings, selftest, bench, tune, add_backend]
_NEW_OBJECTS_PER_COLLECTION = 50_000
_lasting_loader = flags.Loader()  # the system frees its model at once, where sdrt would go weight by weight


def make_parser() -> Parser:
    parser = Parser(prog="sdrt", description="Diffusion inference on ggml.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"sdrt {sdrt.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module.add_to(commands)
    shell.add_to(commands, parser)
    return parser


def _abandon_compiling() -> None:
    """A normal exit would wait for it, which can take seconds. Its cache is written whole or not at all."""
    if any(thread.name.startswith("sdrt-compiler") for thread in threading.enumerate()):
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(130)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a failure, 2 for wrong usage, or 130 for Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        if words and words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
            words.insert(0, "generate")  # as stable-diffusion.cpp is called
        is_one_generation = argv is None and words[:1] == ["generate"]
        if is_one_generation:  # most objects last to the end of this short process
            gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
            atexit.register(gc.freeze)
        arguments = make_parser().parse_args(words)
        logging.basicConfig(format="sdrt: %(message)s")
        logging.getLogger("sdrt").setLevel(logging.DEBUG if arguments.verbose else logging.INFO)
        if is_one_generation:
            arguments.run(arguments, _lasting_loader)
        else:
            arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `sdrt inspect … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SdrtError, OSError, MemoryError) as error:
        print(f"sdrt: error: {str(error) or 'out of memory. Use smaller sizes.'}", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        print("sdrt: interrupted", file=sys.stderr)
        if argv is None:
            _abandon_compiling()
        return 130
    return 0
