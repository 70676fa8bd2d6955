"""Where sampling starts when it starts from a picture."""

import math

import numpy as np

from sdrt.sampling.levels import Levels
from sdrt.sampling.schedules import Step

_FINE_SCHEDULE = 10  # with this many steps, whole steps tell strengths apart well enough


def steps_for_strength(schedule: list[Step], levels: Levels, strength: float) -> list[Step]:
    """Keep the last floor(steps * strength) + 1 steps, and start the first at the noise that the strength asks for.

    That noise rises with the strength, from the model's least at 0 to the schedule's most at 1 alone. In between, it
    is the level of stable-diffusion.cpp's first step wherever steps * strength is a whole number.
    """
    count = len(schedule)
    share = round(float(np.float32(count) * np.float32(strength)), 5)  # in F32, as there
    kept = schedule[-min(count, math.floor(share) + 1) :]
    if count >= _FINE_SCHEDULE:
        share = math.floor(share)

    # How many steps before the end to start: one more than the share, easing to none at 0 and to all of them at 1.
    whole = range(1, count - 1)
    distance = float(np.interp(share, [0, *whole, count], [0, *(steps + 1 for steps in whole), count]))
    if len(kept) > 1 and distance == len(kept) - 1:  # the first step would have no length
        return kept[1:]
    if distance == len(kept):
        return kept
    rising = [0, *(step.sigma for step in reversed(schedule))]
    timesteps = np.interp(rising, levels.sigmas, np.arange(len(levels.sigmas)))
    sigma = float(levels.sigma(np.interp(distance, np.arange(count + 1), timesteps)))
    return [kept[0]._replace(sigma=sigma), *kept[1:]]
