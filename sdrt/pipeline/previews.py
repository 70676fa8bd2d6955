"""A cheap look at a latent: a linear map to colours, fitted once to the model's own decoder."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from sdrt.families.base import Family
from sdrt.pipeline.generation import to_picture
from sdrt.sampling.noise import Array


def sample_latents(channels: int) -> Array:
    """With a few times more pixels than channels."""
    side = 16 if channels <= 64 else 24
    return np.random.default_rng(0).standard_normal((1, channels, side, side), np.float32)


def fitted_preview(model: Family, latents: Array) -> Callable[[Array], Image.Image]:
    """Its pictures have a pixel for each of a latent's."""
    [pixels], side = model.decode(latents), latents.shape[-1]
    colours = pixels.reshape(len(pixels), side, -1, side, pixels.shape[-1] // side).mean((2, 4)).reshape(-1, side**2)
    terms = np.vstack([latents.reshape(-1, side**2), np.ones(side**2)])
    weights = np.linalg.lstsq(terms.T, np.nan_to_num(colours.T))[0].T

    def preview(latent: Array) -> Image.Image:
        return to_picture(np.nan_to_num(np.tensordot(weights[:, :-1], latent, 1) + weights[:, -1:, None]))

    return preview
