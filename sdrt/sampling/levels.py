"""The noise levels that a network was trained on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError

_SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012}
_CLASS_DEFAULTS: dict[str, Mapping[str, Any]] = {  # where a scheduler class differs from the rest
    **{f"{x}Scheduler": _SD_BETAS for x in ("HeunDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete", "DPMSolverSDE")},
    **{f"{x}Scheduler": {**_SD_BETAS, "beta_schedule": "scaled_linear"} for x in ("LCM", "TCD")},
}


@dataclass(frozen=True)
class Levels:
    sigmas: NDArray[np.float64]  # one for each timestep, rising
    ddim_end: float = 0  # the noise that DDIM leaves after its last step
    steps_offset: int = 0  # added to each timestep of a `leading` schedule
    tuned_as: str = ""  # sd or sdxl, if the schedules that were optimised for that model suit this one
    pixels: int = 1024**2  # of the picture, which a few schedules follow
    least_signal: ClassVar[float] = 1e-4

    def sigma(self, timestep: Any) -> NDArray[np.float64]:
        """Between timesteps, log(sigma) is taken to be linear."""
        return np.exp(np.interp(timestep, np.arange(len(self.sigmas)), np.log(self.sigmas)))

    def timestep(self, sigma: float) -> float:
        return float(np.interp(np.log(sigma), np.log(self.sigmas), np.arange(len(self.sigmas))))

    def flow_sigmas(self, count: int) -> NDArray[np.float64]:
        """The sigmas of equal steps in time, from 1 to 0."""
        return self.sigma(np.linspace(1, 0, count, endpoint=False) * len(self.sigmas) - 1)

    def signal(self, sigma: float) -> float:
        """A sample is signal * clean + sigma * noise."""
        return 1

    def log_snr(self, sigma: float) -> float:
        """The logarithm of signal / sigma. It is kept finite where a flow starts."""
        return math.log(max(self.signal(sigma), self.least_signal) / sigma)

    def deviation(self, sigma: float) -> float:
        """What a sample is divided by before the network sees it."""
        return math.hypot(1, sigma)


@dataclass(frozen=True)
class FlowLevels(Levels):
    """Rectified flow (Liu and others, 2022): a straight line from the clean sample at sigma 0 to noise at 1."""

    shift: float = 1
    terminal: float = 0  # if it is set, the flow schedule is stretched to end there
    times: tuple[float, ...] = ()  # of the steps that the model was distilled for

    def flow_sigmas(self, count: int) -> NDArray[np.float64]:
        """Another number of steps than it was distilled for follows the same curve."""
        sigmas = super().flow_sigmas(count)
        if self.times:
            places = np.linspace(0, len(self.times), count, endpoint=False)
            sigmas = shifted(np.interp(places, range(len(self.times) + 1), [*self.times, 0]), self.shift)
        if self.terminal and sigmas[-1] < 1:
            sigmas = 1 - (1 - sigmas) * (1 - self.terminal) / (1 - sigmas[-1])
        return sigmas

    def sigma(self, timestep: Any) -> NDArray[np.float64]:
        return shifted((np.asarray(timestep) + 1) / len(self.sigmas), self.shift)

    def timestep(self, sigma: float) -> float:
        return sigma

    def signal(self, sigma: float) -> float:
        return 1 - sigma

    def deviation(self, sigma: float) -> float:
        return 1


class WholeTimestepLevels(FlowLevels):
    """Wan's UniPC starts just below 1, and rounds the time that the network is told down to a whole timestep."""

    least_signal = 1e-6

    def timestep(self, sigma: float) -> float:
        count = len(self.sigmas)
        return min(math.floor(sigma * count), count - 1) / count


def shifted(time: NDArray[np.float64], shift: float) -> NDArray[np.float64]:
    return shift * time / (1 + (shift - 1) * time)


def flow_levels(shift: float, terminal: float = 0, times: tuple[float, ...] = ()) -> FlowLevels:
    """A shift above 1 spends more of the steps at high noise (Esser and others, 2024)."""
    return FlowLevels(shifted(np.arange(1, 1001) / 1000, shift), shift=shift, terminal=terminal, times=times)


def trained_levels(config: Mapping[str, Any]) -> Levels:
    """From the configuration of a diffusers scheduler, with that library's defaults."""
    config = {**_CLASS_DEFAULTS.get(str(config.get("_class_name")), {}), **config}
    count, kind = config.get("num_train_timesteps", 1000), config.get("beta_schedule", "linear")
    first, last = config.get("beta_start", 1e-4), config.get("beta_end", 0.02)
    if not isinstance(count, int) or not 1 < count <= 100_000:
        raise ModelError(f"the scheduler's num_train_timesteps is {count!r:.80}. Mend its configuration.")
    if config.get("trained_betas") is not None:
        betas = np.array(config["trained_betas"], float)
    elif kind == "linear":
        betas = np.linspace(first, last, count)
    elif kind == "scaled_linear":
        betas = np.linspace(first**0.5, last**0.5, count) ** 2
    elif kind == "squaredcos_cap_v2":
        signal = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    else:
        raise ModelError(
            f"the scheduler's beta_schedule is {kind!r}; sdrt knows linear, scaled_linear, squaredcos_cap_v2"
        )
    if betas.ndim != 1 or not betas.size or not ((betas > 0) & (betas < 1)).all():
        raise ModelError("the scheduler's betas must lie between 0 and 1. Mend its configuration.")
    signal = np.cumprod(1 - betas)
    if config.get("rescale_betas_zero_snr"):
        root = np.sqrt(signal)
        signal = np.maximum(((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2, 2.0**-24)  # keeps sigma finite
    sigmas = np.sqrt((1 - signal) / signal)
    ddim_end = 0 if config.get("set_alpha_to_one", True) else float(sigmas[0])
    offset = config.get("steps_offset", 0)
    if not isinstance(offset, int) or not 0 <= offset < len(sigmas):
        raise ModelError(f"the scheduler's steps_offset is {offset!r:.80}. Mend its configuration.")
    return Levels(sigmas, ddim_end, offset)
