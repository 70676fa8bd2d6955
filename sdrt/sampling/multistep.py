"""Solvers that gain their order from the estimates of earlier steps, and so call the network once a step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from sdrt.sampling.denoiser import GuidedDenoiser
from sdrt.sampling.levels import Levels
from sdrt.sampling.noise import Array
from sdrt.sampling.schedules import Step
from sdrt.sampling.single_step import ddim_target, heun_from
from sdrt.sampling.stepping import Estimate, SolverState, add_noise, ancestral_sigma, keep_noise, phi2, sde_sigma

# For steps of equal length, by order.
_ADAMS_BASHFORTH = [[1.0], [3 / 2, -1 / 2], [23 / 12, -16 / 12, 5 / 12], [55 / 24, -59 / 24, 37 / 24, -9 / 24]]
_ER_SDE_POINTS = 200  # of its integrals


def _estimates(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState, order: int) -> list[Estimate]:
    """Run the denoiser, and return its estimate, followed by those of up to `order` - 1 earlier steps."""
    return state.remember(Estimate(x, step.sigma, denoise(x, step.sigma)), order)


def _mixed_slope(estimates: Sequence[Estimate], weights: Sequence[float]) -> Array:
    return functools.reduce(np.add, (each.slope * weight for each, weight in zip(estimates, weights, strict=True)))


def ipndm(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """iPNDM, Zhang and Chen, 2022: Adams and Bashforth's weights for equal steps, up to the fourth order."""
    estimates = _estimates(denoise, x, step, state, 4)
    return x + _mixed_slope(estimates, _ADAMS_BASHFORTH[len(estimates) - 1]) * (step.next_sigma - step.sigma)


def pndm(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """PLMS, Liu and others, 2022: a step of Heun's, and then `ipndm`. It aims as DDIM does."""
    aimed, rescale = ddim_target(denoise, step)
    if state.history or not step.next_sigma:
        return ipndm(denoise, x, aimed, state) * rescale
    [first] = _estimates(denoise, x, step, state, 1)
    return heun_from(first.clean, denoise, x, aimed) * rescale


def lms(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Integrate the polynomial through the last four slopes: Adams and Bashforth's method for unequal steps."""
    estimates = _estimates(denoise, x, step, state, 4)
    offsets = [each.sigma - step.sigma for each in estimates]
    weights = []
    for own in offsets:
        basis = Polynomial([1])
        for other in offsets:
            basis *= Polynomial([-other, 1]) / (own - other) if other != own else 1
        weights.append(float(basis.integ()(step.next_sigma - step.sigma)))
    return x + _mixed_slope(estimates, weights)


def gradient_estimation(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """Follow twice the slope, less the one before: Permenter and Yuan, 2023."""
    estimates = _estimates(denoise, x, step, state, 2)
    if not step.next_sigma:
        return estimates[0].clean
    low = ancestral_sigma(denoise.levels, step, state.eta)
    x = x + _mixed_slope(estimates, [2, -1] if estimates[1:] else [1]) * (low - step.sigma)
    return add_noise(denoise.levels, x, low, step.next_sigma, state.noise)


def _trend(later: Estimate, earlier: Estimate) -> Array:
    """Return the clean estimate's change for each unit by which log(sigma) falls."""
    return (later.clean - earlier.clean) / math.log(earlier.sigma / later.sigma)


def _dpmpp_2m(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState, noise: Callable[[], Array]) -> Array:
    """Carry the clean estimate half a step on along its trend, and step towards that."""
    now, *earlier = _estimates(denoise, x, step, state, 2)
    if not step.next_sigma:
        return now.clean
    clean = now.clean
    if earlier:
        clean = clean + _trend(now, earlier[0]) * (math.log(step.sigma / step.next_sigma) / 2)
    low = sde_sigma(step, state.eta)
    return add_noise(denoise.levels, keep_noise(clean, x, low / step.sigma), low, step.next_sigma, noise)


def dpmpp_2m(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """DPM-Solver++(2M), Lu and others, 2022. With an eta it is the stochastic form, with the midpoint rule."""
    return _dpmpp_2m(denoise, x, step, state, state.noise)


def dpmpp_2m_brownian(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """The stochastic form, with each step's noise from one Brownian motion."""
    tree = state.brownian_tree()
    return _dpmpp_2m(denoise, x, step, state, lambda: tree.noise(step.sigma, step.next_sigma))


def dpmpp_2m_v2(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """A variant of DPM-Solver++(2M) that treats the lengths of two steps alike, whichever is the longer."""
    now, *earlier = _estimates(denoise, x, step, state, 2)
    ratio = step.next_sigma / step.sigma
    if not earlier or not ratio:
        return keep_noise(now.clean, x, ratio)
    shorter, longer = sorted([-math.log(ratio), math.log(earlier[0].sigma / step.sigma)])
    clean = now.clean + (now.clean - earlier[0].clean) * (shorter / (2 * longer))
    return x * ratio - clean * math.expm1(-(shorter + longer) / 2)


def dpmpp_3m_sde(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """DPM-Solver++(3M), stochastic: it also follows the curvature of the clean estimate."""
    now, *earlier = _estimates(denoise, x, step, state, 3)
    if not step.next_sigma:
        return now.clean
    low = sde_sigma(step, state.eta)
    length = math.log(step.sigma / step.next_sigma)
    whole_length = math.log(step.sigma / low)
    x = keep_noise(now.clean, x, low / step.sigma)
    if earlier:
        trend: Any = _trend(now, earlier[0])
        if earlier[1:]:
            curvature: Any = (trend - _trend(*earlier)) / math.log(earlier[1].sigma / step.sigma)
            trend = trend + curvature * math.log(earlier[0].sigma / step.sigma)
            x = x + curvature * (length**2 * (0.5 - phi2(-whole_length)))
        x = x + trend * (length * whole_length * phi2(-whole_length))
    return add_noise(denoise.levels, x, low, step.next_sigma, state.noise)


def res_multistep(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """The refined exponential solver in its multistep form: Zhang, Song and Chen, 2023."""
    now, *earlier = _estimates(denoise, x, step, state, 2)
    low = ancestral_sigma(denoise.levels, step, state.eta)
    x = keep_noise(now.clean, x, low / step.sigma)
    if earlier and low:
        before = earlier[0]
        low_before = ancestral_sigma(denoise.levels, Step(before.sigma, step.sigma, 0), state.eta)
        length = math.log(step.sigma / low)
        x = x + (now.clean - before.clean) * (length**2 * phi2(-length) / math.log(before.sigma / low_before))
    return add_noise(denoise.levels, x, low, step.next_sigma, state.noise)


def unipc(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """UniPC of second order, with B(h) = e^h - 1: Zhao and others, 2023.

    Each new estimate first corrects the step that led to it.
    """
    levels = denoise.levels
    clean = denoise(x, step.sigma)
    if not step.next_sigma:
        return clean
    if state.history:
        x = _unipc_corrected(levels, clean, step.sigma, *state.history)
    _, *earlier = state.remember(Estimate(x, step.sigma, clean), 2)
    if earlier:
        length = levels.log_snr(step.next_sigma) - levels.log_snr(step.sigma)
        length_before = levels.log_snr(step.sigma) - levels.log_snr(earlier[0].sigma)
        clean = clean + (clean - earlier[0].clean) * (length / (2 * length_before))
    return keep_noise(clean, x, step.next_sigma / step.sigma)


def _unipc_corrected(
    levels: Levels, clean: Array, sigma: float, last: Estimate, before: Estimate | None = None
) -> Array:
    """Take the step from `last` again, now that the `clean` estimate at its end is known."""
    mean = (last.clean + clean) / 2
    if before:
        length = levels.log_snr(sigma) - levels.log_snr(last.sigma)
        place = (levels.log_snr(before.sigma) - levels.log_snr(last.sigma)) / length
        first_moment = -length * phi2(-length) / math.expm1(-length)
        second_moment = (2 * phi2(-length) - 1) / math.expm1(-length)
        weight_before = (first_moment - second_moment) / (1 - place)
        mean = last.clean + (clean - last.clean) * (first_moment - weight_before)
        mean = mean + (before.clean - last.clean) * (weight_before / place)
    return keep_noise(mean, last.x, sigma / last.sigma)


def er_sde(denoise: GuidedDenoiser, x: Array, step: Step, state: SolverState) -> Array:
    """The extended reverse-time SDE's solver of third order: Cui and others, 2023.

    It works on the sample over its signal, whose noise levels are `t`.
    """
    levels = denoise.levels
    estimates = _estimates(denoise, x, step, state, 3)
    if not step.next_sigma:
        return estimates[0].clean
    t = [math.exp(-levels.log_snr(each.sigma)) for each in estimates]
    end = math.exp(-levels.log_snr(step.next_sigma))
    points = np.linspace(end, t[0], _ER_SDE_POINTS + 1)
    scales = points * (np.exp(points**0.3) + 10)  # the paper's φ
    weights = scales[0] / scales[:-1] * (points[1] - points[0])
    ratio = float(scales[0] / scales[-1])

    y: Any = keep_noise(estimates[0].clean, x * (t[0] / step.sigma), ratio)
    slopes = [(estimates[i].clean - estimates[i + 1].clean) / (t[i] - t[i + 1]) for i in range(len(t) - 1)]
    if slopes:
        y = y + slopes[0] * float(end - t[0] + weights.sum())
    if slopes[1:]:
        curvature = (slopes[0] - slopes[1]) / ((t[0] - t[2]) / 2)
        y = y + curvature * float((end - t[0]) ** 2 / 2 + weights @ (points[:-1] - t[0]))
    y = y + state.noise() * math.sqrt(max(end**2 - (t[0] * ratio) ** 2, 0))
    return y * (step.next_sigma / end)
