"""The docs' tables of settings. Run this file to write them again from the declarations."""

import re
from pathlib import Path

from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import GROUPS

DOCS = Path(__file__).parents[1] / "docs"
PAGES = {  # by group, with the pictures that each page's table also has
    "basic": ("generating.md", ["init_img", "mask", "ref_images"]),
    "sampling": ("sampling.md", []),
    "upscaling": ("upscaling.md", []),
    "inpainting": ("input-pictures.md", []),
    "control": ("control.md", ["control_image", "ip_adapter_image"]),
    "faces": ("faces.md", ["pm_id_images"]),
    "video": ("video.md", ["end_img"]),
}
HEADER = "| Flag | In Python | Default | Meaning |\n|---|---|---|---|\n"


def row(declared):
    meaning = re.sub(r"(\S*[<(]\w+:\S+)", r"`\1`", declared.help[0].upper() + declared.help[1:])
    if declared.choices:
        meaning += ": " + ", ".join(f"`{choice}`" for choice in declared.choices)
    elif declared.limits and not declared.name.endswith("seed"):
        meaning += ". From {:,} to {:,}".format(*declared.limits)
    flags = ", ".join(f"`{flag}`" for flag in declared.flags)
    return f"| {flags} | `{declared.name}` | {declared.default_text} | {meaning} |\n".replace("|  |", "| |")


def pages_as_declared():
    assert PAGES.keys() == GROUPS.keys() and {name for _, names in PAGES.values() for name in names} == PICTURES.keys()
    for group, (name, pictures) in PAGES.items():
        table = HEADER + "".join(map(row, [*GROUPS[group].values(), *map(PICTURES.get, pictures)]))
        before, header, after = (DOCS / name).read_text("utf-8").partition(HEADER)
        assert header
        yield DOCS / name, before + table + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    for page, text in pages_as_declared():
        page.write_text(text, "utf-8")
