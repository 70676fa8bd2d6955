"""Turning the regions that ADetailer finds in a picture into requests for inpainting."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from PIL import Image

from sdrt.pictures.inputs import read_inputs
from sdrt.pictures.masks import MaskOptions
from sdrt.pictures.regions import masks_of
from sdrt.pipeline.passes import Pass
from sdrt.pipeline.request import Request


def find_regions(request: Request, picture: Image.Image) -> Iterator[tuple[Image.Image, Pass | None]]:
    """Run the detector. Yield each region's mask, and the pass that is to redraw it."""
    assert request.detailing
    options = request.detailing.options
    passes = request.detailing.passes
    detector = request.add_ons.detector()
    boxes = detector.boxes(picture, options.input_size, options.confidence, options.nms, options.max_detections)
    if detector.run.rehearsing:  # any of the passes may be needed
        return zip(itertools.repeat(Image.new("L", picture.size, 255)), passes)
    logging.getLogger("sdrt").info("ADetailer found %d", len(boxes))
    return zip(
        masks_of(boxes, picture.size, options), itertools.chain(passes, itertools.repeat(passes[-1])), strict=False
    )


def redrawing(
    request: Request, picture: Image.Image, mask: Image.Image, of: Pass, seeds: Mapping[str, int], number: int
) -> Request:
    """Make the request that redraws the region with this `number`. A person's likeness and an image prompt stay on."""
    assert request.detailing
    options = request.detailing.options
    settings = replace(of.settings, **{**seeds, "seed": seeds["seed"] + number})  # type: ignore[arg-type]
    mask_options = MaskOptions(blur=(options.mask_blur,), padding=options.inpaint_padding)
    has_own_prompt = bool(request.settings.ad_prompt.strip())
    has_own_negative = bool(request.settings.ad_negative_prompt.strip())
    return replace(
        request,
        settings=settings,
        passes=[replace(of, model=request.model, settings=settings)],
        inputs=read_inputs(picture, mask, mask_options, lambda _: (settings.width, settings.height)),
        references=[],
        crop=None,
        controls=[],
        detailing=None,
        extras=request.extras._replace(upscale_model=None),
        preview_method="",
        prompt_embeds=None if has_own_prompt else request.prompt_embeds,
        negative_prompt_embeds=None if has_own_negative else request.negative_prompt_embeds,
        latents=None,
        output_type="pil",
    )
