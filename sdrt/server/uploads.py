"""Pictures in requests and replies."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from PIL import Image

from sdrt.errors import SettingError
from sdrt.pictures.reading import MAX_INPUT_PIXELS
from sdrt.server.refusal import RefusalError

_FORMATS = ["PNG", "JPEG", "WEBP"]


@dataclass(frozen=True)
class Upload:
    """A picture whose header has been checked. It is decoded when its job runs, so waiting jobs hold little."""

    content: bytes
    size: tuple[int, int]

    def open(self) -> Image.Image:
        return Image.open(io.BytesIO(self.content), formats=_FORMATS)


def read_upload(content: Any, name: str) -> Upload:
    """Take a picture in bytes, base 64 or a data URL."""
    too_large = RefusalError(413, f"{name} has over {MAX_INPUT_PIXELS:,} pixels; make it smaller")
    try:
        raw = content if isinstance(content, bytes) else base64.b64decode(content.rpartition(",")[2])
        width, height = Image.open(io.BytesIO(raw), formats=_FORMATS).size
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow raises many kinds
        raise SettingError(f"{name} must be a PNG, JPEG or WebP picture") from None
    if width * height > MAX_INPUT_PIXELS:
        raise too_large
    return Upload(raw, (width, height))


def opened(value: Any) -> Any:
    """Open an upload, or each of a list."""
    return [each.open() for each in value] if isinstance(value, list) else value.open()


def base64_of(content: bytes) -> str:
    return base64.b64encode(content).decode()
