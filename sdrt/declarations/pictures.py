"""The table of input pictures."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

from numpy.typing import NDArray
from PIL import Image

from sdrt.declarations.table import declare, table_of

PictureSource: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class InputPictures:
    init_img: PictureSource | None = declare(
        None,
        "a picture to start from, or a video's first frame; it also sets the default size",
        short_flag="-i",
        other_names="init_images image init_image input_image source_image img",
    )
    end_img: PictureSource | None = declare(None, "a video's last frame", other_names="last_image end_image last_frame")
    mask: PictureSource | None = declare(
        None,
        "white where that picture is to be repainted",
        other_names="mask_image image_mask inpaint_mask",
    )
    ref_images: PictureSource | Sequence[PictureSource] | None = declare(
        None,
        "a picture to edit or to draw from, for a model that takes references; there may be ten",
        short_flag="-r",
        long_flag="--ref-image",
        repeated=True,
        other_names="ref_image reference references reference_image reference_images",
    )
    control_image: PictureSource | Sequence[PictureSource] | None = declare(
        None,
        "edges, depth, a pose or the like, for a ControlNet to follow; one for each",
        repeated=True,
        other_names="control_images controlnet_image control_img hint",
    )
    ip_adapter_image: PictureSource | None = declare(
        None,
        "a picture that the IP-Adapter reads as a prompt",
        other_names="ip_image image_prompt",
    )
    pm_id_images: PictureSource | Sequence[PictureSource] | None = declare(
        None,
        "a photograph of the person for PhotoMaker to draw; there may be 16",
        long_flag="--pm-id-image",
        repeated=True,
        other_names="input_id_images id_images",
    )


PICTURES = table_of(InputPictures)
