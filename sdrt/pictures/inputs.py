"""A request's picture and mask at the size of its result, and pasting the result back into the picture."""

import math
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sdrt.declarations.pictures import PictureSource
from sdrt.errors import SettingError
from sdrt.pictures import masks
from sdrt.pictures.arrays import to_pixels
from sdrt.pictures.masks import Box, MaskOptions
from sdrt.pictures.reading import read_mask, read_picture

Size: TypeAlias = tuple[int, int]  # width and height


class Canvas(NamedTuple):
    """What a result is pasted into."""

    picture: Image.Image
    mask: Image.Image
    box: Box  # that the result covers


@dataclass(frozen=True)
class Inputs:
    """The picture to start from and its mask, at the size that is painted."""

    picture: Image.Image
    mask: Image.Image | None  # 255 where to paint, 0 where to keep, and greys to blend
    own_size: Size | None  # the picture's before it was fitted, which is the default size; None if it is cropped
    canvas: Canvas | None = None

    @property
    def result_size(self) -> Size:
        return (self.canvas or self).picture.size

    def pixels(self, size: Size) -> NDArray[Any]:
        """The picture as (3, height, width), from -1 to 1, with its edges repeated to fill `size`."""
        return padded(to_pixels(self.picture), size)

    def painted(self, size: Size) -> NDArray[np.bool_] | None:
        """Where the mask is not black, as (height, width), with its edges repeated to fill `size`."""
        return None if self.mask is None else padded(np.asarray(self.mask) > 0, size)

    def aligned(self, other: Image.Image) -> Image.Image:
        """Crop and resize another picture of the whole scene as this one was."""
        whole = ImageOps.fit(other, self.result_size, Image.Resampling.LANCZOS)
        return whole.crop(self.canvas.box).resize(self.picture.size, Image.Resampling.LANCZOS) if self.canvas else whole

    def paste_back(self, made: Image.Image) -> Image.Image:
        """Keep what was `made` inside the mask, and the input's own pixels outside it."""
        if self.canvas is None:
            return made
        mask = self.canvas.mask.crop(self.canvas.box)
        result = self.canvas.picture.convert(made.mode)
        made = made.crop((0, 0, *self.picture.size)).resize(mask.size, Image.Resampling.LANCZOS)
        result.paste(made, self.canvas.box, mask)
        result.info = {}  # the input's tags must not pass into the result
        return result


def read_inputs(
    init_img: PictureSource, mask: PictureSource | None, options: MaskOptions, size_for: Callable[[Size | None], Size]
) -> Inputs:
    """Read a picture and its mask, and bring both to the size that `size_for` gives for the picture's own."""
    picture = read_picture(init_img, "white")
    if mask is None and not any(options.margins):
        return Inputs(ImageOps.fit(picture, size_for(picture.size), Image.Resampling.LANCZOS), None, picture.size)
    given = None if mask is None else read_mask(mask)
    if given:
        check_proportions(given.size, picture.size)
    picture, grey = masks.prepared(picture, given, options)

    # A box filter keeps a mask's thin strokes, and does not ring into what is to be kept.
    own_size = picture.size if options.padding is None else None
    size = size_for(own_size)
    if options.padding is None:
        picture = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
        grey = ImageOps.fit(grey, size, Image.Resampling.BOX)
        canvas = Canvas(picture, grey, (0, 0, *size))
    else:
        canvas = Canvas(picture, grey, masks.box_around(grey, options.padding, size))
        picture = picture.crop(canvas.box).resize(size, Image.Resampling.LANCZOS)
        grey = grey.crop(canvas.box).resize(size, Image.Resampling.BOX)
    return Inputs(masks.filled(picture, grey) if options.fill else picture, grey, own_size, canvas)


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
        while len(kept) > 1 and sum(math.prod(x.result_size) for x in kept.values()) > self._spare_pixels:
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


def padded(values: NDArray[Any], size: Size) -> NDArray[Any]:
    width, height = size
    leading = [(0, 0)] * (values.ndim - 2)
    return np.pad(values, [*leading, (0, height - values.shape[-2]), (0, width - values.shape[-1])], "edge")
