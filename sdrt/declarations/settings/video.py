"""The settings of video models."""

from dataclasses import dataclass

from sdrt.declarations.limits import MAX_FRAMES, MAX_STEPS
from sdrt.declarations.table import declare


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    video_frames: int = declare(
        0,
        "the length of a clip; rounded up to what the model can make",
        usual="the model's",
        limits=(0, MAX_FRAMES),
        optional=True,
        a1111_label="Frames",
        other_names="frames num_frames n_frames frame_num video_length",
    )
    fps: int = declare(
        0,
        "the frames a second at which it is played",
        usual="the model's",
        limits=(0, 100),
        optional=True,
        a1111_label="FPS",
        other_names="frame_rate framerate",
    )
    moe_boundary: float = declare(
        0.0,
        "the noise level from which a model with two experts uses that for high noise",
        usual="the model's",
        limits=(0, 1),
        optional=True,
        a1111_label="MoE boundary",
        other_names="boundary boundary_ratio",
    )
    high_noise_steps: int = declare(
        0,
        "in place of that, how many steps it takes before the others",
        limits=(-1, MAX_STEPS),
        optional=True,
        a1111_label="High-noise steps",
    )
    high_noise_cfg_scale: float = declare(
        0.0,
        "its classifier-free guidance",
        usual="cfg_scale if that is given, otherwise the model's",
        limits=(0, 1000),
        optional=True,
        a1111_label="High-noise CFG scale",
    )
