"""Naming, arranging and saving pictures."""

import io
import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from sdrt.atomic import written_atomically
from sdrt.errors import SettingError
from sdrt.pictures.metadata import save_options

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_JPEG_EXIF_LIMIT = 65533
_COUNTER = re.compile(r"%(0\d)?d")


def output_paths(pattern: str, count: int) -> list[Path]:
    """`%03d` in the pattern counts from 0. Without it, several pictures get `_0`, `_1` and so on."""
    _format_of(path := Path(pattern).expanduser())
    if found := _COUNTER.search(text := str(path)):
        return [Path(text[: found.start()] + found[0] % i + text[found.end() :]) for i in range(count)]
    return [path] if count == 1 else [path.with_stem(f"{path.stem}_{i}") for i in range(count)]


def save(picture: Image.Image, path: str | os.PathLike[str], metadata: bool = True) -> None:
    """Write a PNG, JPEG or WebP file atomically, with the settings of a generated picture inside it."""
    content = encoded(picture, _format_of(Path(path)), metadata)
    with written_atomically(Path(path)) as partial:
        partial.write_bytes(content)


def encoded(picture: Image.Image, kind: str, metadata: bool = True) -> bytes:
    options = save_options(picture, kind) if metadata else {}
    if kind == "JPEG" and len(options.get("exif", "")) > _JPEG_EXIF_LIMIT:
        logging.getLogger("sdrt").warning("the prompt is too long to record in a JPEG; a PNG would keep it")
        options = {}
    (picture.convert("RGB") if kind == "JPEG" else picture).save(file := io.BytesIO(), kind, quality=95, **options)
    return file.getvalue()


def _format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise SettingError(f"the output {str(path)!r} must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """The pictures in rows, about twice as wide as high."""
    rows = max(1, math.isqrt(len(pictures) // 2))
    columns, (width, height) = math.ceil(len(pictures) / rows), pictures[0].size
    result = Image.new(pictures[0].mode, (columns * width, rows * height))
    for i, picture in enumerate(pictures):
        result.paste(picture, (i % columns * width, i // columns * height))
    return result
