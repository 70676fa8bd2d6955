"""Settings for painting inside a mask, or beyond a picture's edges."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdrt.declarations.limits import MAX_SIDE
from sdrt.declarations.table import declare

MASKED_CONTENTS = ("fill", "original", "noise", "nothing")  # in the order of A1111's inpainting_fill


@dataclass(frozen=True, kw_only=True)
class InpaintingSettings:
    mask_blur: Sequence[float] = declare(
        (),
        "soften the mask's edge by so many pixels; two values are across and down",
        limits=(0, 1024),
        lengths=(1, 2),
        needs="mask",
        a1111_label="Mask blur",
        other_names="blur_factor feather",
    )
    invert_mask: bool = declare(
        False,
        "paint where the mask is black",
        optional=True,
        needs="mask",
        a1111_field="inpainting_mask_invert",
        other_names="mask_invert",
    )
    only_masked: bool = declare(
        False,
        "paint just the mask's surroundings, at width and height, and paste them back",
        optional=True,
        needs="mask",
        a1111_field="inpaint_full_res",
    )
    mask_padding: int = declare(
        32,
        "the pixels around the mask that it sees",
        limits=(0, MAX_SIDE),
        needs="only_masked",
        a1111_label="Masked area padding",
        a1111_field="inpaint_full_res_padding",
        other_names="padding_mask_crop",
    )
    masked_content: str = declare(
        "",
        "what painting starts from",
        usual="original",
        choices=MASKED_CONTENTS,
        optional=True,
        needs="mask",
        a1111_label="Masked content",
    )
    outpaint: Sequence[int] = declare(
        (),
        "pixels to add and paint: on all sides; across,down; or left,top,right,bottom",
        limits=(0, MAX_SIDE),
        lengths=(1, 2, 4),
        needs="init_img",
        a1111_label="Outpaint",
    )
