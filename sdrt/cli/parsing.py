"""An argument parser whose errors name the flag that was meant."""

import argparse
from typing import Any

from sdrt.declarations import spellings


class Parser(argparse.ArgumentParser):
    """Its subcommands are of this class too, so each compares an unknown flag with its own."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments, unknown = super().parse_known_args(args, namespace)
        # --image is stable-diffusion.cpp's flag for reading a record, and never what a slip means.
        known = [flag for flag in self._option_string_actions if flag.startswith("--") and flag != "--image"]
        for word in unknown:
            flag = word.partition("=")[0]
            if flag.startswith("--") and (advice := spellings.advice(flag, known)):
                self.exit(2, f"sdrt: error: there is no flag {flag!r:.80}. {advice}\n")
        return arguments, unknown
