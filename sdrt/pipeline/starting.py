"""Where a pass starts: from noise, from the input picture, or from the pass before."""

from collections.abc import Callable

import numpy as np

from sdrt.codecs.base import latent_mask
from sdrt.pictures.arrays import to_picture, to_pixels
from sdrt.pipeline.conditioning import Conditioned, Posterior, encode_picture
from sdrt.pipeline.passes import Pass
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Noise, Run
from sdrt.sampling.denoiser import GuidedDenoiser, Kept
from sdrt.sampling.noise import Array
from sdrt.sampling.schedules import UNIT_START
from sdrt.sampling.solvers import SOLVERS
from sdrt.sampling.upscalers import UPSCALERS, Upscaler


def start_pass(
    request: Request, conditioned: Conditioned, earlier: Array | None, noise: Noise, run: Run
) -> tuple[GuidedDenoiser, Array]:
    """Return a pass's guided denoiser for one batch, and its first sample. `earlier` is what the pass before gave."""
    this = conditioned.of
    source = conditioned.source
    draw = noise.source_for_encoder(this.latent_shape)

    clean = None
    if source.picture:
        clean = _drawn(source.picture, draw)
    elif earlier is not None and not this.continues:
        clean = _upscaled(request, this, earlier, draw, run)

    denoise = GuidedDenoiser(conditioned.denoisers[0], this.settings.guidance_terms, kept=conditioned.denoisers[0].kept)
    if source.painted is not None and source.masked_picture:
        denoise.extra_channels = this.model.inpainting_channels(source.painted, _drawn(source.masked_picture, draw))
    elif source.painted is not None and clean is not None:
        denoise.kept = Kept(clean, latent_mask(source.painted, *this.latent_shape[-2:]))

    if earlier is not None and this.continues:
        return denoise, earlier
    first_noise = noise.restart(this.latent_shape)
    sigma = conditioned.schedule[0].sigma
    if clean is not None:
        if source.painted is not None and this.settings.masked_content in ("noise", "nothing"):
            content = draw() if this.settings.masked_content == "noise" else np.float32(0)
            clean = np.where(latent_mask(source.painted, *this.latent_shape[-2:]), content, clean)
        return denoise, clean * denoise.levels.signal(sigma) + first_noise * sigma
    unit_start = SOLVERS[this.settings.sampling_method].unit_start or (
        this.settings.scheduler in UNIT_START and not this.settings.sigmas
    )
    return denoise, first_noise * (denoise.levels.deviation(sigma) if unit_start else sigma)


def _drawn(posterior: Posterior, draw: Callable[[], Array]) -> Array:
    return posterior.mean + posterior.deviation * draw()


def _upscaled(request: Request, this: Pass, latents: Array, draw: Callable[[], Array], run: Run) -> Array:
    """Enlarge the latents of the pass before to this one's size, as they are or by way of their picture."""
    model = request.model
    upscaler = UPSCALERS.get(this.settings.hires_upscaler, Upscaler())
    if upscaler.of_latents:
        codec = model.codec
        height, width = this.latent_shape[-2:]
        enlarged = upscaler.of_latents(codec.unpacked(latents), height * codec.packing, width * codec.packing)
        return codec.packed(enlarged)

    size = this.settings.width, this.settings.height
    pictures = [to_picture(values) for values in run.finite("vae", model.decode(latents))]
    if path := request.extras.hires_upscaler:
        pictures = [request.add_ons.upscaler(path).to_size(picture, size) for picture in pictures]
    pixels = np.stack([to_pixels(picture.resize(size, upscaler.of_pixels)) for picture in pictures])
    return _drawn(encode_picture(model, pixels, run), draw)
