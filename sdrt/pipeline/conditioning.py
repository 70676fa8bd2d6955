"""What is done once for a request: encoding its prompts and its pictures, and choosing each pass's steps."""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders.base import PromptEmbeds, read_spans
from sdrt.families.base import Family
from sdrt.pictures.arrays import to_pixels
from sdrt.pipeline import identity, steering
from sdrt.pipeline.passes import Pass
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Run
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.schedules import Step
from sdrt.text.trigger import has_trigger, split_at_trigger


class Posterior(NamedTuple):
    """An encoded picture, from which each seed draws a latent of its own."""

    mean: Array
    deviation: Array


@dataclass(frozen=True)
class Source:
    """What a pass takes from the input picture and its mask."""

    picture: Posterior | None = None
    painted: Array | None = None  # (height, width); 1 at the pixels to paint
    masked_picture: Posterior | None = None  # for a model that was trained to inpaint


@dataclass(frozen=True)
class Conditioned:
    """A pass that is ready to sample."""

    of: Pass
    source: Source
    schedule: list[Step]  # which a refiner shares with the pass before it
    denoisers: list[Denoiser]  # one for each step of the schedule, with that step's prompts and controls
    steps: range  # the numbers of those that this pass takes
    high_noise_steps: int  # how many of the first go to the first of two experts

    def settings_at(self, step: int) -> Settings:
        return self.of.settings.for_high_noise if step < self.high_noise_steps else self.of.settings


def condition(request: Request, run: Run) -> list[Conditioned]:
    """Prepare each pass of a request."""
    references = [encode_picture(request.model, to_pixels(x.picture)[None], run).mean[0] for x in request.references]
    if request.key_frames:
        references = [run.finite("vae", request.key_frames.encode(request.model, request.settings))]
    image = steering.image_tokens(request, run)
    face = identity.pulid_face(request)
    passes: list[Conditioned] = []
    for each in request.passes:
        source = _encode_source(request, each, run)
        variants = [_denoiser(request, each.model, settings, references) for settings in each.variants()]
        variants = [identity.with_face(denoiser, face) for denoiser in variants]
        levels = variants[0].levels
        schedule = passes[-1].schedule if each.continues else each.schedule(levels)
        by_step = [variants[each.variant_at(step)] for step in range(len(schedule))]
        high_noise_steps = each.high_noise_steps(schedule, levels)
        by_step[:high_noise_steps] = [denoiser.high_noise or denoiser for denoiser in by_step[:high_noise_steps]]
        if request.portraits and not each.continues:
            variants = [_denoiser_with_person(request, settings, run) for settings in each.variants()]
            first = identity.first_step_with_person(each, len(schedule))
            by_step[first:] = [variants[each.variant_at(step)] for step in range(first, len(schedule))]
        denoisers = steering.steered(request, each, by_step, image)
        steps = each.own_steps(schedule, passes[-1].denoisers[0].levels if each.continues else levels)
        if each.continues and not steps:
            logging.getLogger("sdrt").warning("no step is left for the refiner; lower refiner_switch_at, or add steps")
        passes.append(Conditioned(each, source, schedule, denoisers, steps, high_noise_steps))
    return passes


def _denoiser(request: Request, model: Family, settings: Settings, references: list[Array]) -> Denoiser:
    embeddings = _encode_prompts(request, model, settings) if model.encoders else []
    return model.editor(settings, embeddings, references) if references else model.denoiser(settings, embeddings)


def _denoiser_with_person(request: Request, settings: Settings, run: Run) -> Denoiser:
    model = request.model
    embeddings = _encode_prompts(request, model, settings)
    spans = read_spans(settings.prompt, settings, request.embeddings, model.encoders)
    if has_trigger(spans):  # which ADetailer's prompts may lack
        embeddings[0] = identity.encode_with_person(request, spans, settings, run)
    return model.denoiser(settings, embeddings)


def _encode_prompts(request: Request, model: Family, settings: Settings) -> list[PromptEmbeds]:
    """Encode the prompt, and for guidance the negative prompt."""

    def encode(prompt: str, given: PromptEmbeds | None) -> PromptEmbeds:
        if given:
            width = model.prompt_widths[0]  # SDXL's refiner reads only CLIP-G's columns, which come last
            return given._replace(states=given.states[..., -width:])
        spans = read_spans(prompt, settings, request.embeddings, model.encoders)
        if request.portraits and prompt == settings.prompt and has_trigger(spans):
            spans = split_at_trigger(spans).plain
        if request.references:
            return model.encode_edit(spans, settings, request.references)
        return model.encode_prompt(spans, settings)

    positive = encode(settings.prompt, request.prompt_embeds)
    if not settings.is_guided or "negative_prompt" in model.idle_settings(settings):
        return [positive]

    has_negative = settings.negative_prompt.strip() or request.negative_prompt_embeds
    if model.zeros_for_empty_negative and not has_negative:
        pooled = None if positive.pooled is None else np.zeros_like(positive.pooled)
        negative = PromptEmbeds(np.zeros_like(positive.states), pooled)
    else:
        negative = encode(settings.negative_prompt, request.negative_prompt_embeds)
    return [positive, negative]


def encode_picture(model: Family, pixels: Array, run: Run) -> Posterior:
    """Encode a batch of pictures."""
    mean, deviation = model.encode(pixels)
    return Posterior(run.finite("vae", mean), run.finite("vae", deviation))


def _encode_source(request: Request, of: Pass, run: Run) -> Source:
    width = of.settings.width
    height = of.settings.height
    inputs = request.inputs if of.start == "picture" else None
    pixels = inputs.pixels((width, height)) if inputs else None
    painted = inputs.painted((width, height)) if inputs else None

    source = Source()
    if pixels is not None and (painted is not None or not of.continues):
        source = Source(encode_picture(request.model, pixels[None], run))
    if painted is None and not of.model.takes_masked_picture:
        return source

    if painted is None:
        painted = np.ones((height, width), bool)
    source = replace(source, painted=painted.astype(np.float32))
    if of.model.takes_masked_picture:
        masked = np.zeros((3, height, width), np.float32) if pixels is None else pixels * ~painted
        source = replace(source, masked_picture=encode_picture(request.model, masked[None], run))
    return source
