"""Reference pictures, which an editing model looks at while it draws, and the size that each model reads them at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from sdrt.declarations.pictures import PictureSource
from sdrt.errors import SettingError
from sdrt.pictures.inputs import Size
from sdrt.pictures.masks import Box
from sdrt.pictures.reading import read_picture

MAX_REFERENCES = 10
USUAL_AREA = 1024 * 1024
_MIN_SIDE = 64
_MAX_ASPECT_RATIO = 8


class Reference(NamedTuple):
    picture: Image.Image  # at the size that the model reads
    unpadded: Box | None = None  # its box within that, if it was padded
    seen: Image.Image | None = None  # by its text encoder, if that takes another size

    @property
    def size(self) -> Size:
        """Without the padding."""
        left, top, right, bottom = self.unpadded or (0, 0, *self.picture.size)
        return right - left, bottom - top


@dataclass(frozen=True)
class ReferenceRule:
    """How a model takes references."""

    fit: Callable[[Sequence[Image.Image]], list[Reference]]
    sets_size: int = 0  # the index of the one whose fitted size is the result's default
    keeps_alpha: bool = False  # they are RGBA, and not laid over white
    in_prompt: bool = False  # its text encoder sees them too


def listed(ref_images: Any) -> list[Any]:
    """Read an argument that is one picture or a list, as `ref_images` is."""
    if ref_images is None:
        return []
    return list(ref_images) if isinstance(ref_images, list | tuple) else [ref_images]


def read_references(sources: Sequence[PictureSource], rule: ReferenceRule) -> list[Reference]:
    if len(sources) > MAX_REFERENCES:
        raise SettingError(f"a picture may have {MAX_REFERENCES} references, and this has {len(sources)}. Give fewer.")
    pictures = [read_picture(source, None if rule.keeps_alpha else "white") for source in sources]
    for number, picture in enumerate(pictures, 1):
        short, long = sorted(picture.size)
        if short < _MIN_SIDE or long > _MAX_ASPECT_RATIO * short:
            raise SettingError(
                f"reference {number} is {picture.width}x{picture.height}. Give one whose sides are at least "
                f"{_MIN_SIDE} pixels, and neither over {_MAX_ASPECT_RATIO} times the other."
            )
    return rule.fit(pictures)


def resized(picture: Image.Image, size: Size) -> Image.Image:
    return picture.resize(size, Image.Resampling.LANCZOS)


def scaled_to_area(picture: Image.Image, area: int, multiple: int) -> Image.Image:
    """Resize a picture to about so many pixels, with sides that are multiples."""
    scale = math.sqrt(area / (picture.width * picture.height))
    width, height = (round(side * scale / multiple) * multiple for side in picture.size)
    return resized(picture, (width, height))


def shrunk(picture: Image.Image, area: int) -> Image.Image:
    """Scale a picture down until it has no more pixels than `area`."""
    scale = math.sqrt(area / (picture.width * picture.height))
    return resized(picture, (int(picture.width * scale), int(picture.height * scale))) if scale < 1 else picture


def cropped(picture: Image.Image, multiple: int) -> Image.Image:
    """Crop a picture about its centre, to sides that are multiples."""
    spare_columns = picture.width % multiple
    spare_rows = picture.height % multiple
    left = spare_columns // 2
    top = spare_rows // 2
    return picture.crop((left, top, left + picture.width - spare_columns, top + picture.height - spare_rows))
