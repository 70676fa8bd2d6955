"""The table of settings in docs/generating.md. Run this file to write it again from the declarations."""

import re
from pathlib import Path

from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS

PAGE = Path(__file__).parents[1] / "docs/generating.md"
HEADER = "| Flag | In Python | Default | Meaning |\n|---|---|---|---|\n"


def row(declared):
    meaning = re.sub(r"(\S*[<(]\w+:\S+)", r"`\1`", declared.help[0].upper() + declared.help[1:])
    if declared.choices:
        meaning += ": " + ", ".join(f"`{choice}`" for choice in declared.choices)
    elif declared.limits and declared.name != "seed":
        meaning += ". From {:,} to {:,}".format(*declared.limits)
    flags = ", ".join(f"`{flag}`" for flag in declared.flags)
    return f"| {flags} | `{declared.name}` | {declared.default_text} | {meaning} |\n".replace("|  |", "| |")


def page_as_declared():
    table = HEADER + "".join(map(row, (SETTINGS | PICTURES).values()))
    text, count = re.subn(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table, PAGE.read_text("utf-8"))
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(page_as_declared(), "utf-8")
