"""A cheap look at a latent: a linear map to colours, fitted once to the model's own decoder."""

from collections.abc import Callable

import numpy as np

from sdrt.sampling.noise import Array


def sample_latents(channels: int) -> Array:
    """Draw a batch of one latent to fit on. It has a few times more cells than channels."""
    side = 16 if channels <= 64 else 24
    return np.random.default_rng(0).standard_normal((1, channels, side, side), np.float32)


def fitted_projection(latent: Array, pixels: Array) -> Callable[[Array], Array]:
    """Fit to a square latent and the pixels that it decodes to. The result maps a latent to a pixel for each cell."""
    side = latent.shape[-1]
    reduction = pixels.shape[-1] // side
    colours = pixels.reshape(len(pixels), side, reduction, side, reduction).mean((2, 4))
    terms = np.vstack([latent.reshape(-1, side**2), np.ones(side**2)])
    solution = np.linalg.lstsq(terms.T, np.nan_to_num(colours.reshape(-1, side**2).T))[0].T
    weights = solution[:, :-1]
    bias = solution[:, -1:, None]
    return lambda latent: np.tensordot(weights, latent, 1) + bias
