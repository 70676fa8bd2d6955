"""Making one batch of pictures: where sampling starts, its loop, and the decoding."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from PIL import Image

from sdrt.declarations.settings import Settings
from sdrt.errors import NotFiniteError
from sdrt.families.base import Family
from sdrt.pictures.inputs import Inputs
from sdrt.pipeline.placement import ROLES
from sdrt.pipeline.prompting import begin_step, for_each_prompt
from sdrt.sampling.noise import Array, noise_source
from sdrt.sampling.predictions import Denoiser
from sdrt.sampling.schedules import UNIT_START, plan_steps
from sdrt.sampling.solvers import SOLVERS
from sdrt.sampling.strength import steps_for_strength

T = TypeVar("T", bound=Sequence[Array])


@dataclass(frozen=True)
class Source:
    """An input picture, encoded once. A latent is a mean and a standard deviation, to be sampled with each seed."""

    latent: tuple[Array, Array] | None = None
    mask: Array | None = None  # at the latent's size; 1 where to paint
    masked_latent: tuple[Array, Array] | None = None


def encode_source(model: Family, settings: Settings, inputs: Inputs | None) -> Source:
    """Encode the input picture, and reduce its mask: a latent cell is painted if any of its pixels is."""
    size = settings.width, settings.height
    pixels = inputs.pixels(size) if inputs else None
    painted = inputs.painted(size) if inputs else None
    latent = None if pixels is None else _finite("vae", model.encode(pixels[None]))
    if painted is None:
        if not model.takes_masked_picture:
            return Source(latent)
        painted = np.ones((settings.height, settings.width), bool)

    rows, columns = model.latent_shape(settings)[1:]
    cells = painted.reshape(rows, settings.height // rows, columns, settings.width // columns)
    mask = np.asarray(cells.any((1, 3)), np.float32)[None, None]
    if not model.takes_masked_picture:
        return Source(latent, mask)
    masked = np.zeros((3, *painted.shape), np.float32) if pixels is None else pixels * ~painted
    return Source(latent, mask, _finite("vae", model.encode(masked[None])))


def middle_step(model: Family, denoise: Denoiser, noise: Array) -> Callable[[], Array]:
    """A step in mid-schedule. For an inpainting model, the noise also stands for the mask and the picture."""
    if model.takes_masked_picture:
        denoise = replace(denoise, extra=np.concatenate([noise[:, :1], noise], 1))
    sigma = float(denoise.levels.sigmas[len(denoise.levels.sigmas) // 2])
    return functools.partial(denoise, noise * denoise.levels.deviation(sigma), sigma)


def rehearse_batch(model: Family, settings: Settings, count: int, denoise: Denoiser) -> None:
    """Make each call of a network that `make_batch` makes, once."""
    x = np.zeros((count, *model.latent_shape(settings)), np.float32)
    for each in for_each_prompt(denoise):
        middle_step(model, each, x)()
    model.decode(x)


def make_batch(
    model: Family,
    settings: Settings,
    seeds: Sequence[int],
    denoise: Denoiser,
    source: Source,
    report: Callable[[int, int], None],
) -> list[Image.Image]:
    """`report` is given the steps done and the steps in all."""
    solver, shape = SOLVERS[settings.sampling_method], model.latent_shape(settings)
    steps = plan_steps(settings.scheduler, denoise.levels, settings.steps)
    if source.latent:
        steps = steps_for_strength(steps, denoise.levels, settings.strength)
    first = noise_source(settings.rng, seeds, shape)
    later = first if settings.sampler_rng == settings.rng else noise_source(settings.sampler_rng, seeds, shape)

    # As in stable-diffusion.cpp, the encoder's draws come from a generator of their own with the same seed.
    draw = noise_source(settings.rng, seeds, shape)
    clean, masked = (pair and pair[0] + pair[1] * draw() for pair in (source.latent, source.masked_latent))
    if masked is not None and source.mask is not None:
        denoise = replace(denoise, extra=np.concatenate([source.mask.repeat(len(seeds), 0), masked], 1))
    elif clean is not None and source.mask is not None:
        denoise = replace(denoise, known=(clean, source.mask))

    levels, sigma = denoise.levels, steps[0].sigma
    if clean is None:
        unit_start = solver.unit_start or settings.scheduler in UNIT_START
        start = first() * (levels.deviation(sigma) if unit_start else sigma)
    else:
        start = clean * levels.signal(sigma) + first() * sigma
    begin_step(denoise, 0)
    for done, latents in enumerate(solver.run(denoise, start, steps, later), start=1):
        _finite("diffusion", [latents], f" at step {done}")
        report(done, len(steps))
        begin_step(denoise, done)
    [pixels] = _finite("vae", [model.decode(latents)])
    return [to_picture(values) for values in pixels]


def _finite(role: str, arrays: T, when: str = "") -> T:
    if not all(np.isfinite(array).all() for array in arrays):
        raise NotFiniteError(
            f"the {ROLES[role]} gave values that are not finite{when}. "
            "Its weights may be damaged; `sdrt selftest --model` checks them and the kernels.",
            role,
        )
    return arrays


def to_picture(values: Array) -> Image.Image:
    pixels = np.round(np.clip(values / 2 + 0.5, 0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
