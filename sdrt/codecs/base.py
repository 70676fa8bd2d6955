"""What every codec provides."""

from collections.abc import Generator, Sequence

import numpy as np

from sdrt.errors import SettingError
from sdrt.sampling.noise import Array


class Codec:
    """Turns pictures into latents and back. This plain one is for models that work on the pixels themselves.

    Pixels are (batch, channels, height, width), from -1 for black to 1 for white.
    """

    can_encode = False
    time_reduction = 0  # of a codec for video: how many frames each latent frame but the first stands for

    def __init__(self, channels: int = 3, reduction: int = 1, packing: int = 1) -> None:
        self.channels = channels  # of a latent
        self.reduction = reduction  # how many pixels a latent's cell spans, each way
        self.packing = packing  # how many finer cells are packed into the channels of one, each way

    def encode(self, pixels: Array) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of the latents."""
        raise SettingError("this model takes no input picture")

    def decode(self, latents: Array) -> Array:
        return latents

    def encode_clip(self, frames: Sequence[Array]) -> Array:
        """Return the mean of a clip's latent, (channels, frames, height, width). A frame has no batch axis."""
        raise NotImplementedError

    def decode_clip(self, latent: Array) -> Generator[Array, None, None]:
        """Yield the frames of one clip."""
        raise NotImplementedError

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // self.time_reduction + 1

    def unpacked(self, latents: Array) -> Array:
        """Spread packed cells out over the plane, where they can be interpolated."""
        n = self.packing
        batch, _, height, width = latents.shape
        cells = latents.reshape(batch, -1, n, n, height, width)
        return cells.transpose(0, 1, 4, 2, 5, 3).reshape(batch, -1, height * n, width * n)

    def packed(self, latents: Array) -> Array:
        """Undo `unpacked`."""
        n = self.packing
        batch, _, height, width = latents.shape
        cells = latents.reshape(batch, -1, height // n, n, width // n, n)
        return cells.transpose(0, 1, 3, 5, 2, 4).reshape(batch, -1, height // n, width // n)


def latent_mask(painted: Array, rows: int, columns: int) -> Array:
    """Reduce a mask to (1, 1, rows, columns): a cell is painted if any of its pixels is."""
    height, width = painted.shape
    cells = painted.reshape(rows, height // rows, columns, width // columns)
    return np.asarray(cells.any((1, 3)), np.float32)[None, None]
