"""Schedules: which noise levels to visit."""

import functools
import importlib.resources
import itertools
import math
import statistics
import tomllib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import SettingError
from sdrt.sampling.levels import FlowLevels, Levels, flow_levels, shifted

_RHO = 7
_BETA = 0.6  # both parameters of the beta schedule's distribution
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


def _whole_timesteps(levels: Levels, shares: NDArray[np.float64]) -> list[Step]:
    """Visit the timesteps nearest to these shares of the last, each once."""
    timesteps = np.rint(shares.round(9) * (len(levels.sigmas) - 1)).astype(int)
    return _steps(levels.sigmas[list(dict.fromkeys(timesteps))])


def beta(levels: Levels, count: int) -> list[Step]:
    """Timesteps at the quantiles of a beta distribution, which crowd at both ends: Lee and others, 2024."""
    powers = np.linspace(0, 0.5**_BETA, 4097)  # over x ** _BETA, the density of the lower half is smooth
    density = (1 - ((powers[1:] + powers[:-1]) / 2) ** (1 / _BETA)) ** (_BETA - 1)
    mass = np.concatenate([[0], np.cumsum(density) / density.sum() / 2])
    quantiles = np.linspace(1, 0, count, endpoint=False)
    from_nearer_end = np.interp(np.minimum(quantiles, 1 - quantiles), mass, powers) ** (1 / _BETA)
    return _whole_timesteps(levels, np.where(quantiles > 0.5, 1 - from_nearer_end, from_nearer_end))


def smoothstep(levels: Levels, count: int) -> list[Step]:
    """Much as `beta`, by the cubic 3t² - 2t³."""
    time = np.linspace(1, 0, count, endpoint=False)
    return _whole_timesteps(levels, time**2 * (3 - 2 * time))


def kl_optimal(levels: Levels, count: int) -> list[Step]:
    """Equal steps in arctan(sigma): Sabour, Fidler and Kreis, 2024, theorem 3.1."""
    highest, lowest = np.arctan(levels.sigmas[[-1, 0]])
    return _steps(np.tan(np.linspace(highest, lowest, count)))


def bong_tangent(levels: Levels, count: int) -> list[Step]:
    """Two arcs of an arctangent, which meet halfway down after three fifths of the steps."""
    highest, lowest = levels.sigmas[[-1, 0]]
    middle = (highest + lowest) / 2
    points = count + 2
    pivot = int(points * 0.6)

    def arc(places: NDArray[np.int_], start: float, end: float) -> NDArray[np.float64]:
        angles = np.arctan(places * 8 / points)
        return np.interp(angles[:-1], angles[[0, -1]], [start, end])

    sigmas = [*arc(np.arange(-pivot, 0), highest, middle), *arc(np.arange(points - pivot), middle, lowest)]
    return _steps(sigmas if count > 1 else [highest])


@functools.cache
def _published() -> dict[str, Any]:
    return tomllib.loads((importlib.resources.files("sdrt.sampling") / "published_schedules.toml").read_text("utf-8"))


def _resampled(sigmas: Sequence[float], levels: Levels, count: int) -> list[Step]:
    """Follow a published schedule's curve, in log(sigma), with another number of steps."""
    places = np.linspace(0, len(sigmas), count, endpoint=False)
    return _steps(np.exp(np.interp(places, range(len(sigmas) + 1), np.log([*sigmas, levels.sigmas[0]]))))


def ays(levels: Levels, count: int) -> list[Step]:
    """Align Your Steps."""
    _require(bool(levels.tuned_as), "ays", "SD and SDXL")
    return _resampled(_published()["ays"][levels.tuned_as], levels, count)


def gits(levels: Levels, count: int) -> list[Step]:
    """Geometry-inspired time scheduling."""
    _require(bool(levels.tuned_as), "gits", "SD and SDXL")
    return _resampled(min(_published()["gits"], key=lambda row: abs(len(row) - count)), levels, count)


def ltx2(levels: Levels, count: int) -> list[Step]:
    """LTX-2's: a shift that grows with the picture, stretched to end at 0.1."""
    _require(isinstance(levels, FlowLevels), "ltx2", "flow models")
    tokens = min(levels.pixels, 2048**2) / 16**2
    return flow(flow_levels(math.exp(0.95 + (2.05 - 0.95) * (tokens - 1024) / (4096 - 1024)), terminal=0.1), count)


def logit_normal(levels: Levels, count: int) -> list[Step]:
    """The quantiles of a logit-normal distribution, shifted by the picture's side over 512."""
    _require(isinstance(levels, FlowLevels), "logit_normal", "flow models")
    logits = np.array([statistics.NormalDist(0, 1.75).inv_cdf(1 - i / count) for i in range(1, count)])
    sigmas = shifted(1 / (1 + np.exp(-logits)), math.sqrt(levels.pixels) / 512)
    lowest, highest = 1 / (1 + np.exp([7.5, -9]))
    return _steps(dict.fromkeys(np.clip([1, *sigmas], lowest, highest)))


def _require(suits: bool, name: str, models: str) -> None:
    if not suits:
        raise SettingError(f"the scheduler {name} is for {models} alone. Choose another, such as beta or simple.")


_ALL = (
    *(discrete, karras, exponential, simple, sgm_uniform, trailing, leading, leading_dpm, lcm, flow, sd3, moss),
    *(beta, smoothstep, kl_optimal, bong_tangent, ays, gits, ltx2, logit_normal),
)
SCHEDULES: dict[str, Callable[[Levels, int], list[Step]]] = {schedule.__name__: schedule for schedule in _ALL}
SCHEDULES |= {"normal": discrete, "flux": flow, "flux2": flow}  # other tools' names
# As in diffusers, these start from what the network sees as pure noise, whatever the solver.
UNIT_START = ("leading", "leading_dpm")


def plan_steps(name: str, levels: Levels, count: int) -> list[Step]:
    """The steps of the schedule with this name."""
    if count > len(levels.sigmas):
        raise SettingError(f"steps must be at most {len(levels.sigmas)}, the levels that this model knows; got {count}")
    return SCHEDULES[name](levels, count)


def given_steps(sigmas: Sequence[float], levels: Levels) -> list[Step]:
    """The steps through noise levels that a user gave. They end at 0, whether or not the list does."""
    if isinstance(levels, FlowLevels) and sigmas[0] > 1:
        raise SettingError(f"a flow model's sigmas run from 1 to 0, and these start at {sigmas[0]:g}. Give lower ones.")
    return _steps(sigma for sigma in sigmas if sigma)
