"""Between pictures and arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the number of channels
_STRIP_ROWS = 16  # that are converted together, and so stay in the processor's cache


def to_picture(pixels: NDArray[Any]) -> Image.Image:
    """Make a picture of (channels, height, width), from -1 for black to 1 for white."""
    planes = np.empty(pixels.shape, np.uint8)
    for top in range(0, pixels.shape[1], _STRIP_ROWS):
        levels = pixels[:, top : top + _STRIP_ROWS].clip(-1, 1)
        levels += 1
        levels *= 127.5
        planes[:, top : top + _STRIP_ROWS] = np.rint(levels, out=levels)
    return Image.merge(MODES[len(planes)], [Image.fromarray(plane) for plane in planes])


def to_pixels(picture: Image.Image) -> NDArray[np.float32]:
    """Undo `to_picture`."""
    return np.atleast_3d(np.asarray(picture, np.float32)).transpose(2, 0, 1) / 127.5 - 1


def from_users_array(array: NDArray[Any]) -> Image.Image:
    """Make a picture of (height, width), or (height, width, channels). Raises ValueError if it is none.

    As in diffusers, floats run from 0 to 1. Integers run to 255, or to 65,535 if they have 16 bits without a sign.
    """
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))) or array.dtype.kind not in "buif":
        raise ValueError(f"it is {array.dtype} of the shape {array.shape}, and not numbers of (height, width, 3)")

    white = 1 if array.dtype.kind in "bf" else 65535 if array.dtype == np.uint16 else 255
    levels = np.round(array.astype(np.float32) * (255 / white))
    if not ((levels >= 0) & (levels <= 255)).all():
        raise ValueError(f"an array of {array.dtype} must have values from 0 to {white}")
    return Image.fromarray(levels.astype(np.uint8))
