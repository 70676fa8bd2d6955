"""Step caches: each answers some of a pass's calls of the network from what earlier calls gave.

A change is mean |new - old| / mean |old|. A cache serves one picture, and keeps state for each branch of guidance.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdrt.errors import SettingError
from sdrt.sampling.denoiser import Call, Denoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import PREDICTIONS


class Option(NamedTuple):
    """One key of `cache_option`. A whole default means that it takes whole numbers."""

    default: float
    least: float
    most: float


class StepCache:
    """A cache for one pass of one picture. This plain one skips nothing."""

    name: ClassVar[str] = ""
    OPTIONS: ClassVar[Mapping[str, Option]] = {}

    def __init__(self, options: Mapping[str, Any], steps: range) -> None:
        self.options = options
        self.steps = steps
        self.step = 0  # counted from this pass's first
        self.calls = 0  # of the network, one for each branch
        self.skipped = 0  # of those
        self._denoiser: Denoiser | None = None

    def at_step(self, number: int) -> Callable[[Call], list[Array]]:
        """Begin the step with this `number`, and return what stands in for `Call.run`."""
        self.step = number - self.steps.start
        return self._answer

    def _answer(self, call: Call) -> list[Array]:
        if call.denoiser is not self._denoiser:  # the prompt has changed
            self._denoiser = call.denoiser
            self.forget()
        self.calls += len(call.branches)
        return self.outputs(call)

    def forget(self) -> None:
        """Start with nothing cached."""

    def outputs(self, call: Call) -> list[Array]:
        """Return the network's output for each branch, or a guess at it."""
        return call.run()

    def report(self) -> None:
        """Log how many steps' worth of calls were skipped."""
        if self.name and self.calls:
            saved = round(len(self.steps) * self.skipped / self.calls, 1)
            logging.getLogger("sdrt").info("%s saved %g of %d steps", self.name, saved, len(self.steps))


@dataclass
class _Residuals:
    """What the blocks added to one branch's stream, when they all last ran. Both are arrays on the device."""

    first_block: Any = None
    other_blocks: Any = None


class FirstBlockCache(StepCache):
    """Runs the first block. If what that adds has hardly changed, it reuses what the other blocks added."""

    name = "firstblock"
    OPTIONS: ClassVar = {"threshold": Option(0.05, 0, 10), "warmup": Option(0, 0, 1000)}

    def forget(self) -> None:
        self._residuals: defaultdict[int, _Residuals] = defaultdict(_Residuals)

    def outputs(self, call: Call) -> list[Array]:
        stages = call.denoiser.stages
        if not stages:
            raise SettingError("this model's denoiser has no stages for firstblock; use the cache_mode easycache")
        [latent] = call.network_input
        timestep = np.array(call.timestep, np.float32, ndmin=1)
        outputs = []
        for number, branch in enumerate(call.branches):
            cached = self._residuals[number]
            state, residual = stages.first_block(latent, timestep, *branch)
            if stages.rehearsing:
                stages.rehearse(state, residual, kept_residuals=2 * len(call.branches))
            may_skip = cached.first_block is not None and self.step >= self.options["warmup"]
            if may_skip and stages.change(residual, cached.first_block) < self.options["threshold"]:
                self.skipped += 1
                output = stages.finish_with(state, cached.other_blocks)
            else:
                cached.first_block = residual
                output, cached.other_blocks = stages.other_blocks(state)
            outputs.append(output)
            del state, residual  # before the next branch's take their memory
        return [np.asarray(output) for output in outputs]


class EasyCache(StepCache):
    """Predicts the velocity's change from the sample's (Zhou and others, 2025).

    While the sum of those predictions is small, the velocity moves just as the sample does. As in
    stable-diffusion.cpp and ComfyUI, the prompt's branch decides for all, and the sample's change is
    measured from the last full step.
    """

    name = "easycache"
    OPTIONS: ClassVar = {
        "threshold": Option(0.2, 0, 10),
        "warmup": Option(0, 0, 1000),
        "start": Option(0.15, 0, 1),
        "end": Option(0.95, 0, 1),
    }

    def forget(self) -> None:
        self._last: _FullStep | None = None
        self._rate: float | None = None  # the velocity's relative change, for a unit of the sample's
        self._predicted_change = 0.0

    def outputs(self, call: Call) -> list[Array]:
        flow = _AsFlow(call)
        last = self._last
        moved = flow.sample - last.sample if last else np.zeros_like(flow.sample)
        if last and self._rate is not None and self._may_skip():
            self._predicted_change += self._rate * _magnitude(moved)
            if self._predicted_change < self.options["threshold"]:
                self.skipped += len(call.branches)
                return [flow.output(velocity + moved) for velocity in last.velocities]

        outputs = call.run()
        velocities = [flow.velocity(output) for output in outputs]
        divisor = _magnitude(moved) * _magnitude(velocities[0])
        self._rate = _magnitude(velocities[0] - last.velocities[0]) / divisor if last and divisor else None
        self._last = _FullStep(flow.sample, velocities)
        self._predicted_change = 0.0
        return outputs

    def _may_skip(self) -> bool:
        count = len(self.steps)
        is_within = self.options["start"] <= self.step / count and (self.step + 1) / count <= self.options["end"]
        return is_within and self.step >= self.options["warmup"]


class _FullStep(NamedTuple):
    sample: Array
    velocities: list[Array]  # of each branch


class _AsFlow:
    """A call in the terms of a rectified flow, whose sample is (1 - t) * clean + t * noise.

    A prediction of the noise hardly changes at high noise, even while the picture that it implies
    does. So every kind of model is cached by its velocity, noise - clean.
    """

    def __init__(self, call: Call) -> None:
        scale = call.denoiser.levels.signal(call.sigma) + call.sigma
        self.sample = call.x / scale
        self._t = call.sigma / scale
        # The clean estimate is linear in the network's output.
        predict = PREDICTIONS[call.denoiser.prediction]
        self._offset = predict(call.x, np.zeros_like(call.x), call.sigma)
        self._slope = predict(np.zeros(1, np.float32), np.ones(1, np.float32), call.sigma)

    def velocity(self, output: Array) -> Array:
        clean = self._offset + self._slope * output
        return (self.sample - clean) / self._t

    def output(self, velocity: Array) -> Array:
        clean = self.sample - self._t * velocity
        return (clean - self._offset) / self._slope


def _magnitude(values: Array) -> float:
    return float(np.abs(values).mean())


class TaylorSeer(StepCache):
    """Extrapolates the network's output by its finite differences (Liu and others, 2025).

    This is diffusers' `use_lite_mode`. Like that, it counts calls of the network, and not steps.
    """

    name = "taylorseer"
    OPTIONS: ClassVar = {"warmup": Option(3, 2, 1000), "interval": Option(5, 1, 1000), "order": Option(1, 0, 4)}

    def forget(self) -> None:
        self._call = -1
        self._last_full_call = 0
        self._derivatives: list[Array] = []  # of all branches' outputs, from the 0th on

    def outputs(self, call: Call) -> list[Array]:
        self._call += 1
        distance = self._call - self._last_full_call
        warmup = self.options["warmup"]
        if self._call >= warmup and (self._call - warmup - 1) % self.options["interval"]:
            self.skipped += len(call.branches)
            terms = [value * (distance**n / math.factorial(n)) for n, value in enumerate(self._derivatives)]
            return list(np.sum(terms, 0))

        outputs = call.run()
        derivatives = [np.stack(outputs)]
        for previous in self._derivatives[: self.options["order"]]:
            derivatives.append((derivatives[-1] - previous) / distance)
        self._derivatives = derivatives
        self._last_full_call = self._call
        return outputs


CACHES: dict[str, type[StepCache]] = {cache.name: cache for cache in (FirstBlockCache, EasyCache, TaylorSeer)}


def cache_options(mode: str, text: str) -> dict[str, float]:
    """Read `cache_option`, as in "threshold=0.1,warmup=2", and complete it with the mode's defaults."""
    known = CACHES[mode].OPTIONS
    options = {key: option.default for key, option in known.items()}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.lower().partition("="))
        if key not in known:
            raise SettingError(f"{mode} has no cache_option {key!r:.40}; it takes {', '.join(known)}, as KEY=VALUE")
        options[key] = _option_value(key, value, known[key])
    if options.get("start", 0) >= options.get("end", 1):
        raise SettingError("the cache_option start must be less than end, or no step could be skipped")
    return options


def _option_value(key: str, text: str, option: Option) -> float:
    is_whole = isinstance(option.default, int)
    try:
        value = int(text) if is_whole else float(text)
    except ValueError:
        value = math.nan
    if not option.least <= value <= option.most:
        kind = "whole number" if is_whole else "number"
        raise SettingError(
            f"the cache_option {key} must be a {kind} from {option.least} to {option.most}; got {text!r:.40}"
        )
    return value
