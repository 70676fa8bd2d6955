"""The ways in which hires fix enlarges a picture or its latents, under the names that A1111 gives them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from sdrt.sampling.noise import Array

_CUBIC_SHARPNESS = -0.75  # PyTorch's; Pillow has -0.5


def _resized(values: Array, height: int, width: int, method: Image.Resampling) -> Array:
    """Resize the last two axes with Pillow, whose filters are those of PyTorch's `antialias=True`."""
    planes = values.reshape(-1, *values.shape[-2:])
    resized = [np.asarray(Image.fromarray(plane).resize((width, height), method)) for plane in planes]
    return np.reshape(resized, (*values.shape[:-2], height, width))


def _with_pillow(method: Image.Resampling) -> Callable[[Array, int, int], Array]:
    return lambda values, height, width: _resized(values, height, width, method)


def _nearest(values: Array, height: int, width: int) -> Array:
    """Take the value at each cell's top left corner, as PyTorch's `nearest` does."""
    rows = np.arange(height) * values.shape[-2] // height
    columns = np.arange(width) * values.shape[-1] // width
    return values[..., rows[:, None], columns]


def _bicubic(values: Array, height: int, width: int) -> Array:
    """Interpolate as PyTorch's `bicubic` does."""
    return _cubic_weights(values.shape[-2], height) @ values @ _cubic_weights(values.shape[-1], width).T


def _cubic_weights(old_size: int, new_size: int) -> Array:
    """Make the (new, old) matrix of Keys' cubic convolution (1981), with the edges repeated."""
    a = _CUBIC_SHARPNESS
    centres = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    weights = np.zeros((new_size, old_size), np.float32)
    for offset in (-1, 0, 1, 2):
        taps = np.floor(centres).astype(int) + offset
        distance = np.abs(centres - taps)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights[np.arange(new_size), taps.clip(0, old_size - 1)] += np.where(distance <= 1, near, far)
    return weights


class Upscaler(NamedTuple):
    """It has one of these two, unless it is a network."""

    of_latents: Callable[[Array, int, int], Array] | None = None  # given the new height and width
    of_pixels: Image.Resampling | None = None


UPSCALERS = {
    "Latent": Upscaler(_with_pillow(Image.Resampling.BILINEAR)),
    "Latent (antialiased)": Upscaler(_with_pillow(Image.Resampling.BILINEAR)),  # the same, when enlarging
    "Latent (bicubic)": Upscaler(_bicubic),
    "Latent (bicubic antialiased)": Upscaler(_with_pillow(Image.Resampling.BICUBIC)),
    "Latent (nearest)": Upscaler(_nearest),
    "Latent (nearest-exact)": Upscaler(_with_pillow(Image.Resampling.NEAREST)),
    "Lanczos": Upscaler(of_pixels=Image.Resampling.LANCZOS),
    "Nearest": Upscaler(of_pixels=Image.Resampling.NEAREST),
}
