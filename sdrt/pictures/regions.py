"""From a detector's boxes to the masks that ADetailer redraws, one after another."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sdrt.declarations.detail_options import DetailOptions
from sdrt.pictures.inputs import Size

Boxes = NDArray[np.float32]  # rows of left, top, right and bottom


def masks_of(boxes: Boxes, size: Size, options: DetailOptions) -> Iterator[Image.Image]:
    """Make a mask of a picture of this `size` for each region to redraw."""
    boxes = _chosen(boxes, size, options) + (options.x_offset, -options.y_offset) * 2
    starts = np.floor(boxes[:, :2]) - options.dilate_erode // 2
    ends = np.ceil(boxes[:, 2:]) + (options.dilate_erode + 1) // 2
    inside = np.concatenate([starts, ends], 1).clip(0, size * 2).astype(int)
    rectangles = [
        (left, top, right, bottom) for left, top, right, bottom in inside.tolist() if left < right and top < bottom
    ]

    groups = [[each] for each in rectangles] if options.mask_mode == "none" else [rectangles]
    for group in filter(None, groups):
        mask = Image.new("L", size)
        for rectangle in group:
            mask.paste(255, rectangle)
        if options.mask_mode == "merge_invert":
            mask = ImageOps.invert(mask)
        if mask.getbbox():
            yield mask


def _chosen(boxes: Boxes, size: Size, options: DetailOptions) -> Boxes:
    """Pick boxes by their size, and sort them."""
    shares = ((boxes[:, 2:] - boxes[:, :2]) / size).prod(1)
    fitting = np.flatnonzero((options.mask_min_ratio <= shares) & (shares <= options.mask_max_ratio))
    largest = sorted(fitting, key=lambda number: -shares[number])[: options.mask_k_largest or None]
    order = {
        "none": np.arange(len(boxes)),
        "left_to_right": boxes[:, 0],
        "center_to_edge": np.square(boxes[:, :2] + boxes[:, 2:] - size).sum(1),
        "area": -shares,
    }[options.sort_by]
    return boxes[sorted(largest, key=order.__getitem__)]
