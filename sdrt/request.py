"""One call of `generate`, with its pictures read and its LoRAs found."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import SettingError
from sdrt.pictures.reading import PictureSource, fitted, read_picture
from sdrt.sampling.noise import Array
from sdrt.settings import Settings, resolve
from sdrt.text.tags import split_lora_tags
from sdrt.weights.named_files import find_lora


@dataclass(frozen=True)
class Request:
    settings: Settings  # without the LoRAs' tags
    loras: list[tuple[Path, float]]
    pixels: Array | None
    mask: NDArray[np.bool_] | None  # true where to paint
    recorded: dict[str, Any]  # the arguments that have a bearing on the picture


def read_request(
    asked: Mapping[str, Any],
    init_img: "PictureSource | None",
    mask: "PictureSource | None",
    defaults: Mapping[str, Any],
    size_multiple: int,
    lora_folder: Path,
) -> Request:
    if mask is not None and init_img is None:
        raise SettingError("a mask needs a picture to paint on; give one with init_img (-i)")
    picture = None if init_img is None else read_picture(init_img, "white")
    size = dict(zip(("width", "height"), picture.size, strict=True)) if picture else {}
    settings = resolve(asked, {**defaults, **size}, size_multiple)
    inputs = [picture, None if mask is None else read_picture(mask, "black")]
    pixels, painted = (None if x is None else fitted(x, settings.width, settings.height) for x in inputs)

    used = {
        "batch_count": False,
        "strength": picture is not None,
        "clip_skip": settings.clip_skip > 0,
        "guidance": "guidance" in defaults,
        "flow_shift": "flow_shift" in defaults and settings.flow_shift > 0,
    }
    recorded = {name: value for name, value in dataclasses.asdict(settings).items() if used.get(name, True)}
    sources = {"init_img": init_img, "mask": mask}
    recorded |= {name: os.fspath(x) for name, x in sources.items() if isinstance(x, str | os.PathLike)}

    text, strengths = split_lora_tags(settings.prompt)
    negative, misplaced = split_lora_tags(settings.negative_prompt)
    if misplaced:
        raise SettingError("a LoRA changes the whole model, so its tag belongs in the prompt; use a negative strength")
    return Request(
        dataclasses.replace(settings, prompt=text, negative_prompt=negative),
        [(find_lora(name, lora_folder), strength) for name, strength in strengths.items()],
        pixels,
        None if painted is None else painted.mean(0) > 0,
        recorded,
    )
