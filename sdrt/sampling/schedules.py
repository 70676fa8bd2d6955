"""Schedules: which noise levels to visit."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import SettingError
from sdrt.sampling.levels import Levels

_RHO = 7
_LCM_GRID = 50  # the timesteps that latent consistency models are distilled on


class Step(NamedTuple):
    sigma: float
    next_sigma: float
    ddim_sigma: float  # where DDIM aims, which need not be where the next step starts


def _steps(sigmas: Iterable[float]) -> list[Step]:
    return [Step(now, then, then) for now, then in itertools.pairwise([*map(float, sigmas), 0.0])]


def discrete(levels: Levels, count: int) -> list[Step]:
    """Timesteps evenly spaced from the last to the first."""
    return _steps(levels.sigma(np.linspace(len(levels.sigmas) - 1, 0, count)))


def sgm_uniform(levels: Levels, count: int) -> list[Step]:
    """As `discrete`, with the first timestep standing for no noise."""
    return _steps(levels.sigma(np.linspace(len(levels.sigmas) - 1, 0, count, endpoint=False)))


def simple(levels: Levels, count: int) -> list[Step]:
    """Whole timesteps, counted back from the last."""
    return _steps(levels.sigmas[-1 - np.arange(count) * len(levels.sigmas) // count])


def trailing(levels: Levels, count: int) -> list[Step]:
    """As `simple`, but rounded to the nearest."""
    total = len(levels.sigmas)
    timesteps = np.round(np.arange(total, 0, -total / count))[:count].astype(int) - 1
    return _strided(levels, timesteps, total // count)


def leading(levels: Levels, count: int) -> list[Step]:
    """Whole timesteps, counted up from the first by a spacing that is rounded down."""
    stride = len(levels.sigmas) // count
    return _strided(levels, np.arange(count)[::-1] * stride + levels.steps_offset, stride)


def leading_dpm(levels: Levels, count: int) -> list[Step]:
    """`leading` as diffusers' DPM solvers have it: spaced for one step more, and without the lowest timestep."""
    stride = max(len(levels.sigmas) // (count + 1), 1)
    return _steps(
        step.sigma for step in _strided(levels, np.arange(count, 0, -1) * stride + levels.steps_offset, stride)
    )


def _strided(levels: Levels, timesteps: NDArray[np.int_], stride: int) -> list[Step]:
    """Steps through whole timesteps. As in diffusers, DDIM aims one `stride` below each."""
    timesteps = np.unique(np.minimum(timesteps, len(levels.sigmas) - 1))[::-1]
    aims = [float(levels.sigmas[t]) if t >= 0 else levels.ddim_end for t in timesteps - stride]
    return [step._replace(ddim_sigma=aim) for step, aim in zip(_steps(levels.sigmas[timesteps]), aims, strict=True)]


def karras(levels: Levels, count: int) -> list[Step]:
    """Karras and others, 2022, equation 5."""
    highest, lowest = levels.sigmas[[-1, 0]] ** (1 / _RHO)
    return _steps(np.linspace(highest, lowest, count) ** _RHO)


def exponential(levels: Levels, count: int) -> list[Step]:
    return _steps(np.geomspace(levels.sigmas[-1], levels.sigmas[0], count))


def lcm(levels: Levels, count: int) -> list[Step]:
    grid = max(count, _LCM_GRID)
    return _steps(levels.sigmas[-1 - np.arange(count) * grid // count * len(levels.sigmas) // grid])


def flow(levels: Levels, count: int) -> list[Step]:
    """Equal steps in time, from 1 to 0."""
    return _steps(levels.flow_sigmas(count))


def sd3(levels: Levels, count: int) -> list[Step]:
    """Time ends at the lowest sigma, which is thus shifted twice."""
    return _steps(levels.sigma(np.linspace(1, levels.sigmas[0], count) * len(levels.sigmas) - 1))


def moss(levels: Levels, count: int) -> list[Step]:
    """As `sd3`, with the sigmas rounded and repeats dropped."""
    sigmas = np.array([step.sigma for step in sd3(levels, count)])
    return _steps(dict.fromkeys(np.maximum(sigmas.round(3), 0.001)))


_ALL = (discrete, karras, exponential, simple, sgm_uniform, trailing, leading, leading_dpm, lcm, flow, sd3, moss)
SCHEDULES: dict[str, Callable[[Levels, int], list[Step]]] = {schedule.__name__: schedule for schedule in _ALL}
SCHEDULES |= {"flux": flow, "flux2": flow}  # stable-diffusion.cpp's names
# As in diffusers, these start from what the network sees as pure noise, whatever the solver.
UNIT_START = ("leading", "leading_dpm")


def plan_steps(name: str, levels: Levels, count: int) -> list[Step]:
    """The steps of the schedule with this name."""
    if count > len(levels.sigmas):
        raise SettingError(f"steps must be at most {len(levels.sigmas)}, the levels that this model knows; got {count}")
    return SCHEDULES[name](levels, count)
