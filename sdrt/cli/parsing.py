"""An argument parser whose errors name the flag that was meant, and whose help comes a page at a time."""

import argparse
import shutil
import textwrap
from typing import Any

from sdrt.cli import sdcpp_flags
from sdrt.declarations import spellings


class Parser(argparse.ArgumentParser):
    """Its subcommands are of this class too, so each compares an unknown flag with its own."""

    def __init__(self, **options: Any) -> None:
        super().__init__(add_help=False, **options)
        self._pages: dict[str, Any] = {}
        self.add_argument("-h", "--help", action=_Help, nargs="?", metavar="PAGE", help="show this, or another page")

    def page(self, name: str, title: str = "") -> Any:
        """Return the group of flags that `--help name` shows. With no name, it is on the first page."""
        if name not in self._pages:
            self._pages[name] = self.add_argument_group(title or name)
        return self._pages[name] if name else self

    def page_text(self, name: str | None) -> str:
        pages = {name: group for name, group in self._pages.items() if name}
        if name == "all" or not pages:
            return self.format_help()
        formatter = argparse.HelpFormatter(self.prog, max_help_position=32)
        if name in pages:
            formatter.start_section(pages[name].title)
            formatter.add_arguments(pages[name]._group_actions)
            formatter.end_section()
            return formatter.format_help()

        paged = {action for group in pages.values() for action in group._group_actions}
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        formatter.add_arguments(action for action in self._actions if action not in paged)
        lines = [f"  --help {name:<12}{group.title}" for name, group in pages.items()]
        epilog = textwrap.fill(self.epilog or "", shutil.get_terminal_size().columns - 2, break_on_hyphens=False)
        epilog = epilog and f"\n{epilog}\n"
        return "\n".join([formatter.format_help(), "more flags:", *lines, f"  --help {'all':<12}every page", epilog])

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments, unknown = super().parse_known_args(args, namespace)
        # --image is stable-diffusion.cpp's flag for reading a record, and never what a slip means.
        known = [flag for flag in self._option_string_actions if flag.startswith("--") and flag != "--image"]
        for word in unknown:
            flag = word.partition("=")[0]
            if remedy := sdcpp_flags.MISSING.get(flag):
                self.exit(2, f"sdrt: error: sdrt lacks stable-diffusion.cpp's {flag}. {remedy}.\n")
            if flag.startswith("--") and (advice := spellings.advice(flag, known)):
                self.exit(2, f"sdrt: error: there is no flag {flag!r:.80}. {advice}\n")
        return arguments, unknown


class _Help(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, page: Any, flag: str | None = None) -> None:
        print(parser.page_text(page), end="")
        parser.exit()
