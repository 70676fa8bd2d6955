"""Planning a request's memory by rehearsing the recipe, and saying what would fit if it does not."""

import math
from dataclasses import replace

from sdrt.declarations.checking import rounded_size
from sdrt.errors import OutOfMemoryError
from sdrt.graph.padding import circular
from sdrt.pipeline import recipe
from sdrt.pipeline.clips import with_whole_length
from sdrt.pipeline.loaded import LoadedModel
from sdrt.pipeline.memory.report import MemoryPlan, shortage
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Rehearsal
from sdrt.weights.retype import storage_type

_SMALLER_TYPES = ("f16", "q8_0", "q4_K", "q4_0")  # to suggest when a model does not fit
_HALVINGS = 10  # of a clip, likewise
_HOST_BYTES_PER_PIXEL = 64  # for the arrays that a picture goes through
_HOST_BYTES_PER_LATENT_VALUE = 64  # for those of a clip's steps


def rehearse(loaded: LoadedModel, request: Request) -> MemoryPlan:
    """Place the networks for a request whose LoRAs are applied. The plan may not fit."""
    last = request.passes[-1].settings  # which is the largest
    host_bytes = _HOST_BYTES_PER_PIXEL * request.batch_size * last.width * last.height
    if request.inputs and request.inputs.canvas:  # that, and each result, in Pillow's four bytes
        host_bytes += 4 * (1 + request.batch_size) * math.prod(request.inputs.result_size)
    if request.detailing:  # the picture, its mask and the result, and a region's arrays
        region_pixels = [each.settings.width * each.settings.height for each in request.detailing.passes if each]
        host_bytes += 16 * math.prod(request.size) + _HOST_BYTES_PER_PIXEL * max(region_pixels, default=0)
    if request.frames:
        host_bytes += 4 * request.frames * math.prod(request.size)
        host_bytes += _HOST_BYTES_PER_LATENT_VALUE * math.prod(request.passes[0].latent_shape)
    with circular(request.settings.circular_axes):
        return loaded.planner.plan(lambda: list(recipe.generate(request, Rehearsal())), host_bytes)


def plan_request(loaded: LoadedModel, request: Request) -> MemoryPlan:
    """Do as `rehearse` does, but raise if the plan does not fit."""
    plan = rehearse(loaded, request)
    if not plan.too_large:
        return plan
    remedy = "No weight type would fit: use a smaller size, or another device."
    if request.frames and (smaller := _smaller_clip(loaded, request)):
        raise OutOfMemoryError(shortage(plan, f"A smaller clip would fit: {smaller}."))
    for name in _SMALLER_TYPES:
        if _fits_in_type(loaded, request, name):
            remedy = f"--type {name} would fit, and runs fastest from a file that `sdrt convert` has made."
            break
    raise OutOfMemoryError(shortage(plan, remedy))


def _smaller_clip(loaded: LoadedModel, request: Request) -> str:
    """Find the flags of a clip that fits, by halving its length and its area in turn. Empty if none does."""
    model, settings = request.model, request.settings
    for turn in range(_HALVINGS):
        if turn % 2:
            sides = (round(side * 0.5**0.5) for side in (settings.width, settings.height))
            width, height = rounded_size(next(sides), next(sides), model.size_multiple)
            settings = replace(settings, width=width, height=height)
        else:
            settings = with_whole_length(replace(settings, video_frames=settings.video_frames // 2 + 1), model)
        passes = [replace(each, settings=settings) for each in request.passes]
        smaller = replace(request, settings=settings, passes=passes, latents=None)
        steps_alone = replace(smaller, output_type="latent")  # which are far quicker to rehearse
        if not rehearse(loaded, steps_alone).too_large and not rehearse(loaded, smaller).too_large:
            return f"-W {settings.width} -H {settings.height} --video-frames {settings.video_frames}"
    return ""


def _fits_in_type(loaded: LoadedModel, request: Request, name: str) -> bool:
    smaller = LoadedModel(loaded.blueprint, storage_type(name))
    smaller.adapters.apply(request.loras)
    passes = []
    for each in request.passes:
        model = smaller.refiner if each.continues and smaller.refiner else smaller.model
        passes.append(replace(each, model=model))
    request = replace(request, model=smaller.model, add_ons=smaller.add_ons, passes=passes)
    return not rehearse(smaller, request).too_large
