"""Naming and saving pictures."""

import io
import itertools
import logging
import os
import re
from pathlib import Path
from typing import IO

from PIL import Image

from sdrt.atomic import Output, default_output, numbered
from sdrt.errors import SettingError
from sdrt.pictures.metadata import save_options
from sdrt.pictures.reading import opaque

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_DEFAULT_NAME = "output.png"
_QUALITY = 95
_PNG_LEVEL = 3  # zlib's usual 6 takes over twice as long, for a photograph at most a tenth smaller
_WEBP_SIDE = 16383
_JPEG_EXIF_LIMIT = 65533
_COUNTER = re.compile(r"%(0\d)?d")


def picture_output(pattern: str | None, count: int, first: int = 0) -> Output:
    """Where `-o pattern` puts `count` pictures. Only the plain name of a single picture replaces a file.

    `%03d` in the pattern counts from `first`. Without it, several pictures get `_0`, `_1` and so on.
    """
    if pattern is None:
        return default_output(_DEFAULT_NAME) if count == 1 else Output(numbered(Path(_DEFAULT_NAME), first))
    path = Path(os.path.expanduser(pattern))
    _format_of(path)
    if counter := _COUNTER.search(pattern):
        before = os.path.expanduser(pattern[: counter.start()])
        after = pattern[counter.end() :]
        return Output(Path(before + counter[0] % number + after) for number in itertools.count(first))
    return Output(path if count == 1 else numbered(path, first))


def has_counter(pattern: str) -> bool:
    return bool(_COUNTER.search(pattern))


def save(
    picture: Image.Image, path: str | os.PathLike[str] | IO[bytes], metadata: bool = True, *, format: str | None = None
) -> None:
    """Write a PNG, JPEG or WebP file, with the settings of a generated picture inside it.

    A path is written atomically, in the format of its suffix. A binary file object gets `format`,
    or else that of its name's suffix, or else PNG.
    """
    kind = format and FORMATS.get(f".{format}".lower())
    if format and not kind:
        raise SettingError(f"format must be png, jpeg or webp; got {format!r:.80}")
    if isinstance(path, str | os.PathLike):
        output = Output(Path(os.path.expanduser(path)))
        if kind and kind != _format_of(output.path):
            raise SettingError(f"{output.path.name} is no name for a {kind} file; change its suffix")
        save_to(picture, output, metadata)
    elif isinstance(path, io.TextIOBase) or not hasattr(path, "write"):
        raise SettingError(f"a picture is saved to a path, or to a file that is open for bytes; got {path!r:.80}")
    else:
        suffix = os.path.splitext(str(getattr(path, "name", "")))[1]
        path.write(encoded(picture, kind or FORMATS.get(suffix.lower(), "PNG"), metadata))


def save_to(picture: Image.Image, output: Output, metadata: bool = True, quality: int | None = None) -> None:
    """Write the next picture of an output."""
    content = encoded(picture, _format_of(output.path), metadata, quality)
    with output.written() as partial:
        partial.write_bytes(content)


def encoded(picture: Image.Image, kind: str, metadata: bool = True, quality: int | None = None) -> bytes:
    """`quality`, up to 100, is that of a JPEG or WebP file."""
    options = save_options(picture, kind) if metadata else {}
    if kind == "JPEG" and len(options.get("exif", "")) > _JPEG_EXIF_LIMIT:
        logging.getLogger("sdrt").warning("the prompt is too long to record in a JPEG; a PNG would keep it")
        options = {}
    if kind == "WEBP" and max(picture.size) > _WEBP_SIDE:
        raise SettingError(f"WebP holds up to {_WEBP_SIDE:,} pixels a side; save this picture as PNG")
    options["quality"] = _QUALITY if quality is None else quality
    options["compress_level"] = _PNG_LEVEL
    (opaque(picture, "white") if kind == "JPEG" else picture).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise SettingError(f"the output {str(path)!r} must end in one of {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]
