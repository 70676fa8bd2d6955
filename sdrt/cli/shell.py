"""sdrt shell, sdrt completion"""

import argparse
import contextlib
import functools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from sdrt.cli import common, flags, generate
from sdrt.cli.parsing import Parser
from sdrt.errors import SdrtError, SettingError


def add_to(commands: common.Commands, root: Parser) -> None:
    summary = "run a prompt, or flags of generate, from each line that is typed, and keep the model loaded"
    parser = common.add_command(commands, "shell", summary, _run, usage="%(prog)s [FILE] [flags for every line]")
    parser.set_defaults(run=functools.partial(_run, parser))
    parser.add_argument("lines", nargs="?", metavar="FILE", help="read the lines from this")
    generate.add_flags(parser)

    parser = common.add_command(commands, "completion", "print a script that completes sdrt's flags", _complete)
    parser.set_defaults(run=functools.partial(_complete, root))
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "tcsh", "powershell"])


def _complete(root: Parser, arguments: argparse.Namespace) -> None:
    import shtab

    print(shtab.complete(root, arguments.shell))


def _run(parser: Parser, shared: argparse.Namespace) -> None:
    """A line that fails is reported, and the next is run. At a terminal, Ctrl-C ends only the line in hand."""
    load = flags.Loader()
    is_typed = not shared.lines and sys.stdin.isatty()
    failed = []
    for number, line in enumerate(_lines(shared.lines, is_typed), start=1):
        try:
            if line.strip() and not line.lstrip().startswith("#"):
                given = parser.parse_args(_words(line.strip()))
                if given.lines:
                    raise SettingError(f"{given.lines!r:.80} follows no flag; put a prompt after -p, in quotes")
                generate.run(parser, common.changed(common.with_others(parser, given, shared), lines=None), load)
                sys.stdout.flush()
        except SystemExit as stop:  # the parser has printed its help, or what is wrong
            failed += [number] if stop.code else []
        except (SdrtError, OSError) as error:
            print(f"sdrt: error: line {number}: {error}", file=sys.stderr)
            failed.append(number)
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print("sdrt: interrupted", file=sys.stderr)
    if failed and not is_typed:
        raise SdrtError(f"these lines failed, as printed above: {', '.join(map(str, failed))}")


def _lines(file: str | None, is_typed: bool) -> Iterator[str]:
    from sdrt.batch.text import read_text

    if file:
        yield from read_text(Path(file).expanduser(), None).split("\n")
    elif not is_typed:
        yield from sys.stdin
    else:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # which gives `input` a history
        with contextlib.suppress(EOFError):
            while (line := input("sdrt> ")).strip() not in ("exit", "quit"):
                yield line


def _words(line: str) -> list[str]:
    """A line that starts with neither a flag nor the command's own name is a prompt."""
    command = line.removeprefix("sdrt ").removeprefix("generate ") if line.startswith("sdrt ") else line
    if not command.startswith("-"):
        return [f"--prompt={line}"]
    try:
        return shlex.split(command)
    except ValueError as error:
        raise SettingError(f"{error}. Quote as in a shell.") from None
