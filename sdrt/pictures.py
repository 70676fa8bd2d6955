"""Naming, arranging and saving pictures."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from sdrt.atomic import written_atomically
from sdrt.errors import SettingError

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_COUNTER = re.compile(r"%(0\d)?d")


def output_paths(pattern: str, count: int) -> list[Path]:
    """`%03d` in the pattern counts from 0. Without it, several pictures get `_0`, `_1` and so on."""
    path = Path(pattern).expanduser()
    if path.suffix.lower() not in _FORMATS:
        raise SettingError(f"the output {pattern!r} must end in one of {', '.join(_FORMATS)}")
    if found := _COUNTER.search(text := str(path)):
        return [Path(text[: found.start()] + found[0] % i + text[found.end() :]) for i in range(count)]
    return [path] if count == 1 else [path.with_stem(f"{path.stem}_{i}") for i in range(count)]


def save(picture: Image.Image, path: Path) -> None:
    kind = _FORMATS[path.suffix.lower()]
    with written_atomically(path) as partial:
        (picture.convert("RGB") if kind == "JPEG" else picture).save(partial, kind, quality=95)


def sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """The pictures in rows, about twice as wide as high."""
    rows = max(1, math.isqrt(len(pictures) // 2))
    columns, (width, height) = math.ceil(len(pictures) / rows), pictures[0].size
    result = Image.new(pictures[0].mode, (columns * width, rows * height))
    for i, picture in enumerate(pictures):
        result.paste(picture, (i % columns * width, i // columns * height))
    return result
