"""A request's picture and mask at the size of its result, and pasting the result back into the picture."""

import functools
import hashlib
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sdrt.declarations.pictures import PictureSource
from sdrt.errors import SettingError
from sdrt.pictures.reading import fitted, read_mask, read_picture

Size: TypeAlias = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Inputs:
    """The picture to start from and its mask. Both have the size of the result."""

    picture: Image.Image
    mask: Image.Image | None  # 255 where to paint, 0 where to keep, and greys to blend
    own_size: Size  # the picture's, before it was fitted

    def pixels(self, size: Size) -> NDArray[Any]:
        """The picture as (3, height, width), from -1 to 1, with its edges repeated to fill `size`."""
        return _padded(fitted(self.picture, *self.picture.size), size)

    def painted(self, size: Size) -> NDArray[np.bool_] | None:
        """Where the mask is not black, as (height, width), with its edges repeated to fill `size`."""
        return None if self.mask is None else _padded(np.asarray(self.mask) > 0, size)

    def paste_back(self, made: Image.Image) -> Image.Image:
        """Keep what was `made` inside the mask, and the input's own pixels outside it."""
        if self.mask is None:
            return made
        return Image.composite(made.crop((0, 0, *self.mask.size)), self.picture.convert(made.mode), self.mask)

    @functools.cached_property
    def digests(self) -> list[str]:
        """The SHA-256 of the picture's pixels, and of the mask's if there is one."""
        contents = [self.pixels(self.picture.size).tobytes()]
        if self.mask:
            contents.append(self.mask.tobytes())
        return [hashlib.sha256(content).hexdigest() for content in contents]


def read_inputs(init_img: PictureSource, mask: PictureSource | None, size_for: Callable[[Size], Size]) -> Inputs:
    """Read a picture and its mask, and fit both to the size that `size_for` gives for the picture's own."""
    picture = read_picture(init_img, "white")
    own_size = picture.size
    size = size_for(own_size)
    picture = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    picture.info = {}  # the input's tags must not pass into the result
    if mask is None:
        return Inputs(picture, None, own_size)
    grey = read_mask(mask)
    check_proportions(grey.size, own_size)
    # A box filter keeps thin strokes, and does not ring into what is to be kept.
    return Inputs(picture, ImageOps.fit(grey, size, Image.Resampling.BOX), own_size)


class InputCache:
    """Remembers the inputs that were read from files, for as long as those files do not change."""

    def __init__(self, spare_pixels: int) -> None:
        """It keeps the latest inputs, and earlier ones while all have no more than `spare_pixels` together."""
        self._spare_pixels = spare_pixels
        self._kept: dict[Hashable, Inputs] = {}

    def get(self, sources: list[PictureSource], variant: Hashable, read: Callable[[], Inputs]) -> Inputs:
        """What `read` gives for these `sources`. `variant` is whatever else decides its result."""
        versions = tuple(_file_version(source) for source in sources)
        if None in versions:
            return read()
        key = versions, variant
        if inputs := self._kept.get(key):
            return inputs
        inputs = read()
        kept = {**self._kept, key: inputs}  # a copy, since threads may share the cache
        while len(kept) > 1 and sum(x.picture.width * x.picture.height for x in kept.values()) > self._spare_pixels:
            del kept[next(iter(kept))]
        self._kept = kept
        return inputs


def _file_version(source: PictureSource) -> Hashable | None:
    """What tells this state of a file from any other. None if the source is not a file."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(source)):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_proportions(mask: Size, picture: Size) -> None:
    """Raise unless the smaller of the two sizes is the larger one scaled down, to within a pixel."""
    small, large = sorted([mask, picture], key=max)
    scale = max(small) / max(large)
    if any(abs(side - scale * other) >= 1 for side, other in zip(small, large, strict=True)):
        raise SettingError(
            f"the mask is {mask[0]}x{mask[1]} and the picture is {picture[0]}x{picture[1]}, which is another shape. "
            "Give a mask of the picture's size."
        )


def _padded(values: NDArray[Any], size: Size) -> NDArray[Any]:
    width, height = size
    leading = [(0, 0)] * (values.ndim - 2)
    return np.pad(values, [*leading, (0, height - values.shape[-2]), (0, width - values.shape[-1])], "edge")
