"""The CPU's kernels for BF16. Where the processor has no AMX, the last test runs the others on an emulation of it."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import flow_miniatures
import numpy as np
import outliers
import pytest
import sd_miniatures
import torch
from helpers import error, psnr
from published_widths import noise_drawn_in_f32

import sdrt
from sdrt import ops
from sdrt.diagnostics import selftest
from sdrt.diagnostics.random_models import random_weight
from sdrt.diagnostics.selftest.tile_cases import BY_UNIT
from sdrt.graph.dtypes import F16
from sdrt.kernels.cpu.native import tile_unit
from sdrt.nets import qwen_vae


@pytest.fixture(params=["avx512", "amx"])
def unit(request, monkeypatch):
    monkeypatch.setenv("SDRT_CPU_BF16", request.param)
    if tile_unit() != request.param:
        pytest.skip(f"needs a processor with {request.param}")
    return request.param


on_amx = pytest.mark.parametrize("unit", ["amx"], indirect=True)


@pytest.mark.parametrize(
    ("unit", "name"), [(unit, name) for unit in ("avx512", "amx") for name in BY_UNIT[unit]], indirect=["unit"]
)
def test_kernel(unit, name, cpu):
    results = []
    for threads in (1, 3):
        cpu.set_threads(threads)
        [outcome] = selftest.check(BY_UNIT[unit][name], cpu, "f32")
        assert outcome.error <= outcome.limit
        results.append(outcome.result)
    assert np.array_equal(*results)


def test_int8_convolutions_keep_samples_apart_and_leave_a_residual_stream_alone(unit):
    random = np.random.default_rng(0)
    weight = sdrt.Weight(random.normal(0, 0.1, (40, 32, 3, 3)).astype(np.float16))
    x = random.standard_normal((3, 32, 6, 6), np.float32)

    def compiled(before, convolution):
        function = lambda x: ops.conv2d(before(x), weight, padding=1)
        return sdrt.jit(function, "cpu", precision="bf16", convolution=convolution)

    normed = lambda x: ops.silu(ops.group_norm(x, 4))
    rounded = np.asarray(compiled(normed, "int8")(x))
    assert 4e-3 < error(rounded, compiled(normed, "exact")(x)) < 2e-2
    assert np.array_equal(compiled(ops.silu, "int8")(x), compiled(ops.silu, "exact")(x))

    x[0, 3, 2, 2], x[2, 0, 0, 0] = 1e4, np.nan
    changed = np.asarray(compiled(normed, "int8")(x))
    assert np.array_equal(changed[1], rounded[1])
    assert np.isnan(changed[2]).all()


def test_qwens_vae_convolves_in_int8(unit):
    resnet = qwen_vae.Resnet(qwen_vae.QwenVaeConfig(), 32, 32)
    resnet.load({name: random_weight(name, weight.shape, F16) for name, weight in resnet.named_weights().items()})
    x = np.random.default_rng(0).standard_normal((1, 32, 6, 6), np.float32)
    exact, rounded = (sdrt.jit(resnet, "cpu", precision="bf16", convolution=kind)(x) for kind in ("exact", "int8"))
    assert 1e-3 < error(rounded, exact) < 2e-2


@on_amx
def test_only_16_bit_weights_are_multiplied_in_bf16(unit, tiny_ddpm, monkeypatch, caplog):
    x = np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)

    def step(**options):
        return sdrt.load(tiny_ddpm, "cpu", **options).loaded.model.predict(x, 500)

    with caplog.at_level(logging.INFO, "sdrt"):
        exact, narrow, fast = step(fast=True), step(type="f16"), step(type="f16", fast=True)
    assert "fast: INT8 convolutions" in caplog.messages
    assert 1e-3 < error(narrow, exact) < error(fast, exact) < 5e-2
    all_int8 = step(type="int8")
    monkeypatch.setattr("sdrt.kernels.cpu.tiles.convolution._is_int8", lambda match: False)
    assert 1e-3 < error(step(type="int8"), all_int8) and error(all_int8, exact) < 5e-2
    monkeypatch.setenv("SDRT_CPU_BF16", "off")
    assert np.array_equal(step(), exact)
    assert error(step(type="f16"), exact) < error(narrow, exact) / 3


@on_amx
@pytest.mark.parametrize("kinds", [(), outliers.KINDS], ids=["plain", "outliers"])
@pytest.mark.parametrize("family", ["sd1", "flux1"])
def test_the_picture_is_nearer_to_f32s_than_pytorchs_in_bf16(unit, family, kinds, tmp_path):
    if family == "sd1":
        pipeline = sd_miniatures.build(family)
        theirs = lambda: sd_miniatures.picture(pipeline, num_inference_steps=2)
        settings = sd_miniatures.SETTINGS | {"negative_prompt": sd_miniatures.NEGATIVE}
    else:
        pipeline = flow_miniatures.build(family)
        theirs = lambda: flow_miniatures.picture(family, pipeline, num_inference_steps=2)
        settings = flow_miniatures.SETTINGS | {"cfg_scale": flow_miniatures.CFG[family]}
    outliers.add(pipeline, theirs, kinds)
    outliers.round_weights(pipeline, torch.bfloat16)
    want = theirs()
    flow_miniatures.cast_weights(pipeline, torch.bfloat16)
    pipeline.save_pretrained(tmp_path)

    [got] = sdrt.load(tmp_path, "cpu").generate(sd_miniatures.PROMPT, **settings | {"steps": 2})
    with noise_drawn_in_f32():
        assert psnr(got, want) > max(psnr(theirs(), want), 35)


@pytest.mark.parametrize(("most", "roles"), [("off", set()), ("amx", {"diffusion", "vae"})])
@on_amx
def test_int8_convolutions_are_asked_only_of_parts_that_can_have_them(unit, most, roles, sd, monkeypatch):
    """`sdrt selftest --model` allows those parts the error of 8 bits."""
    monkeypatch.setenv("SDRT_CPU_BF16", most)
    runners = sdrt.load(sd("sd1").folder, "cpu", type="int8").loaded.compiler.runners
    assert {runner.role for runner in runners if runner.whole.options.convolution == "int8"} == roles


def test_bad_choices_are_refused(monkeypatch):
    with pytest.raises(sdrt.SettingError, match="convolution must be one of exact, int8"):
        sdrt.jit(ops.silu, convolution="int4")
    monkeypatch.setenv("SDRT_CPU_BF16", "on")
    with pytest.raises(sdrt.SettingError, match="SDRT_CPU_BF16 must be one of off, avx512, amx"):
        tile_unit()


@pytest.mark.exhaustive
def test_on_an_emulated_processor(monkeypatch):
    monkeypatch.delenv("SDRT_CPU_BF16")
    if tile_unit() == "amx":
        pytest.skip("the other tests have run on the real one")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "emulated_tiles", "-m", "not exhaustive", __file__]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
