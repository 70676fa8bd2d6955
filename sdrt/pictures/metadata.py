"""How a picture was made, kept inside it. docs/generating.md gives the format."""

import json
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

import sdrt
from sdrt.errors import SdrtError
from sdrt.pictures import a1111
from sdrt.pictures.a1111_reading import parse_parameters
from sdrt.pictures.reading import exif_value

VERSION = 1
RECORD_KEYS = ("parameters", "sdrt")
_UNICODE = b"UNICODE\0"


def record(picture: Image.Image, name: str, arguments: Mapping[str, Any]) -> None:
    """`arguments` are those of `sdrt.load` and of `generate` that make this picture again, without paths."""
    text = a1111.parameters_text(arguments, name, sdrt.__version__)
    picture.info = {seed: arguments[seed] for seed in ("seed", "variation_seed") if seed in arguments}
    picture.info["parameters"] = text.encode(errors="replace").decode()
    picture.info["sdrt"] = json.dumps({"version": VERSION, "arguments": arguments})


def record_upscaling(picture: Image.Image, source: Image.Image, upscaler: str, repeats: int) -> None:
    """Give an enlarged picture the record of its `source`, with the upscaler. Our own has room for one upscaler."""
    step = f"{a1111.UPSCALER}: {a1111.quoted(upscaler)}, Upscale repeats: {repeats}"
    text = _parameters_of(source)
    picture.info = {"parameters": f"{text}, {step}" if text else f"{step}, Version: sdrt {sdrt.__version__}"}
    version, arguments = _own_record(source)
    if version == VERSION and "upscale_model" not in arguments:
        arguments |= {"upscale_model": upscaler, "upscale_repeats": repeats}
        picture.info["sdrt"] = json.dumps({"version": VERSION, "arguments": arguments})


def save_options(picture: Image.Image, kind: str) -> dict[str, Any]:
    """What makes Pillow write the record."""
    texts = {key: picture.info[key] for key in RECORD_KEYS if key in picture.info}
    if "parameters" not in texts:
        return {}
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()  # which uses iTXt for whatever is not Latin-1
        for key, text in texts.items():
            chunks.add_text(key, text)
        return {"pnginfo": chunks}
    if kind == "GIF":
        return {"comment": texts.get("sdrt", "")}
    exif = Image.Exif()
    if "sdrt" in texts:
        exif[ExifTags.Base.ImageDescription] = texts["sdrt"]
    comment = _UNICODE + texts["parameters"].encode("utf-16-be", errors="replace")
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
    return {"exif": exif.tobytes()}


def recorded_arguments(picture: Image.Image) -> dict[str, Any]:
    """From our own record, or else from another tool's text. Empty if there is neither."""
    version, arguments = _own_record(picture)
    if version is None:
        return parse_parameters(_parameters_of(picture))
    if version != VERSION:
        raise SdrtError(f"the picture's record has version {version!r}, and this sdrt reads {VERSION}. Upgrade sdrt.")
    return arguments


def is_from_comfyui(picture: Image.Image) -> bool:
    """ComfyUI keeps its graph in chunks of a PNG, or in the EXIF tags for a camera's maker and model."""
    texts = [
        picture.info.get("prompt"),
        *(exif_value(picture, tag) for tag in (ExifTags.Base.Make, ExifTags.Base.Model)),
    ]
    return "workflow" in picture.info or any("class_type" in str(text) for text in texts)


def _own_record(picture: Image.Image) -> tuple[Any, dict[str, Any]]:
    """Return its version, which is None if there is none, and its arguments."""
    try:
        text = picture.info.get("sdrt") or exif_value(picture, ExifTags.Base.ImageDescription)
        ours = json.loads(text or picture.info["comment"])
        return ours["version"], dict(ours["arguments"])
    except (KeyError, RecursionError, TypeError, ValueError):
        return None, {}


def _parameters_of(picture: Image.Image) -> str:
    text = picture.info.get("parameters") or exif_value(picture, ExifTags.Base.UserComment, ExifTags.IFD.Exif)
    return _decoded(text) if isinstance(text, str | bytes) else ""


def _decoded(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return text[8:].decode("utf-16-be" if text.startswith(_UNICODE) else "utf-8", errors="replace")
    try:
        return text.encode("latin-1").decode()  # stable-diffusion.cpp puts UTF-8 in a Latin-1 chunk
    except UnicodeError:
        return text
