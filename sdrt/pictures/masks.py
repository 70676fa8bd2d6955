"""Preparing a picture and its mask for inpainting: inverting, blurring, extending, filling and cropping."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from sdrt.declarations.checking import rounded_size
from sdrt.errors import SettingError

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right and bottom


class MaskOptions(NamedTuple):
    """The settings that are applied as the inputs are read."""

    invert: bool = False
    blur: tuple[float, ...] = ()
    margins: tuple[int, ...] = ()
    fill: bool = False
    padding: int | None = None  # around the mask, if only that part is painted


def prepared(picture: Image.Image, mask: Image.Image | None, options: MaskOptions) -> tuple[Image.Image, Image.Image]:
    """Return the picture and its mask, inverted, extended and blurred. They need not be of one size before."""
    if mask is None:
        mask = Image.new("L", picture.size)
    elif options.invert:
        mask = ImageOps.invert(mask)
    if any(options.margins) or any(options.blur) or options.padding is not None:
        mask = mask.resize(picture.size, Image.Resampling.BOX)
    if any(options.margins):
        left, top, right, bottom = (options.margins * 4)[:4]
        rounded_size(left + picture.width + right, top + picture.height + bottom, 1)
        picture = Image.fromarray(np.pad(np.asarray(picture), [(top, bottom), (left, right), (0, 0)], "edge"))
        mask = ImageOps.expand(mask, (left, top, right, bottom), 255)
    if any(options.blur):
        mask = mask.filter(ImageFilter.GaussianBlur((options.blur[0], options.blur[-1])))
    return picture, mask


def box_around(mask: Image.Image, padding: int, proportions: Sequence[int]) -> Box:
    """Find a box that holds all that is painted and its padding, with these proportions if the picture allows."""
    painted = mask.getbbox()
    if not painted:
        raise SettingError("only_masked found nothing to paint; make the mask white where to paint")
    starts = [max(edge - padding, 0) for edge in painted[:2]]
    ends = [min(edge + padding, side) for edge, side in zip(painted[2:], mask.size, strict=True)]
    scale = max((ends[axis] - starts[axis]) / proportions[axis] for axis in (0, 1))
    for axis, side in enumerate(mask.size):
        length = min(math.floor(scale * proportions[axis] + 1e-6), side)
        starts[axis] = min(max(starts[axis] - (length - ends[axis] + starts[axis]) // 2, 0), side - length)
        ends[axis] = starts[axis] + length
    return starts[0], starts[1], ends[0], ends[1]


def filled(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Hide what is to be painted, under the colours around it."""
    kept = 1 - np.asarray(mask, np.float32)[..., None] / 255
    layers = np.concatenate([np.asarray(picture, np.float32) * kept, kept], -1)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(layers, -1, 0)]
    while layers[..., 3].min() < 0.999 and planes[0].size != (1, 1):
        # What is still missing comes from the means of ever larger squares.
        planes = [plane.reduce(2) for plane in planes]
        coarse = np.stack([np.asarray(plane.resize(picture.size, Image.Resampling.BILINEAR)) for plane in planes], -1)
        layers += coarse * (1 - layers[..., 3:])
    return Image.fromarray(np.round(layers[..., :3] / np.maximum(layers[..., 3:], 1e-6)).clip(0, 255).astype(np.uint8))
