"""Reading a picture or a mask as it looks in a viewer: upright, in sRGB, opaque and 8-bit."""

import contextlib
import io
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps

from sdrt.declarations.pictures import PictureSource
from sdrt.errors import SdrtError
from sdrt.pictures.arrays import from_users_array, to_pixels

MAX_INPUT_PIXELS = 8192 * 8192  # as many as the largest picture that sdrt makes

_STRIP_PIXELS = 1 << 20  # converted at a time, so that a large picture is not held in several forms at once
_TURN_UPRIGHT = {  # for each of EXIF's orientations
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def open_picture(source: PictureSource) -> Image.Image:
    """Decode a picture as it is stored. One over the limit is refused from its header."""
    name = f"{source!s:.500}" if isinstance(source, str | os.PathLike) else "given"
    too_large = f"the picture {name} has over {MAX_INPUT_PIXELS:,} pixels, which is the limit. Make it smaller."
    try:
        with _without_pillows_warnings(), _opened(source) as picture:
            if picture.width * picture.height > MAX_INPUT_PIXELS:
                raise Image.DecompressionBombError
            if not picture.width * picture.height:
                raise ValueError("it has no pixels")
            picture.load()
            return picture
    except Image.DecompressionBombError:
        raise SdrtError(too_large) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = getattr(error, "strerror", None) or re.sub(r" <.*>$", "", str(error))  # a file object's address
        remedy = "" if isinstance(source, np.ndarray) else " Give a PNG, JPEG or WebP file."
        raise SdrtError(f"cannot read the picture {name}: {cause!s:.500}.{remedy}") from None


def read_picture(source: PictureSource, background: str | None) -> Image.Image:
    """Read a picture in sRGB, with whatever is transparent laid over `background`. Without one, it is RGBA."""
    picture = open_picture(source)
    to_srgb = _srgb_transform(picture)
    turn = _upright_turn(picture)
    if background is None:
        picture = _by_strips(picture, "RGBA", lambda strip: _in_srgb(strip, to_srgb))
    elif to_srgb or picture.mode != "RGB" or picture.has_transparency_data:
        picture = _by_strips(picture, "RGB", lambda strip: opaque(_in_srgb(strip, to_srgb), background))
    return picture if turn is None else picture.transpose(turn)


def read_mask(source: PictureSource) -> Image.Image:
    """Read a mask as grey: 255 where to paint. Transparent counts as black, and a colour as its brightest channel."""

    def brightness(strip: Image.Image) -> Image.Image:
        red, green, blue = opaque(strip, "black").split()
        return ImageChops.lighter(ImageChops.lighter(red, green), blue)

    return _upright_grey(open_picture(source), brightness)


def transparent_area(source: PictureSource) -> Image.Image | None:
    """Make a mask of a picture's fully transparent pixels. None if it has none."""

    def transparent(strip: Image.Image) -> Image.Image:
        return strip.convert("RGBA").getchannel("A").point([255] + [0] * 255)

    picture = open_picture(source)
    if not picture.has_transparency_data:
        return None
    mask = _upright_grey(picture, transparent)
    return mask if mask.getbbox() else None


def exif_value(picture: Image.Image, tag: int, directory: int | None = None) -> Any:
    """Look up an EXIF tag, at the top or in a `directory`. None if it is absent or the EXIF is damaged."""
    with _without_pillows_warnings(), contextlib.suppress(Exception):
        exif = picture.getexif()
        return (exif.get_ifd(directory) if directory else exif).get(tag)
    return None


def fitted(picture: Image.Image, width: int, height: int) -> NDArray[Any]:
    """Crop an RGB picture about its centre and resize it. The result is (3, height, width), from -1 to 1."""
    return to_pixels(ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS))


def _opened(source: PictureSource) -> contextlib.AbstractContextManager[Image.Image]:
    """Read the header. Only a file that is opened here is closed afterwards."""
    if isinstance(source, Image.Image):
        return contextlib.nullcontext(source)
    if isinstance(source, np.ndarray):
        return from_users_array(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return Image.open(io.BytesIO(source))
    return Image.open(os.path.expanduser(source) if isinstance(source, str | os.PathLike) else source)


@contextlib.contextmanager
def _without_pillows_warnings() -> Iterator[None]:
    """They are about sizes that sdrt refuses itself, and damaged tags that it does without."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _upright_turn(picture: Image.Image) -> Image.Transpose | None:
    orientation = exif_value(picture, ExifTags.Base.Orientation)
    return _TURN_UPRIGHT.get(orientation) if isinstance(orientation, int) else None


def _upright_grey(picture: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    grey = _by_strips(picture, "L", convert)
    turn = _upright_turn(picture)
    return grey if turn is None else grey.transpose(turn)


def _by_strips(picture: Image.Image, mode: str, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    """Make a new picture of this `mode`, by converting a few rows of 8-bit pixels at a time."""
    result = Image.new(mode, picture.size)
    white = _deep_white(picture)
    rows = max(1, _STRIP_PIXELS // picture.width)
    for top in range(0, picture.height, rows):
        strip = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        result.paste(convert(_eight_bit(strip, white) if white else strip), (0, top))
    return result


def _deep_white(picture: Image.Image) -> int | None:
    """The value of white in grey of more than 8 bits. For 32 bits, which have no fixed scale, the least that fits."""
    if picture.mode.startswith("I;16"):
        return 65535
    if picture.mode not in ("I", "F"):
        return None
    brightest = cast(float, picture.getextrema()[1])
    return next((white for white in (1, 255) if brightest < white + 1), 65535)


def _eight_bit(picture: Image.Image, white: int) -> Image.Image:
    """Scale deep grey, which Pillow would clip, and keep its transparency."""
    values = np.asarray(picture)
    grey = np.round(np.clip(np.nan_to_num(values) / white, 0, 1) * 255).astype(np.uint8)
    alpha = np.where(values == picture.info.get("transparency"), 0, 255).astype(np.uint8)
    return Image.fromarray(np.stack([grey, alpha], -1))


def opaque(picture: Image.Image, background: str) -> Image.Image:
    """Lay a picture over a colour, giving RGB."""
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture.convert("RGBA")).convert("RGB")


def _in_srgb(picture: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None) -> Image.Image:
    colours = picture.convert("RGBA")
    if to_srgb:
        alpha = colours.getchannel("A")
        stored = picture if picture.mode == to_srgb.input_mode else colours.convert(to_srgb.input_mode)
        colours = to_srgb.apply(stored)
        colours.putalpha(alpha)
    return colours


def _srgb_transform(picture: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from the picture's ICC profile to sRGB. None if its colours are to be taken as they are."""
    if not (content := picture.info.get("icc_profile")):
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        mode = _PROFILE_MODES.get(profile.profile.xcolor_space)
        if mode is None or (mode == "CMYK") != (picture.mode == "CMYK"):  # left over from before a conversion
            return None
        if mode == "L" and Image.getmodebase(picture.mode) != "L":
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        logging.getLogger("sdrt").warning("the picture's colour profile is damaged, so its colours are taken as sRGB")
        return None
    return None if mode == "RGB" and _only_rounds(transform) else transform


def _only_rounds(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether it moves no colour by more than one level, as between two makers' sRGB profiles."""
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    moved = np.asarray(transform.apply(Image.fromarray(colours)), int) - colours
    return bool(np.abs(moved).max() <= 1)
