"""Noise against PyTorch and published answers; solvers against diffusers."""

import math

import diffusers
import numpy as np
import pytest
import torch
from helpers import drawer, error

from sdrt.sampling import noise
from sdrt.sampling.levels import trained_levels
from sdrt.sampling.predictions import Denoiser
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.solvers import SOLVERS


@pytest.mark.parametrize("seed", [0, 42, 2**32 + 5])
def test_cpu_noise_is_pytorchs(seed):
    ours, theirs = noise.TorchCpu(seed), torch.Generator().manual_seed(seed)
    for count in (3072, 5, 16, 1, 37, 15, 100):
        assert error(ours.normal(count), torch.randn(count, generator=theirs)) < 2e-6


@pytest.mark.parametrize(
    ("counter", "key", "want"),
    [  # the known answers of Random123
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox(counter, key, want):
    assert [int(word[0]) for word in noise.philox([np.array([word], np.uint64) for word in counter], key)] == want


def test_cuda_noise_is_pytorchs(cuda):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    ours, theirs = noise.Philox(2**40 + 7), torch.Generator("cuda").manual_seed(2**40 + 7)
    for count in (3072, 5, 16384):
        assert error(ours.normal(count), torch.randn(count, generator=theirs, device="cuda").cpu()) < 1e-5


def test_cuda_noise_follows_its_definition():
    generator = noise.Philox(0)
    first = generator.normal(100_000)
    size, turn = (0x6627E8D5 + 0.5) / 2**32, (0xE169C58D + 0.5) / 2**32
    assert first[0] == pytest.approx(math.sqrt(-2 * math.log(size)) * math.sin(math.tau * turn), rel=1e-5)
    assert (first.mean(), first.std()) == pytest.approx((0, 1), abs=0.01)
    assert abs(np.corrcoef(first, generator.normal(100_000))[0, 1]) < 0.01


def toy_network(x, timestep):
    return np.tanh(np.asarray(x) * 0.9 + np.float32(timestep) / 2000).astype(np.float32)


ORACLES = {
    "euler": diffusers.EulerDiscreteScheduler,
    "euler_a": diffusers.EulerAncestralDiscreteScheduler,
    "dpm++2m": diffusers.DPMSolverMultistepScheduler,
    "ddim_trailing": diffusers.DDIMScheduler,
}


def compare(solver, count, prediction, config, schedule="trailing", **their_options):
    theirs = ORACLES[solver](prediction_type=prediction, **{"timestep_spacing": "trailing", **config, **their_options})
    theirs.set_timesteps(count)
    start, generator = drawer(count)(1, 3, 4, 4), torch.Generator().manual_seed(3)
    levels = trained_levels(config)
    steps = SCHEDULES[schedule](levels, count)
    scale = SOLVERS[solver].first_scale(steps[0].sigma)

    x = torch.from_numpy(start) * (scale / math.hypot(1, steps[0].sigma) if theirs.init_noise_sigma == 1 else scale)
    for timestep in theirs.timesteps:
        out = torch.from_numpy(toy_network(theirs.scale_model_input(x, timestep), timestep))
        x = theirs.step(out, timestep, x, generator=generator).prev_sample

    denoise = Denoiser(toy_network, levels, prediction, limit=1)
    *_, ours = SOLVERS[solver].run(denoise, start * scale, steps, noise.noise_source("cpu", [3], (3, 4, 4)))
    assert ours.dtype == np.float32
    return error(ours, x)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("count", [1, 7, 10, 30])
@pytest.mark.parametrize("solver", ORACLES)
def test_solver(solver, count, prediction):
    assert compare(solver, count, prediction, {}) < 2e-4


@pytest.mark.parametrize("kind", ["scaled_linear", "squaredcos_cap_v2"])
def test_trained_levels(kind):
    signal = diffusers.DDPMScheduler(beta_schedule=kind).alphas_cumprod.double().numpy()
    assert np.allclose(trained_levels({"beta_schedule": kind}).sigmas, np.sqrt((1 - signal) / signal), rtol=2e-3)


def test_sample_prediction():
    assert compare("ddim_trailing", 10, "sample", {}) < 2e-4


def test_discrete_schedule():
    assert compare("euler", 20, "epsilon", {}, "discrete", timestep_spacing="linspace") < 2e-4
