"""How a picture was made, kept inside it. docs/generating.md gives the format."""

import json
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

import sdrt
from sdrt.errors import SdrtError
from sdrt.pictures.a1111 import parameters_text, parse_parameters
from sdrt.pictures.reading import exif_value

VERSION = 1
_UNICODE = b"UNICODE\0"


def record(picture: Image.Image, name: str, arguments: Mapping[str, Any]) -> None:
    """`arguments` are those of `sdrt.load` and of `generate` that make this picture again, without paths."""
    picture.info["seed"] = arguments["seed"]
    picture.info["parameters"] = parameters_text(arguments, name, sdrt.__version__).encode(errors="replace").decode()
    picture.info["sdrt"] = json.dumps({"version": VERSION, "arguments": arguments})


def save_options(picture: Image.Image, kind: str) -> dict[str, Any]:
    """What makes Pillow write the record."""
    if "sdrt" not in picture.info:
        return {}
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()  # which uses iTXt for whatever is not Latin-1
        for key in ("parameters", "sdrt"):
            chunks.add_text(key, picture.info[key])
        return {"pnginfo": chunks}
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = picture.info["sdrt"]
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = _UNICODE + picture.info["parameters"].encode(
        "utf-16-be"
    )
    return {"exif": exif.tobytes()}


def recorded_arguments(picture: Image.Image) -> dict[str, Any]:
    """From our own record, or else from another tool's text. Empty if there is neither."""
    try:
        ours = json.loads(picture.info.get("sdrt") or exif_value(picture, ExifTags.Base.ImageDescription))
        version, arguments = ours["version"], dict(ours["arguments"])
    except (KeyError, RecursionError, TypeError, ValueError):
        text = picture.info.get("parameters") or exif_value(picture, ExifTags.Base.UserComment, ExifTags.IFD.Exif)
        return parse_parameters(_decoded(text)) if text and isinstance(text, str | bytes) else {}
    if version != VERSION:
        raise SdrtError(f"the picture's record has version {version!r}, and this sdrt reads {VERSION}. Upgrade sdrt.")
    return arguments


def _decoded(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return text[8:].decode("utf-16-be" if text.startswith(_UNICODE) else "utf-8", errors="replace")
    try:
        return text.encode("latin-1").decode()  # stable-diffusion.cpp puts UTF-8 in a Latin-1 chunk
    except UnicodeError:
        return text
