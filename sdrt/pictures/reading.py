"""Input pictures, made upright, opaque and 8-bit."""

import os
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sdrt.errors import SdrtError

PictureSource: TypeAlias = "str | os.PathLike[str] | Image.Image"


def open_picture(source: PictureSource) -> Image.Image:
    try:
        if isinstance(source, Image.Image):
            source.load()
            return source
        with Image.open(os.path.expanduser(source)) as picture:
            picture.load()
            return picture
    except (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        name = "given" if isinstance(source, Image.Image) else source
        raise SdrtError(f"cannot read the picture {name}: {cause}. Give a PNG, JPEG or WebP file.") from None


def read_picture(source: PictureSource, background: str) -> Image.Image:
    """In RGB, with whatever is transparent laid over `background`."""
    picture = ImageOps.exif_transpose(open_picture(source))
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
        picture = Image.fromarray(np.round(np.clip(np.asarray(picture) / 257, 0, 255)).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture.convert("RGBA")).convert("RGB")


def fitted(picture: Image.Image, width: int, height: int) -> NDArray[Any]:
    """Cropped about its centre to the shape wanted, and resized: (3, height, width), from -1 to 1."""
    resized = ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)
    return np.asarray(resized, np.float32).transpose(2, 0, 1) / 127.5 - 1
