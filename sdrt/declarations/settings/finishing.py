"""Settings for what follows the first pass: hires fix, a refiner, and an upscaler."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdrt.declarations.limits import MAX_SIDE, MAX_STEPS
from sdrt.declarations.table import declare
from sdrt.sampling.upscalers import UPSCALERS


@dataclass(frozen=True, kw_only=True)
class FinishingSettings:
    hires: bool = declare(
        False,
        "hires fix: enlarge the picture, and redraw it in a second pass",
        optional=True,
        a1111_field="enable_hr",
        other_names="hires_fix highres_fix",
    )
    hires_scale: float = declare(
        2.0,
        "how much to enlarge it, unless a size is given",
        limits=(1, 16),
        optional=True,
        needs="hires",
        a1111_label="Hires upscale",
        a1111_field="hr_scale",
    )
    hires_width: int = declare(
        0,
        "the enlarged width; alone, it keeps the proportions",
        limits=(0, MAX_SIDE),
        optional=True,
        needs="hires",
        a1111_field="hr_resize_x",
    )
    hires_height: int = declare(
        0,
        "the enlarged height, likewise",
        limits=(0, MAX_SIDE),
        optional=True,
        needs="hires",
        a1111_field="hr_resize_y",
    )
    hires_upscaler: str = declare(
        "Latent",
        "how to enlarge it; the name of an upscaler's file, or",
        choices=UPSCALERS,
        takes_other_values=True,
        needs="hires",
        a1111_label="Hires upscaler",
        a1111_field="hr_upscaler",
    )
    hires_steps: int = declare(
        0,
        "the steps of the second pass",
        usual="as steps",
        limits=(0, MAX_STEPS),
        optional=True,
        needs="hires",
        a1111_label="Hires steps",
        a1111_field="hr_second_pass_steps",
    )
    hires_denoising_strength: float = declare(
        0.7,
        "how much of the enlarged picture to redo",
        limits=(0.01, 1),
        needs="hires",
        a1111_label="Hires denoising strength",
        other_names="hires_strength",
    )
    hires_sigmas: Sequence[float] = declare(
        (),
        "the noise levels of the second pass, in place of its steps and strength",
        limits=(0, 100_000),
        needs="hires",
        a1111_label="Hires sigmas",
    )
    refiner_switch_at: float = declare(
        0.8,
        "the share of the timesteps after which the refiner takes over; 1 leaves it out",
        limits=(0, 1),
        optional=True,
        needs="refiner",
        a1111_label="Refiner switch at",
        other_names="denoising_end denoising_start high_noise_frac",
    )
    upscale_repeats: int = declare(
        1,
        "how many times to run the upscaler; 0 leaves it out",
        limits=(0, 8),
        needs="upscale_model",
        a1111_label="Upscale repeats",
    )
