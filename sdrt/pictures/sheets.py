"""Several pictures as one."""

import math
import textwrap
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

_LEAST_CELL = 96  # pixels, to leave room for a label
_GAP = 4


def sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """The pictures in rows, about twice as wide as high."""
    rows = max(1, math.isqrt(len(pictures) // 2))
    columns = math.ceil(len(pictures) / rows)
    width, height = pictures[0].size
    result = Image.new(pictures[0].mode, (columns * width, rows * height))
    for i, picture in enumerate(pictures):
        result.paste(picture, (i % columns * width, i // columns * height))
    return result


def labelled_sheet(
    pictures: Mapping[tuple[int, ...], Image.Image], columns: Sequence[str], rows: Sequence[str] = ()
) -> Image.Image:
    """Lay pictures out by their column and any row, under those labels. The sheet has the first one's record."""
    width = max(_LEAST_CELL, *(picture.width for picture in pictures.values())) + _GAP
    height = max(picture.height for picture in pictures.values()) + _GAP
    size = max(width // 24, 11)
    font = ImageFont.load_default(size)
    line = size + _GAP

    def wrapped(label: str) -> list[str]:
        return textwrap.wrap(label, int(width / size * 1.7), max_lines=4, placeholder="...")

    top = line * max(len(wrapped(label)) for label in columns) + _GAP
    row_label = line * max(len(wrapped(label)) for label in rows) if rows else 0
    result = Image.new("RGB", (width * len(columns), top + (row_label + height) * max(len(rows), 1)), "white")
    pen = ImageDraw.Draw(result)
    for number, label in enumerate(columns):
        pen.multiline_text((number * width, _GAP), "\n".join(wrapped(label)), "black", font, spacing=_GAP)
    for number, label in enumerate(rows):
        pen.multiline_text(
            (0, top + number * (row_label + height)), "\n".join(wrapped(label)), "black", font, spacing=_GAP
        )
    for (column, *row), picture in pictures.items():
        corner = column * width, top + sum(row) * (row_label + height) + row_label
        result.paste(picture, corner, picture if picture.mode == "RGBA" else None)
    result.info = dict(next(iter(pictures.values())).info)
    return result
