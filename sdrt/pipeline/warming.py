"""Running a model before it is needed, so that its weights are loaded and its kernels compiled, tuned and captured."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from sdrt.errors import OutOfMemoryError
from sdrt.pictures.inputs import Size
from sdrt.pipeline.clips import stand_in_frame
from sdrt.pipeline.pipeline import Pipeline
from sdrt.pipeline.run import Run

_SMALL = {"width": 64, "height": 64, "video_frames": 1, "steps": 1, "hires": False, "upscale_repeats": 0}
_STEPS = 3  # a plan is tuned on its first run and captured on its second, and a refiner takes the last


def warm_up(pipeline: Pipeline, settings: Mapping[str, Any], sizes: Sequence[Size]) -> None:
    """Make a picture of each size in a few steps. With no size, a GPU takes the usual one and the CPU a small one."""
    settings = {**settings, "steps": _STEPS, "hires_steps": _STEPS}
    for width, height in sizes:
        _make_picture(pipeline, settings | {"width": width, "height": height})
    if sizes:
        return
    if pipeline.device.kind != "cpu":
        try:
            return _make_picture(pipeline, settings)
        except OutOfMemoryError:
            logging.getLogger("sdrt").warning("the default size does not fit, so a small one is prepared for")
    probe(pipeline)


def probe(pipeline: Pipeline) -> None:
    """Make a very small picture, which shows whether the devices work."""
    _make_picture(pipeline, _SMALL)


def _make_picture(pipeline: Pipeline, settings: Mapping[str, Any]) -> None:
    arguments = {**settings, "prompt": "a red kite", "batch_count": 1, "sigmas": None, "hires_sigmas": None}
    arguments |= stand_in_frame(pipeline.loaded.model)
    list(pipeline.fulfil(pipeline.checked(arguments), Run()))
