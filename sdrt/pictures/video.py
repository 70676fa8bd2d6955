"""A video, and its files: MP4 and WebM through PyAV, and animated WebP and GIF through Pillow."""

import importlib.util
import io
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sdrt.errors import SdrtError, SettingError
from sdrt.pictures.metadata import RECORD_KEYS, save_options
from sdrt.pictures.reading import open_picture


class Video(list[Image.Image]):
    """A list of frames, with their rate `fps`. Like a picture, it has `size`, and its seed and record in `info`."""

    def __init__(self, frames: Iterable[Image.Image], fps: int) -> None:
        super().__init__(frames)
        self.fps = fps
        self.info: dict[Any, Any] = {}

    @property
    def size(self) -> tuple[int, int]:
        return self[0].size

    def still(self, number: int) -> Image.Image:
        """Return a copy of one frame, with the video's record."""
        frame = self[number].copy()
        frame.info = dict(self.info)
        return frame


class _Container(NamedTuple):
    codec: str
    worst_factor: int  # the codec's constant rate factor for a quality of 0
    options: dict[str, str]
    codec_options: dict[str, str]


_CONTAINERS = {
    "MP4": _Container("libx264", 51, {"movflags": "use_metadata_tags"}, {}),
    "WEBM": _Container("libvpx-vp9", 63, {}, {"b": "0", "row-mt": "1", "cpu-used": "3"}),
}
VIDEO_FORMATS = {".mp4": "MP4", ".webm": "WEBM", ".webp": "WEBP", ".gif": "GIF"}
_BEST_FACTOR = 16  # for a quality of 100, where the eye sees no loss
_BT_709 = 1  # FFmpeg's number for the colours of HD video, which players assume unless they are told


def usual_suffix() -> str:
    """That of a video whose user names none."""
    return ".mp4" if importlib.util.find_spec("av") else ".webp"


def require_encoder(kind: str) -> None:
    """Raise unless this kind of file can be written."""
    if kind not in _CONTAINERS:
        return
    if not importlib.util.find_spec("av"):
        raise SdrtError(f"{kind} needs sdrt's extra `video`: `pip install av`. Or write .webp, .gif or frame-%03d.png.")
    import av

    if _CONTAINERS[kind].codec not in av.codecs_available:
        raise SdrtError(f"this PyAV has no {_CONTAINERS[kind].codec} for {kind}. Install its wheel, or write .webp.")


def encoded_video(video: Video, kind: str, metadata: bool, quality: int) -> bytes:
    file = io.BytesIO()
    if kind in _CONTAINERS:
        _write_with_pyav(
            video, file, kind, {key: video.info[key] for key in RECORD_KEYS if metadata and key in video.info}, quality
        )
        return file.getvalue()
    unit = 10 if kind == "GIF" else 1  # in milliseconds; rounding the moments, and not the durations, keeps the rate
    moments = [round(number * 1000 / video.fps / unit) * unit for number in range(len(video) + 1)]
    durations = [end - start for start, end in itertools.pairwise(moments)]
    first = video.still(0)
    options = save_options(first, kind) if metadata else {}
    first.save(
        file, kind, save_all=True, append_images=video[1:], duration=durations, loop=0, quality=quality, **options
    )
    return file.getvalue()


def _write_with_pyav(video: Video, file: io.BytesIO, kind: str, tags: dict[str, str], quality: int) -> None:
    require_encoder(kind)
    import av

    codec, worst_factor, options, codec_options = _CONTAINERS[kind]
    if any(side % 2 for side in video.size):
        raise SettingError(f"{kind} needs an even width and height; save this video as .webp")
    factor = round(worst_factor + (_BEST_FACTOR - worst_factor) * quality / 100)
    try:
        with av.open(file, "w", kind.lower(), options=options) as container:
            container.metadata.update({key: text.replace("\0", "") for key, text in tags.items()})
            stream: Any = container.add_stream(codec, video.fps, {"crf": str(factor), **codec_options})
            stream.width, stream.height = video.size
            stream.pix_fmt = "yuv420p"
            stream.codec_context.colorspace = stream.codec_context.color_primaries = _BT_709
            stream.codec_context.color_trc = _BT_709
            for picture in video:
                frame = av.VideoFrame.from_ndarray(np.asarray(picture.convert("RGB"))).reformat(
                    format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
                )
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise SdrtError(f"the video could not be encoded as {kind}: {error}") from None


def open_for_record(path: Path) -> Image.Image:
    """Open a picture. For an MP4 or a WebM file, make a blank one that has its record."""
    if VIDEO_FORMATS.get(path.suffix.lower()) not in _CONTAINERS:
        return open_picture(path)
    picture = Image.new("L", (1, 1))
    picture.info.update(_tags_of(path))
    return picture


def _tags_of(path: Path) -> dict[str, str]:
    if not importlib.util.find_spec("av"):
        raise SdrtError(f"reading {path.name} needs sdrt's extra `video`. Install it with `pip install av`.")
    import av

    try:
        # As a file, and of a named kind, so that no name or content makes FFmpeg open anything else.
        with (
            open(path, "rb") as file,
            av.open(file, "r", path.suffix[1:].lower(), metadata_errors="replace") as container,
        ):
            return {key.lower(): text for key, text in container.metadata.items()}
    except (OSError, av.FFmpegError) as error:
        raise SdrtError(f"cannot read {path} as a video: {error.strerror}. Check the path and the file.") from None
