"""What a request for a video has that one for a picture lacks: a length, and frames to begin and end with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS, Settings
from sdrt.errors import SettingError
from sdrt.families.base import Family
from sdrt.pictures.reading import fitted, read_picture
from sdrt.sampling.noise import Array

KEY_FRAMES = ("init_img", "end_img")
_FOR_PICTURES_ALONE = ("mask", "hires", "ad_only", "outpaint")


class KeyFrames(NamedTuple):
    first: Image.Image
    last: Image.Image | None

    def encode(self, model: Family, settings: Settings) -> Array:
        """Crop them to the clip's size, and let the model encode them."""
        first = fitted(self.first, settings.width, settings.height)
        last = fitted(self.last, settings.width, settings.height) if self.last else None
        return model.encode_key_frames(settings, first, last)


def read_key_frames(model: Family, call: Mapping[str, Any], given: Mapping[str, Any]) -> KeyFrames | None:
    """Refuse what suits only the other kind of model, and read the key frames if there are any."""
    if not model.makes_video:
        if "end_img" in call or given.get("video_frames", 0) > 1:
            raise SettingError(f"{model.name} models make pictures. For video, use one such as wan2.2-ti2v-5b.")
        return None
    for name in _FOR_PICTURES_ALONE:
        if name in call if name in PICTURES else given.get(name):
            raise SettingError(f"{name} ({(SETTINGS | PICTURES)[name].flag}) is for pictures; leave it out of a video")
    for name, which in zip(KEY_FRAMES, ("first", "last"), strict=True):
        if name in call and name not in model.key_frames:
            remedy = "wan2.2-i2v-a14b" if name == "end_img" else "wan2.2-ti2v-5b or wan2.2-i2v-a14b"
            raise SettingError(f"this model takes no {which} frame. Leave out {PICTURES[name].flag}, or use {remedy}.")
    if "init_img" not in call:
        if model.needs_key_frame:
            raise SettingError("this model animates a picture; give its first frame with init_img (-i)")
        return None
    if "end_img" in call and given.get("video_frames") == 1:
        raise SettingError("a clip with a first and a last frame needs more video_frames than 1")
    last = read_picture(call["end_img"], "white") if "end_img" in call else None
    return KeyFrames(read_picture(call["init_img"], "white"), last)


def with_whole_length(settings: Settings, model: Family) -> Settings:
    """Round the count of frames up to the next that the model can make."""
    if not model.makes_video:
        return settings
    return replace(
        settings, video_frames=settings.video_frames + (1 - settings.video_frames) % model.codec.time_reduction
    )


def stand_in_frame(model: Family) -> dict[str, Any]:
    """Make the argument without which some models take no request, for work to which the first frame is nothing."""
    if not model.needs_key_frame:
        return {}
    return {"init_img": Image.linear_gradient("L").resize((model.defaults["width"], model.defaults["height"]))}
