"""ADetailer's part of a request: how to find regions in a finished picture, and with what to redraw each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sdrt.declarations import checking
from sdrt.declarations.detail_options import DetailOptions, read_detail_options
from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.families.base import Family, can_encode
from sdrt.pipeline.passes import Pass
from sdrt.pipeline.prompting import Prompts, read_prompts
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.named_files import NamedFiles

_USUAL_STRENGTH = 0.4
_SKIP = "[SKIP]"
_MAX_PROMPTS = 16
# These say how a picture is drawn, and mean nothing for a part of one.
_RESET = ("batch_count", "hires", "masked_content", "ad_only", "circular", "circularx", "circulary")
_DRAWING = ("mask", "outpaint", "hires", "control_image", "ref_images", "latents")


@dataclass(frozen=True)
class Detailing:
    options: DetailOptions
    passes: list[Pass | None]  # for each region, with the last for all further ones; None leaves one as it is
    prompts: list[Prompts]


def plan_detailing(
    model: Family,
    settings: Settings,
    call: Mapping[str, Any],
    prompts: Prompts,
    lora_folder: NamedFiles,
    embeddings: Embeddings,
) -> Detailing:
    """`settings` and `prompts` are the whole picture's."""
    _check(model, settings, call)
    options, changes = read_detail_options(settings.extra_ad_args)
    strength = settings.strength if settings.ad_only and "strength" in call else _USUAL_STRENGTH
    asked = {name: value for name, value in vars(settings).items() if name not in _RESET}
    asked |= {"strength": strength, **changes}
    if "steps" in changes or "scheduler" in changes:
        del asked["sigmas"]
    redrawing = checking.resolve(asked, {}, model.size_multiple)

    positives = _for_each_region(settings.ad_prompt, prompts.prompt)
    negatives = _for_each_region(settings.ad_negative_prompt, prompts.negative_prompt)
    detailing = Detailing(options, [], [])
    for number in range(max(len(positives), len(negatives))):
        prompt, negative_prompt = (texts[min(number, len(texts) - 1)] for texts in (positives, negatives))
        if prompt == _SKIP:
            detailing.passes.append(None)
            continue
        own = read_prompts(replace(redrawing, prompt=prompt, negative_prompt=negative_prompt), lora_folder, embeddings)
        if own.loras:
            raise SettingError("a LoRA changes the whole model, so its tag belongs in the prompt, and not in ad_prompt")
        detailing.passes.append(Pass(model, redrawing, own.schedule(redrawing.steps), "picture"))
        detailing.prompts.append(own)
    return detailing


def _for_each_region(text: str, usual: str) -> list[str]:
    texts = text.split("[SEP]")
    if len(texts) > _MAX_PROMPTS:
        raise SettingError(f"ADetailer takes up to {_MAX_PROMPTS} prompts with [SEP] between them; give fewer")
    return [each.strip().replace("[PROMPT]", usual) or usual for each in texts]


def _check(model: Family, settings: Settings, call: Mapping[str, Any]) -> None:
    if not can_encode(model):
        raise SettingError(f"{model.name} models take no input picture, and so redraw nothing; leave out --ad-model")
    if settings.ad_only and "init_img" not in call:
        raise SettingError("ad_only (--mode adetailer) needs a picture; give one with init_img (-i)")
    drawing = [name for name in _DRAWING if getattr(settings, name, name in call)]
    if settings.ad_only and drawing:
        raise SettingError(f"ad_only (--mode adetailer) draws no picture, and has no use for {', '.join(drawing)}")
