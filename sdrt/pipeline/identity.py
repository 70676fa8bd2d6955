"""Drawing a given person: by PhotoMaker, which changes the prompt's states, or by PuLID, which adds layers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sdrt.addons.image_prompt import clip_pixels
from sdrt.declarations.settings import Settings
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.clip import ClipEncoder
from sdrt.nets.pulid import Face
from sdrt.pipeline.passes import Pass
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Run
from sdrt.sampling.denoiser import Denoiser
from sdrt.text.emphasis import Span
from sdrt.text.trigger import split_at_trigger


def first_step_with_person(of: Pass, steps: int) -> int:
    """The first steps lay the picture out without the person. A pass that starts from a picture has its layout."""
    return int(of.settings.pm_style_strength / 100 * steps) if of.start == "noise" else 0


def encode_with_person(request: Request, spans: Sequence[Span], settings: Settings, run: Run) -> PromptEmbeds:
    """Encode a prompt in which PhotoMaker's pictures stand for the word before its trigger."""
    add_ons = request.add_ons
    network = add_ons.photo_maker().network
    clip = request.model.encoders[0]
    assert isinstance(clip, ClipEncoder)
    times = len(request.portraits) * network.tokens_per_picture
    spans, places = split_at_trigger(spans).repeated(clip.tokenizer, times, clip.row_length)

    embeds = request.model.encode_prompt(spans, settings)
    states = embeds.states.copy()
    faces = add_ons.face_embeddings() if network.qformer_perceiver else [None] * len(request.portraits)
    for picture, face, own in zip(request.portraits, faces, places.reshape(len(faces), -1), strict=True):
        pixels = clip_pixels(picture, network.vision_model.config.image_size)
        states[0, own] = run.finite("te", np.asarray(add_ons.run_photo_maker(network, states[0, own], pixels, face)))
    return embeds._replace(states=states)


def pulid_face(request: Request) -> Face | None:
    if not request.extras.pulid_weights or not request.settings.pulid_id_weight:
        return None
    network, tokens = request.add_ons.pulid()
    embedded = request.add_ons.run_pulid(network, tokens)
    request.add_ons.run_pulid.keep(embedded)
    return Face(network, embedded, np.array([request.settings.pulid_id_weight], np.float32))


def with_face(denoiser: Denoiser, face: Face | None) -> Denoiser:
    """The negative prompt goes without."""
    positive, *negative = denoiser.branches
    return replace(denoiser, branches=[(*positive, face), *negative]) if face else denoiser
