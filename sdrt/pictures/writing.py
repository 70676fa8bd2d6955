"""Naming and saving pictures and videos."""

import contextlib
import io
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from PIL import Image

from sdrt.atomic import Output, default_output, numbered
from sdrt.errors import SdrtError, SettingError
from sdrt.pictures.metadata import save_options
from sdrt.pictures.reading import opaque
from sdrt.pictures.video import VIDEO_FORMATS, Video, encoded_video, require_encoder

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
ALL_FORMATS = FORMATS | VIDEO_FORMATS
_QUALITY = 95
_PNG_LEVEL = 3  # zlib's usual 6 takes over twice as long, for a photograph at most a tenth smaller
_WEBP_SIDE = 16383
_JPEG_EXIF_LIMIT = 65533
_COUNTER = re.compile(r"%(0\d)?d")


def picture_output(
    pattern: str | None, count: int, first: int = 0, usual: str = ".png", formats: Mapping[str, str] = FORMATS
) -> Output:
    """Where `-o pattern` puts `count` pictures. Only the plain name of a single picture replaces a file.

    `%03d` in the pattern counts from `first`. Without it, several pictures get `_0`, `_1` and so on.
    With no pattern, they have the `usual` suffix.
    """
    if pattern is None:
        return default_output(f"output{usual}") if count == 1 else Output(numbered(Path(f"output{usual}"), first))
    path = Path(os.path.expanduser(pattern))
    format_of(path, formats)
    if counter := _COUNTER.search(pattern):
        before = os.path.expanduser(pattern[: counter.start()])
        after = pattern[counter.end() :]
        return Output(Path(before + counter[0] % number + after) for number in itertools.count(first))
    return Output(path if count == 1 else numbered(path, first))


def has_counter(pattern: str) -> bool:
    return bool(_COUNTER.search(pattern))


def save(
    picture: Image.Image | Video,
    path: str | os.PathLike[str] | IO[bytes],
    metadata: bool = True,
    *,
    format: str | None = None,
) -> None:
    """Write a PNG, JPEG or WebP file, with the settings of a generated picture inside it.

    A video becomes MP4, WebM, animated WebP or GIF, or else numbered pictures, as in frame-%03d.png.
    A path is written atomically, in the format of its suffix. A binary file object gets `format`,
    or else that of its name's suffix, or else PNG for a picture and WebP for a video.
    """
    is_video = isinstance(picture, Video)
    formats = ALL_FORMATS if is_video else FORMATS
    kind = format and formats.get(f".{format}".lower())
    if format and not kind:
        raise SettingError(f"format must be {_in_words(formats)}; got {format!r:.80}")
    if isinstance(path, str | os.PathLike):
        output = Output(Path(os.path.expanduser(path)))
        if kind and kind != format_of(output.path, formats):
            raise SettingError(f"{output.path.name} is no name for a {kind} file; change its suffix")
        if isinstance(picture, Video) and is_for_frames(output.path):
            output = picture_output(os.fspath(path), len(picture))
        save_to(picture, output, metadata)
    elif isinstance(path, io.TextIOBase) or not hasattr(path, "write"):
        raise SettingError(f"a picture is saved to a path, or to a file that is open for bytes; got {path!r:.80}")
    else:
        suffix = os.path.splitext(str(getattr(path, "name", "")))[1]
        path.write(encoded(picture, kind or formats.get(suffix.lower(), "WEBP" if is_video else "PNG"), metadata))


def is_for_frames(path: Path) -> bool:
    """Whether a video that is written to this name becomes a picture for each frame."""
    return format_of(path, ALL_FORMATS) not in VIDEO_FORMATS.values()


def save_to(picture: Image.Image | Video, output: Output, metadata: bool = True, quality: int | None = None) -> None:
    """Write the next picture or video of an output."""
    if isinstance(picture, Video) and is_for_frames(output.path):
        for number in range(len(picture)):
            save_to(picture.still(number), output, metadata, quality)
        return
    kind = format_of(output.path, ALL_FORMATS if isinstance(picture, Video) else FORMATS)
    content = encoded(picture, kind, metadata, quality)
    with output.written() as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def keeping_frames(made: object, path: Path, metadata: bool = True) -> Iterator[None]:
    """If a video cannot be written to `path`, save its frames in a new folder: beside that, or else a temporary one."""
    try:
        yield
    except SdrtError as error:
        if not isinstance(made, Video):
            raise
        for parent in (path.parent, None):
            try:
                folder = tempfile.mkdtemp(prefix="frames-", dir=parent)
                save_to(made, Output(Path(folder, f"{number:04}.png") for number in itertools.count()), metadata)
            except (OSError, SdrtError):
                continue
            raise SdrtError(f"{str(error).rstrip('.')}. Its frames are kept in {folder}.") from None
        raise


def check_format(kind: str, frames: int) -> None:
    """Raise unless one file of this kind can be written with so many frames. A picture has none."""
    formats = VIDEO_FORMATS if frames > 1 else ALL_FORMATS if frames else FORMATS
    if kind not in formats.values():
        raise SettingError(f"{'a video' if frames else 'a picture'} is written as {_in_words(formats)}, not as {kind}")
    require_encoder(kind)


def encoded(picture: Image.Image | Video, kind: str, metadata: bool = True, quality: int | None = None) -> bytes:
    """`quality`, up to 100, is that of a JPEG, WebP, MP4 or WebM file."""
    if isinstance(picture, Video):
        check_format(kind, len(picture))
        if kind in VIDEO_FORMATS.values():
            return encoded_video(picture, kind, metadata, _QUALITY if quality is None else quality)
        picture = picture.still(0)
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


def format_of(path: Path, formats: Mapping[str, str] = FORMATS) -> str:
    if path.suffix.lower() not in formats:
        raise SettingError(f"the output {str(path)!r} must end in one of {', '.join(formats)}")
    return formats[path.suffix.lower()]


def _in_words(formats: Mapping[str, str]) -> str:
    *others, last = dict.fromkeys(map(str.lower, formats.values()))
    return f"{', '.join(others)} or {last}"
