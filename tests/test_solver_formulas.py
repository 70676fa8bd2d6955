"""The solvers and schedules that no library here has: against their papers' formulas, and on data that is Gaussian."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from diffusers.schedulers import AysSchedules
from helpers import drawer, error, solve
from test_sampling import SD, toy_network

import sdrt
from sdrt.sampling import noise
from sdrt.sampling.brownian import BrownianTree
from sdrt.sampling.denoiser import Denoiser, Guidance, GuidedDenoiser
from sdrt.sampling.levels import flow_levels, trained_levels
from sdrt.sampling.schedules import SCHEDULES, given_steps
from sdrt.sampling.solvers import SOLVERS
from sdrt.sampling.stepping import SolverState

LEVELS = replace(trained_levels(SD), tuned_as="sd")
TOY = Denoiser(toy_network, LEVELS, "epsilon")
SIGMAS = [step.sigma for step in SCHEDULES["beta"](LEVELS, 9)] + [0]
START = drawer(1)(1, 3, 4, 4) * 14
draws = lambda: noise.noise_source("cpu", [3], START.shape[1:])
model = lambda x, sigma: GuidedDenoiser(TOY)(x, sigma)


def split(sigma, then, eta):
    up = eta * math.sqrt(then**2 * (sigma**2 - then**2) / sigma**2)
    return math.sqrt(then**2 - up**2), up


def phis(z):
    return math.expm1(z) / z, (math.expm1(z) / z - 1) / z


def ipndm(x, eta, draw):
    slopes = []
    for sigma, then in itertools.pairwise(SIGMAS):
        slopes.insert(0, (x - model(x, sigma)) / sigma)
        weights = {1: [1], 2: [3, -1], 3: [23, -16, 5]}.get(len(slopes), [55, -59, 37, -9])
        x = x + (then - sigma) * sum(w * d for w, d in zip(weights, slopes, strict=False)) / sum(weights)
    return x


def euler_ge(x, eta, draw):
    old = None
    for sigma, then in itertools.pairwise(SIGMAS[:-1]):
        slope = (x - model(x, sigma)) / sigma
        down, up = split(sigma, then, eta)
        x = x + (down - sigma) * (slope if old is None else 2 * slope - old) + up * draw()
        old = slope
    return model(x, SIGMAS[-2])


def res_2s(x, eta, draw):
    for sigma, then in itertools.pairwise(SIGMAS[:-1]):
        down, up = split(sigma, then, eta)
        h, first = math.log(sigma / down), model(x, sigma)
        second = model(x + h / 2 * phis(-h / 2)[0] * (first - x), sigma * math.exp(-h / 2))
        phi1, phi2 = phis(-h)
        x = x + h * ((phi1 - 2 * phi2) * (first - x) + 2 * phi2 * (second - x)) + up * draw()
    return model(x, SIGMAS[-2])


def res_multistep(x, eta, draw):
    old = None
    for sigma, then in itertools.pairwise(SIGMAS[:-1]):
        down, up = split(sigma, then, eta)
        h, clean = math.log(sigma / down), model(x, sigma)
        phi1, phi2 = phis(-h)
        b2 = phi2 * h / math.log(old[2] / old[1]) if old else 0
        x = math.exp(-h) * x + h * ((phi1 - b2) * clean + (b2 * old[0] if old else 0)) + up * draw()
        old = clean, sigma, down
    return model(x, SIGMAS[-2])


def er_sde(x, eta, draw):
    phi = lambda s: s * (np.exp(s**0.3) + 10)
    cleans, slopes = [], []
    for i, (sigma, then) in enumerate(itertools.pairwise(SIGMAS[:-1])):
        cleans.append(model(x, sigma))
        r, width = phi(then) / phi(sigma), (sigma - then) / 200
        places = then + width * np.arange(200)
        x = r * x + (1 - r) * cleans[-1]
        if i:
            slopes.append((cleans[-1] - cleans[-2]) / (sigma - SIGMAS[i - 1]))
            x = x + (then - sigma + phi(then) * (width / phi(places)).sum()) * slopes[-1]
        if i > 1:
            second = (slopes[-1] - slopes[-2]) / ((sigma - SIGMAS[i - 2]) / 2)
            x = x + ((then - sigma) ** 2 / 2 + phi(then) * (width * (places - sigma) / phi(places)).sum()) * second
        x = x + math.sqrt(then**2 - (sigma * r) ** 2) * draw()
    return model(x, SIGMAS[-2])


def dpmpp_2m_v2(x, eta, draw):
    old = None
    for i, (sigma, then) in enumerate(itertools.pairwise(SIGMAS[:-1])):
        h, clean = math.log(sigma / then), model(x, sigma)
        lengths = [h, math.log(SIGMAS[i - 1] / sigma) if i else h]
        share = min(lengths) / max(lengths) / 2
        mixed = (1 + share) * clean - share * old if i else clean
        x, old = then / sigma * x + (1 - math.exp(-np.mean(lengths))) * mixed, clean
    return model(x, SIGMAS[-2])


FORMULAS = {"dpm++2mv2": dpmpp_2m_v2} | {f.__name__: f for f in (ipndm, euler_ge, res_2s, res_multistep, er_sde)}


@pytest.mark.parametrize("eta", [0, 0.6])
@pytest.mark.parametrize("solver", FORMULAS)
def test_a_solver_follows_its_formula(solver, eta):
    ours = solve(solver, TOY, START, given_steps(SIGMAS, LEVELS), draws(), eta)
    assert ours.dtype == np.float32 and error(ours, FORMULAS[solver](START, eta, draws())) < 2e-5
    assert error(ours, solve("euler", TOY, START, given_steps(SIGMAS, LEVELS), None)) > 1e-3


@pytest.mark.parametrize(("solver", "eta"), [("euler_cfg_pp", 0), ("euler_a_cfg_pp", 1)])
def test_cfg_pp_adds_the_negative_prompts_noise(solver, eta):
    network = lambda x, timestep, gain: gain * toy_network(x, timestep)
    denoise = GuidedDenoiser(Denoiser(network, LEVELS, "epsilon", branches=[(1,), (0.5,)]), Guidance(True, 0.6))
    ours, want, state, draw = START, START, SolverState(draws(), eta), draws()
    for step in given_steps(SIGMAS, LEVELS):
        ours = SOLVERS[solver].step(denoise, ours, step, state)
        output = (want - model(want, step.sigma)) / step.sigma
        down, up = split(step.sigma, step.next_sigma, eta)
        want = want - step.sigma * (0.5 + 0.6 * 0.5) * output + down * 0.5 * output + up * draw()
    assert error(ours, want) < 2e-5


@pytest.mark.parametrize("solver", sorted(SOLVERS.keys() - {"lcm"}))  # that one needs a consistency model
def test_every_solver_draws_gaussian_data(solver):
    """The best denoiser for it is known, so the samples' mean and deviation tell whether a solver is right."""
    levels, mean, deviation = LEVELS, 0.3, 0.8

    def best(x, timestep):
        sigma = float(levels.sigma(timestep))
        signal, x = levels.signal(sigma), x * levels.deviation(sigma)
        return mean + signal * deviation**2 * (x - signal * mean) / ((signal * deviation) ** 2 + sigma**2)

    steps = SCHEDULES["karras"](levels, 100)
    rng = np.random.default_rng(0)
    draw = lambda: rng.standard_normal((1, 1, 64, 128), np.float32)
    x = solve(solver, Denoiser(best, levels, "sample"), draw() * steps[0].sigma, steps, draw)
    assert x.dtype == np.float32 and (x.mean(), x.std()) == pytest.approx((mean, deviation), abs=0.045)


def test_brownian_noise_is_one_path_of_unit_variance():
    tree = BrownianTree(drawer(0)(2, 1, 100, 100))
    for high, middle, low in [(14.6, 3, 1), (0.5, 0.499, 0.03), (4096, 20, 14)]:
        first, second, whole = tree.noise(high, middle), tree.noise(middle, low), tree.noise(high, low)
        assert np.allclose([first.std(), second.std(), np.mean(first * second)], [1, 1, 0], atol=0.03)
        joined = first * math.sqrt(high - middle) + second * math.sqrt(middle - low)
        assert error(joined / math.sqrt(high - low), whole) < 1e-4
    alone = BrownianTree(drawer(0)(2, 1, 100, 100)[1:])
    assert np.array_equal(alone.noise(3, 1), tree.noise(3, 1)[1:])


def sigmas(name, count, levels=LEVELS):
    return np.array([step.sigma for step in SCHEDULES[name](levels, count)])


@pytest.mark.parametrize("count", [2, 7, 20, 50])
def test_schedules_follow_their_formulas(count):
    table, time = LEVELS.sigmas, 1 - np.arange(count) / count
    at = lambda shares: table[list(dict.fromkeys(np.rint(999 * shares).astype(int)))]
    angles = np.arange(count) / (count - 1) * (math.atan(table[0]) - math.atan(table[-1])) + math.atan(table[-1])

    def arc(length, pivot, start, end):
        values = np.arctan(-0.2 / ((count + 2) / 40) * (np.arange(length) - pivot))
        return (values - values[-1]) / (values[0] - values[-1]) * (start - end) + end

    pivot, middle = int((count + 2) * 0.6), (table[0] + table[-1]) / 2
    for name, want in {
        "beta": at(scipy.stats.beta.ppf(time, 0.6, 0.6)),
        "smoothstep": at(3 * time**2 - 2 * time**3),
        "kl_optimal": np.tan(angles),
        "bong_tangent": [*arc(pivot, pivot, table[-1], middle)[:-1], *arc(count + 2 - pivot, 0, middle, table[0])[:-1]],
        "normal": sigmas("discrete", count),
    }.items():
        assert np.allclose(sigmas(name, count), want), name

    flow = flow_levels(3)  # of 4,096 tokens
    shifted = math.exp(2.05) / (math.exp(2.05) + 1 / time - 1)
    assert np.allclose(sigmas("ltx2", count, flow), 1 - (1 - shifted) * 0.9 / (1 - shifted[-1]))
    quantiles = scipy.special.expit(math.log(4096 / 1024) / 2 - 1.75 * scipy.stats.norm.ppf(1 - time))
    assert np.allclose(sigmas("logit_normal", count, flow), quantiles.clip(None, scipy.special.expit(9)))


def test_the_published_schedules():
    for tuned_as, name in {"sd": "StableDiffusionSigmas", "sdxl": "StableDiffusionXLSigmas"}.items():
        levels = replace(LEVELS, tuned_as=tuned_as)
        assert np.allclose(sigmas("ays", 10, levels), AysSchedules[name][:10], atol=5e-3)  # theirs are whole timesteps
        assert np.allclose(sigmas("ays", 20, levels)[::2], sigmas("ays", 10, levels))
    assert np.allclose(sigmas("gits", 4), [14.6146, 2.36326, 0.921923, 0.36617])
    assert np.allclose(sigmas("gits", 40)[::2], sigmas("gits", 20))
    for name, levels in {"ays": flow_levels(1), "gits": trained_levels({}), "ltx2": LEVELS}.items():
        with pytest.raises(sdrt.SettingError, match="Choose another"):
            sigmas(name, 4, levels)


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_falls(name):
    is_for_flows = name in ("ltx2", "logit_normal", "sd3", "moss", "flow", "flux", "flux2")
    for count in (1, 2, 3, 30, 400):
        values = sigmas(name, count, flow_levels(3) if is_for_flows else LEVELS)
        assert 0 < len(values) <= count and (np.diff([*values, 0]) < 0).all(), count
