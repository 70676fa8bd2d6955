"""The DDPM family, from its network to its pictures, against diffusers."""

import json
import shutil
from pathlib import Path

import miniatures
import numpy as np
import pytest
import torch
from helpers import drawer, error, psnr, run_cli
from PIL import Image

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.nets.pixel_unet import PixelUNet
from sdrt.pipeline.identify import identify
from sdrt.weights import catalogue
from sdrt.weights.locate import open_checkpoint

REAL = "google/ddpm-cifar10-32"
DDIM = {"sampling_method": "ddim_trailing", "rng": "cpu", "steps": 10}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1, "attention_head_dim": None},
        {"center_input_sample": True, "add_attention": False, "layers_per_block": 2, "time_embedding_dim": 24},
    ],
)
@pytest.mark.parametrize("stock", [False, True])
def test_network(changes, stock):
    theirs = miniatures.tiny_unet(**changes)
    ours = PixelUNet(theirs.config).load(theirs.state_dict())
    assert ours.named_weights().keys() == theirs.state_dict().keys()
    x, timesteps = drawer(0)(2, 3, 6, 10), np.array([3, 700], np.float32)
    want = theirs(torch.from_numpy(x), torch.from_numpy(timesteps)).sample.detach()
    assert error(sdrt.jit(ours, "cpu", stock=stock)(x, timesteps), want) < 1e-4


@pytest.mark.exhaustive
def test_on_a_gpu_a_step_is_one_capture_and_agrees_with_the_cpu(gpu, tiny_ddpm):
    subject, before = bench.StepBench(open_checkpoint(tiny_ddpm), gpu), gpu.stats()
    step = subject.step({"batch_count": 1})
    results = [step() for _ in range(3)]
    assert (
        error(results[-1], bench.StepBench(open_checkpoint(tiny_ddpm), sdrt.device("cpu")).step({"batch_count": 1})())
        < 5e-3
    )
    assert np.array_equal(results[0], results[-1])
    weights = subject.loaded.model.networks["unet"].named_weights().values()
    assert subject.resident_bytes() >= sum(weight.size for weight in weights)
    plan = subject.explain()
    assert (plan.splits, plan.fallbacks, gpu.stats().replays - before.replays) == (1, (), 2)
    assert not {item.ops[0] for item in plan.steps if not item.kernel} & {"conv2d", "attention", "linear", "group_norm"}
    assert sum(item.ops == ("convert",) for item in plan.steps) <= 4  # at the two ends only


@pytest.fixture(scope="module")
def real_reference():
    return miniatures.ddim_pictures(REAL, [42], 10)[0]


@pytest.mark.parametrize(("kind", "decibels"), [(None, 45), ("f16", 35)])
def test_real_weights_give_diffusers_picture(kind, decibels, real_reference, tmp_path):
    model = tmp_path / "m.gguf" if kind else REAL
    if kind:
        assert run_cli("convert", REAL, "-o", model, "--type", kind)[0] == 0
    flags = ["--sampling-method", "ddim_trailing", "--rng", "cpu", "--steps", 10, "--device", "cpu", "-b", 2]
    assert run_cli("generate", "-m", model, *flags, "-o", tmp_path / "p.png")[0] == 0
    assert psnr(Image.open(tmp_path / "p_0.png"), real_reference) > decibels
    assert psnr(Image.open(tmp_path / "p_1.png"), real_reference) < 20


def test_the_card_has_the_published_sizes():
    published = identify(open_checkpoint(REAL))[1].parts["unet"]
    random = random_checkpoint(catalogue.find_card(REAL)).parts["unet"]
    assert {name: x.shape for name, x in random.tensors.items()} == {
        name: x.shape for name, x in published.tensors.items()
    }


@pytest.fixture(scope="module")
def tiny_reference(tiny_ddpm):
    return miniatures.ddim_pictures(tiny_ddpm, [42], 10)[0]


def stored_as(form, source, folder):
    if form == "shards":
        return miniatures.save_tiny_ddpm(folder, max_shard_size="50KB")
    if form == "variant shards":
        return miniatures.save_tiny_ddpm(folder, max_shard_size="50KB", variant="fp16")
    if form == "lone file":
        return source / "unet/diffusion_pytorch_model.safetensors"
    if form == "gguf":
        sdrt.convert(source, folder / "first.gguf")
        sdrt.convert(folder / "first.gguf", folder / "again.gguf")
        return folder / "again.gguf"
    shutil.copytree(source, folder)
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(form))
    return folder


@pytest.mark.parametrize("form", ["shards", "variant shards", "lone file", "gguf", "utf-8-sig", "utf-16"])
def test_every_way_of_storing_gives_the_same_picture(form, tiny_ddpm, tiny_reference, tmp_path):
    [picture] = sdrt.load(stored_as(form, tiny_ddpm, tmp_path / "模型 é"), "cpu").generate(**DDIM)
    assert psnr(picture, tiny_reference) > 45


def test_format_version_1_still_opens():
    data = Path(__file__).with_name("data")
    [picture] = sdrt.load(data / "format-1.gguf", "cpu").generate(**DDIM)
    assert psnr(picture, Image.open(data / "format-1.png")) > 45


def test_a_newer_format_is_refused(tiny_ddpm, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sdrt.weights.bundle.VERSION", 99)
        sdrt.convert(tiny_ddpm, tmp_path / "m.gguf")
    with pytest.raises(sdrt.ModelError, match="format version 99.*Upgrade sdrt"):
        sdrt.load(tmp_path / "m.gguf")


@pytest.mark.parametrize("kind", ["bf16", "q8_0"])
def test_a_type_at_load_equals_the_converted_file(kind, tiny_ddpm, tmp_path):
    sdrt.convert(tiny_ddpm, tmp_path / "m.gguf", kind)
    assert kind in {str(weight.dtype) for weight in sdrt.load_weights(tmp_path / "m.gguf").values()}
    assert (
        sdrt.load(tmp_path / "m.gguf").generate(steps=3)[0].tobytes()
        == sdrt.load(tiny_ddpm, type=kind).generate(steps=3)[0].tobytes()
    )


@pytest.mark.parametrize("method", ["euler", "euler_a", "dpm++2m", "ddim_trailing"])
def test_a_picture_depends_on_its_seed_and_not_on_its_batch(method, tiny_ddpm):
    pipeline = sdrt.load(tiny_ddpm, "cpu")
    batch = pipeline.generate(seed=5, batch_count=3, steps=3, sampling_method=method)
    [alone] = pipeline.generate(seed=7, steps=3, sampling_method=method)
    assert [picture.info["seed"] for picture in batch] == [5, 6, 7]
    assert batch[2].tobytes() == alone.tobytes() != batch[1].tobytes()


def test_a_random_seed_is_reported_and_repeats(tiny_ddpm):
    pipeline = sdrt.load(tiny_ddpm)
    first, second = (pipeline.generate(seed=-1, steps=2)[0] for _ in range(2))
    assert first.info["seed"] != second.info["seed"]
    assert pipeline.generate(seed=first.info["seed"], steps=2)[0].tobytes() == first.tobytes()


def test_sizes_progress_and_closing(tiny_ddpm, caplog):
    seen = []
    with sdrt.load(tiny_ddpm) as pipeline:
        assert pipeline.generate(steps=1)[0].size == (8, 8)
        pictures = pipeline.generate(
            steps=2, width=63, height=64, batch_count=3, progress=lambda *done: seen.append(done)
        )
    assert [picture.size for picture in pictures] == [(64, 64)] * 3
    assert "width 63 is rounded up to 64" in caplog.text
    assert seen == [(2, 6), (4, 6), (5, 6), (6, 6)]
    with pytest.raises(sdrt.SdrtError, match="closed"):
        pipeline.generate()


def test_values_that_are_not_finite_stop_the_run(tmp_path):
    unet = miniatures.tiny_unet()
    unet.conv_in.weight.data[0, 0, 0, 0] = float("nan")
    unet.save_pretrained(miniatures.save_tiny_ddpm(tmp_path) / "unet")
    with pytest.raises(sdrt.ModelError, match="not finite at step 1"):
        sdrt.load(tmp_path).generate()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"act_fn": "mish"}, "act_fn to 'mish'"),
        ({"block_out_channels": [16, 48]}, "has shape"),
        ({"block_out_channels": None}, "cannot have None as block_out_channels"),
        ({"down_block_types": ["SkipDownBlock2D"] * 2}, "SkipDownBlock2D"),
        ({"_class_name": "Other"}, "not of a family"),
    ],
)
def test_a_configuration_that_cannot_run_is_refused(change, words, tiny_ddpm, tmp_path):
    path = shutil.copytree(tiny_ddpm, tmp_path / "m") / "unet/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(sdrt.ModelError, match=words):
        sdrt.load(tmp_path / "m")


def test_the_preview_of_a_model_on_pixels_is_its_estimate(tiny_ddpm):
    seen = []
    [made] = sdrt.load(tiny_ddpm, "cpu").generate(steps=3, sampling_method="euler", preview=seen.append)
    assert len(seen) == 3 and psnr(seen[-1], made) > 45 > psnr(seen[0], made)
