"""`sdrt selftest --model`, and the way out of an overflow."""

import shutil

import numpy as np
import pytest
import release_pictures
from helpers import run_cli
from safetensors.numpy import load_file, save_file

import sdrt
from sdrt import nn, ops
from sdrt.pipeline.memory.budget import Budget
from sdrt.pipeline.memory.planner import Planner
from sdrt.pipeline.placement import Compiler, KernelOptions

PARTS = {
    "sdxl": ["VAE encoder", "clip_l", "clip_g", "denoiser", "VAE decoder"],
    "flux1-schnell": ["VAE encoder", "clip_l", "t5xxl", "denoiser's text layers", "denoiser", "VAE decoder"],
    "moss-image": ["VAE encoder", "llm", "denoiser's text layers", "denoiser", "VAE decoder"],
    "ddpm": ["denoiser"],
}


def selftest(model, *flags):
    return run_cli("selftest", "--model", model, "-W", 32, "-H", 32, *flags)


@pytest.mark.parametrize("model", PARTS)
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_sound_model_passes_with_a_line_for_each_part(model, where, request):
    path = release_pictures.model_file(model)
    status, out, err = selftest(path, "--device", request.getfixturevalue(where).name)
    assert status == 0, out + err
    assert sorted(line[:26].strip() for line in out.splitlines() if line.endswith(" ok")) == sorted(PARTS[model])
    assert str(path.parent) not in out


@pytest.mark.parametrize("wrong", [lambda x: x * 1.2, lambda x: x * np.nan])
def test_the_first_wrong_part_and_its_kernel_are_named(wrong):
    sdrt.numpy_kernel("mine.gelu", "quick_gelu", priority=200)(lambda x: wrong(x / (1 + np.exp(-1.702 * x))))
    path = release_pictures.model_file("sd1")
    status, out, err = selftest(path, "--device", "cpu")
    assert status == 1
    assert "The first part that differs is 'clip_l'" in out
    assert out.count("DIFFERS") == 1
    assert "Run with --disable-kernel mine.gelu," in err
    assert selftest(path, "--device", "cpu", "--disable-kernel", "mine.gelu")[0] == 0


def test_damaged_weights_are_told_from_a_wrong_kernel(tiny_ddpm, tmp_path):
    file = shutil.copytree(tiny_ddpm, tmp_path / "m") / "unet/diffusion_pytorch_model.safetensors"
    save_file(load_file(file) | {"conv_out.bias": np.full(3, np.nan, np.float32)}, file)
    status, _, err = selftest(tmp_path / "m", "--device", "cpu")
    assert (status, "Download its weights again" in err) == (1, True)


@pytest.mark.parametrize("flags", [["--type", "q8_0"], ["--vae", "x"], ["conv", "--model", "x"]])
def test_flags_that_would_do_nothing_are_refused(flags):
    status, _, err = run_cli("selftest", *flags)
    assert (status, "--model" in err) == (2, True)


def test_a_part_that_overflows_f16_goes_over_to_bf16_once(gpu):
    layer = nn.Linear(32, 32, bias=False).load({"weight": np.eye(32, dtype=np.float16)})
    planner = Planner(Budget(), [gpu])
    compiler = Compiler({"te": [gpu]}, planner, KernelOptions(capture=False))
    run, x = compiler("te", layer, lambda x: layer(ops.square(x))), np.full((32, 32), 1024, np.float32)
    assert not np.isfinite(run(x)).all()

    assert not compiler.widen("vae") and compiler.widen("te")
    planner.plan(lambda: run(x), 0)
    assert np.asarray(run(x)) == pytest.approx(2**20)
    assert not compiler.widen("te")
