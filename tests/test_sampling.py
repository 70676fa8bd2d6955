"""Noise against PyTorch and published answers; solvers against diffusers."""

import ctypes
import importlib.util
import math
import sys
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from helpers import drawer, error, solve
from standin import compile_library

from sdrt.sampling import noise
from sdrt.sampling.brownian import BrownianTree
from sdrt.sampling.denoiser import Denoiser, GuidedDenoiser
from sdrt.sampling.levels import trained_levels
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
    assert noise.philox(counter, key, 1)[:, 0].tolist() == want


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
FURTHER_ORACLES = {
    "unipc": diffusers.UniPCMultistepScheduler,
    "lms": diffusers.LMSDiscreteScheduler,
    "pndm": diffusers.PNDMScheduler,
    "tcd": diffusers.TCDScheduler,
}


def compare(solver, count, prediction, config, schedule="trailing", eta=None, **their_options):
    theirs = (ORACLES | FURTHER_ORACLES)[solver](
        prediction_type=prediction, **{"timestep_spacing": "trailing", **config, **their_options}
    )
    theirs.set_timesteps(count)
    start, generator = drawer(count)(1, 3, 4, 4), torch.Generator().manual_seed(3)
    levels = trained_levels(config)
    steps = SCHEDULES[schedule](levels, count)
    scale = levels.deviation(steps[0].sigma) if SOLVERS[solver].unit_start else steps[0].sigma

    x = torch.from_numpy(start) * (scale / math.hypot(1, steps[0].sigma) if theirs.init_noise_sigma == 1 else scale)
    for timestep in theirs.timesteps:
        out = torch.from_numpy(toy_network(theirs.scale_model_input(x, timestep), timestep))
        options = {"generator": generator} if solver not in ("pndm", "unipc", "lms") else {}
        x = theirs.step(out, timestep, x, **options, **({} if eta is None else {"eta": eta})).prev_sample

    denoise = Denoiser(toy_network, levels, prediction, limit=1)
    ours = solve(solver, denoise, start * scale, steps, noise.noise_source("cpu", [3], (3, 4, 4)), eta)
    assert ours.dtype == np.float32
    return error(ours, x)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("count", [1, 7, 10, 30])
@pytest.mark.parametrize("solver", ORACLES)
def test_solver(solver, count, prediction):
    assert compare(solver, count, prediction, {}) < 2e-4


@pytest.mark.parametrize("count", [1, 2, 3, 10, 25])
def test_further_solvers(count):
    for prediction in ("epsilon", "v_prediction"):
        assert compare("unipc", count, prediction, SD) < 2e-4
        assert compare("lms", count, prediction, SD) < 2e-4
    as_in_sd = SD | {"steps_offset": 1, "set_alpha_to_one": False, "timestep_spacing": "leading"}
    assert compare("pndm", count, "epsilon", as_in_sd, "leading", skip_prk_steps=True) < 2e-4
    for eta in (0.0, 0.3, 1.0):
        assert compare("tcd", count, "epsilon", SD, "lcm", eta) < 2e-4
        assert compare("ddim_trailing", count, "epsilon", SD, eta=eta) < 2e-4


@pytest.mark.parametrize("kind", ["scaled_linear", "squaredcos_cap_v2"])
def test_trained_levels(kind):
    signal = diffusers.DDPMScheduler(beta_schedule=kind).alphas_cumprod.double().numpy()
    assert np.allclose(trained_levels({"beta_schedule": kind}).sigmas, np.sqrt((1 - signal) / signal), rtol=2e-3)


def test_sample_prediction():
    assert compare("ddim_trailing", 10, "sample", {}) < 2e-4


def test_discrete_schedule():
    assert compare("euler", 20, "epsilon", {}, "discrete", timestep_spacing="linspace") < 2e-4


@pytest.fixture(scope="module")
def k_diffusion():
    """Two of its modules, without the packages that the rest of it needs."""
    if not (spec := importlib.util.find_spec("k_diffusion")):
        pytest.fail("k-diffusion is not installed; run `make test`")
    package = importlib.util.module_from_spec(spec)
    absent = {name: mock.Mock() for name in ("torchdiffeq", "torchsde", "k_diffusion.utils")}
    with mock.patch.dict(sys.modules, {"k_diffusion": package, **absent}):
        package.utils = absent["k_diffusion.utils"]
        package.utils.append_dims = lambda x, ndim: x.reshape(-1, *[1] * (ndim - 1))
        importlib.import_module("k_diffusion.external")
    return package


SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def sigmas_of(name, count):
    return [step.sigma for step in SCHEDULES[name](trained_levels(SD), count)]


@pytest.mark.parametrize("count", [1, 4, 7, 25])
def test_schedules(count, k_diffusion):
    table = torch.tensor(trained_levels(SD).sigmas)
    discrete, ends = k_diffusion.external.DiscreteSchedule(table, False), (table[0].item(), table[-1].item())
    consistency = diffusers.LCMScheduler(**SD)
    consistency.set_timesteps(count)
    for name, want in {
        "discrete": discrete.get_sigmas(count)[:-1],
        "sgm_uniform": discrete.get_sigmas(count + 1)[:-2],
        "simple": discrete.get_sigmas()[[int(i * 1000 / count) for i in range(count)]],
        "karras": k_diffusion.sampling.get_sigmas_karras(count, *ends)[:-1],
        "exponential": k_diffusion.sampling.get_sigmas_exponential(count, *ends)[:-1],
        "lcm": table[consistency.timesteps],
    }.items():
        assert np.allclose(sigmas_of(name, count), want, rtol=1e-5), name


K_SOLVERS = {
    "euler": "euler",
    "euler_a": "euler_ancestral",
    "heun": "heun",
    "dpm2": "dpm_2",
    "dpm++2m": "dpmpp_2m",
    "dpm++2s_a": "dpmpp_2s_ancestral",
    "dpm++2m_sde": "dpmpp_2m_sde",
    "dpm++2m_sde_bt": "dpmpp_2m_sde",
    "dpm++3m_sde": "dpmpp_3m_sde",
    "dpm++_sde": "dpmpp_sde",
    "lms": "lms",
    "ipndm_v": "lms",
}


@pytest.mark.parametrize(("schedule", "eta"), [("discrete", 1), ("karras", 1), ("karras", 0.4)])
@pytest.mark.parametrize("solver", K_SOLVERS)
def test_solver_against_k_diffusion(solver, schedule, eta, k_diffusion):
    levels, shape = trained_levels(SD), (3, 4, 4)
    denoiser = Denoiser(toy_network, levels, "epsilon")
    steps = SCHEDULES[schedule](levels, 9)
    start = drawer(1)(1, *shape) * 14
    ours = solve(solver, denoiser, start, steps, noise.noise_source("cpu", [3], shape), eta)
    draw = noise.noise_source("cpu", [3], shape)
    sampler = lambda *_: torch.from_numpy(draw())
    if solver in ("dpm++2m_sde_bt", "dpm++_sde"):
        tree = BrownianTree(draw())
        sampler = lambda *sigmas: torch.from_numpy(tree.noise(*map(float, sigmas)))
    options = {"noise_sampler": sampler, "eta": eta} if SOLVERS[solver].eta else {}
    model = lambda x, sigma: torch.from_numpy(GuidedDenoiser(denoiser)(x.numpy(), sigma.item()))
    sigmas = torch.tensor([step.sigma for step in steps] + [0], dtype=torch.float64)
    want = getattr(k_diffusion.sampling, f"sample_{K_SOLVERS[solver]}")(
        model, torch.from_numpy(start).double(), sigmas, disable=True, **options
    )
    assert error(ours, want) < 2e-5


def test_std_default_noise_is_the_c_plus_plus_librarys(tmp_path):
    (source := tmp_path / "normal.cpp").write_text("""
        #include <random>
        extern "C" void normal(unsigned seed, float * out) {
            std::default_random_engine engine(seed);
            for (int count : { 999, 1001 }) {
                std::normal_distribution<float> draw;
                while (count--) *out++ = draw(engine);
            }
        }
    """)
    library, want = ctypes.CDLL(str(compile_library(source, tmp_path))), np.empty(2000, np.float32)
    for seed in (0, 42):
        library.normal(seed, ctypes.c_void_p(want.ctypes.data))
        generator = noise.StdDefault(seed)
        assert error(np.concatenate([generator.normal(999), generator.normal(1001)]), want) < 1e-5
