"""The one description of a generation: condition, sample once for each pass, decode, finish.

The memory planner rehearses this same function, with networks that answer zeros.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from sdrt.graph.padding import Axes, circular
from sdrt.pictures import metadata
from sdrt.pictures.video import Video
from sdrt.pipeline import regions
from sdrt.pipeline.caching import make_cache
from sdrt.pipeline.conditioning import Conditioned, condition
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Noise, Run
from sdrt.pipeline.starting import start_pass
from sdrt.sampling.noise import Array
from sdrt.sampling.solvers import SOLVERS
from sdrt.sampling.stepping import SolverState


def generate(request: Request, run: Run, first: int = 0) -> Iterator[Iterator[Any]]:
    """Make a request's pictures from the `first` on. Yields a batch at a time, whose pictures need no more networks."""
    run.begin_stage("condition")
    passes = [] if request.settings.ad_only else condition(request, run)
    steps = sum(len(each.steps) for each in passes)
    for numbers in run.batches(request, first, steps):
        run.begin_stage("sample")
        noise = Noise(request, numbers, run)
        latents = None
        for conditioned in passes:
            latents = sample(request, conditioned, latents, noise, run)

        if latents is None:
            assert request.inputs
            pictures = [request.inputs.picture.copy() for _ in numbers]
        elif request.output_type == "latent":
            yield iter(latents)
            continue
        else:
            run.begin_stage("decode")
            pictures = decode(request, latents, run)
        run.begin_stage("finish")
        seeds = noise.seeds_by_picture
        pictures = [finish(request, picture, seeds[number], run) for number, picture in enumerate(pictures)]
        yield map(recorded, itertools.repeat(request), pictures, seeds)


def sample(request: Request, conditioned: Conditioned, earlier: Array | None, noise: Noise, run: Run) -> Array:
    """Run one pass over a batch, and return its latents. `earlier` are those of the pass before."""
    denoise, x = start_pass(request, conditioned, earlier, noise, run)
    solver = SOLVERS[request.settings.sampling_method]
    state = SolverState(noise.draw_for_solver, solver.eta_for(request.settings.eta))
    cache = make_cache(request.settings, conditioned.steps)
    for number in run.steps_to_take(conditioned.steps, conditioned.denoisers):
        step = conditioned.schedule[number]
        denoise.denoiser = conditioned.denoisers[number]
        denoise.guidance = conditioned.settings_at(number).guidance_terms
        denoise.next_sigma = step.next_sigma
        denoise.run = cache.at_step(number)
        x = solver.step(denoise, x, step, state)
        run.show(request, denoise.estimate)
        x = run.after_step(x, step)
    cache.report()
    return x


def decode(request: Request, latents: Array, run: Run) -> list[Any]:
    """Turn a batch of latents into pictures, or into videos."""
    if not request.frames:
        return [run.picture(pixels) for pixels in run.finite("vae", request.decode(latents))]
    videos = []
    for latent in latents:
        with contextlib.closing(request.model.codec.decode_clip(latent)) as frames:
            videos.append(Video((run.picture(run.finite("vae", frame)) for frame in frames), request.settings.fps))
    return videos


def finish(request: Request, picture: Image.Image | Video, seeds: Mapping[str, int], run: Run) -> Any:
    """Paste back what a mask keeps, and run ADetailer and the upscaler."""
    if isinstance(picture, Video):
        return Video((finish(request, frame, seeds, run) for frame in picture), picture.fps)
    if request.inputs:
        picture = request.inputs.paste_back(picture)
    elif request.crop:
        picture = picture.crop(request.crop)
    if request.detailing:
        picture = detail(request, picture, seeds, run)
    if request.extras.upscale_model:
        picture = request.add_ons.upscaler(request.extras.upscale_model)(picture, request.settings.upscale_repeats)
    return picture


def detail(request: Request, picture: Image.Image, seeds: Mapping[str, int], run: Run) -> Image.Image:
    """Redraw each region that the detector finds, by this same recipe."""
    with circular(Axes()):
        for number, (mask, of) in enumerate(regions.find_regions(request, picture)):
            if of:
                [[picture]] = generate(regions.redrawing(request, picture, mask, of, seeds, number), type(run)())
    return picture


def recorded(request: Request, picture: Image.Image, seeds: Mapping[str, int]) -> Any:
    """Note in a picture how it was made, and give it the type that was asked for."""
    metadata.record(picture, request.model_name, {**request.recorded, **seeds})
    return np.asarray(picture, np.float32) / 255 if request.output_type == "np" else picture
