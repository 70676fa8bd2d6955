"""The table of ADetailer's options, which `extra_ad_args` gives as KEY=VALUE with commas between them."""

from dataclasses import dataclass, replace

from sdrt.declarations import checking
from sdrt.declarations.limits import MAX_SIDE
from sdrt.declarations.settings import SETTINGS
from sdrt.declarations.table import declare, table_of
from sdrt.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class DetailOptions:
    input_size: int = declare(640, "the side of the square that the detector sees", limits=(32, 2048))
    confidence: float = declare(0.3, "the least score of a box", limits=(0, 1))
    nms: float = declare(0.45, "the overlap over which the less sure of two boxes is dropped", limits=(0, 1))
    max_detections: int = declare(100, "keep so many of the surest boxes", limits=(1, 1000))
    mask_min_ratio: float = declare(0, "the least share of the picture that a box covers", limits=(0, 1))
    mask_max_ratio: float = declare(1, "the greatest", limits=(0, 1))
    mask_k_largest: int = declare(0, "keep so many of the largest boxes", usual="all", limits=(0, 1000))
    sort_by: str = declare(
        "none",
        "the order of redrawing, if not the surest first",
        choices=("none", "left_to_right", "center_to_edge", "area"),
    )
    x_offset: int = declare(0, "move each box to the right", limits=(-MAX_SIDE, MAX_SIDE))
    y_offset: int = declare(0, "move it up", limits=(-MAX_SIDE, MAX_SIDE))
    dilate_erode: int = declare(4, "add so many pixels to its width and its height", limits=(-MAX_SIDE, MAX_SIDE))
    mask_mode: str = declare(
        "none", "redraw each box, all at once, or all the rest", choices=("none", "merge", "merge_invert")
    )
    mask_blur: float = declare(4, "soften the edge by so many pixels", limits=(0, 1024))
    inpaint_padding: int = declare(32, "the pixels around a box that the model sees", limits=(0, MAX_SIDE))


# The keys that stand for a setting of the redrawing.
_SETTING_KEYS = {
    "inpaint_width": "width",
    "inpaint_height": "height",
    "denoising_strength": "strength",
    "steps": "steps",
    "cfg_scale": "cfg_scale",
    "sample_method": "sampling_method",
    "scheduler": "scheduler",
}
DETAIL_KEYS = table_of(DetailOptions) | {key: SETTINGS[name] for key, name in _SETTING_KEYS.items()}


def read_detail_options(text: str) -> tuple[DetailOptions, dict[str, object]]:
    """Return the options, and the settings that differ from the picture's."""
    values = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.lower().partition("="))
        if key not in DETAIL_KEYS:
            raise SettingError(f"extra_ad_args has no key {key!r:.40}; it takes {', '.join(DETAIL_KEYS)}, as KEY=VALUE")
        values[key] = checking.from_text(replace(DETAIL_KEYS[key], name=f"{key} in extra_ad_args"), value)
    settings = {name: values.pop(key) for key, name in _SETTING_KEYS.items() if key in values}
    options = DetailOptions(**values)
    if options.input_size % 32:
        raise SettingError(f"input_size in extra_ad_args must be a multiple of 32, got {options.input_size}")
    return options, settings
