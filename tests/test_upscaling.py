"""ESRGAN upscalers against spandrel: alone, after a generation, and within hires fix."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import upscalers
from helpers import psnr, run_cli
from PIL import Image
from safetensors.torch import save_file
from test_guidance import ours

import sdrt
from sdrt.addons import upscaler as tiling
from sdrt.pictures.metadata import recorded_arguments

PHOTO = Image.open(Path(__file__).parent / "data/astronaut.webp")
SMALL = PHOTO.resize((37, 26))


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    torch.save(upscalers.random_state("compact", upscale=2), path := tmp_path_factory.mktemp("upscalers") / "twice.pth")
    return path


@pytest.mark.parametrize(
    ("kind", "sizes", "naming", "form"),
    [
        ("rrdb", {}, None, "before 1.6"),
        ("rrdb", {}, "real", "params_ema"),
        ("rrdb", {}, "bsrgan", "safetensors"),
        ("rrdb", {"scale": 1}, None, "safetensors"),
        ("rrdb", {"scale": 8}, None, "params"),
        ("rrdb", {"in_nc": 12, "shuffle_factor": 2}, "real", "params"),
        ("compact", {}, None, "params"),
        ("compact", {"upscale": 3}, None, "safetensors"),
    ],
)
def test_each_network_in_each_of_its_files(kind, sizes, naming, form, tmp_path):
    state, path = upscalers.random_state(kind, **sizes), tmp_path / "upscaler.pth"
    state = upscalers.renamed(state, naming) if naming else state
    if form == "safetensors":
        save_file(state, path := path.with_suffix(".safetensors"))
    elif form == "before 1.6":
        torch.save(state, path, _use_new_zipfile_serialization=False)
    else:
        torch.save({"params": {name: 0 * x for name, x in state.items()}, form: state}, path)
    want = upscalers.reference(state, SMALL)
    assert psnr(sdrt.load_upscaler(path, "cpu").upscale(SMALL), want) > 60 > psnr(SMALL.resize(want.size), want)
    assert np.std(want) > 10


def test_an_old_pickle_that_is_cut_short_is_refused(tmp_path):
    torch.save(upscalers.random_state("compact"), path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    whole = path.read_bytes()
    for size in (20, 600, len(whole) - 9000, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(sdrt.ModelError, match="ownload it again"):
            sdrt.load_upscaler(path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["realesr-animevideov3-x4", pytest.param("realesrgan-x4plus", marks=pytest.mark.slow)]
)  # fmt: skip
def test_trained_weights_on_a_photograph_whole_and_in_tiles(name, tmp_path, monkeypatch):
    state, small = upscalers.trained_state(name), PHOTO.reduce(2).crop((0, 24, 128, 64))
    small = Image.fromarray(np.hstack([small, small]))
    save_file(state, tmp_path / "trained.safetensors")
    upscaler = sdrt.load_upscaler(tmp_path / "trained.safetensors", "cpu")
    whole = upscaler.upscale(small)
    assert psnr(whole, upscalers.reference(state, small)) > 50 and psnr(whole.reduce(4), small) > 25

    monkeypatch.setattr(tiling, "_MOST_VALUES", 1)
    monkeypatch.setattr(tiling, "_LEAST_TILE", 64)
    assert np.abs(np.asarray(upscaler.upscale(small), int) - whole).max() <= 2
    monkeypatch.setattr(
        tiling, "_spans", lambda size, *_: [tiling._Span(*[range(x, x + size // 2)] * 2) for x in (0, size // 2)]
    )
    assert np.abs(np.asarray(upscaler.upscale(small), int) - whole).max() > 10


def test_tiles_hold_a_cap(twice, rpc):
    picture, peaks = PHOTO.resize((301, 203)), []
    for cap in (None, 0.006):
        upscaler = sdrt.load_upscaler(twice, rpc, max_vram=cap)
        rpc.make_room(0, {}, 0, 0, 0)
        rpc.allocator.peak = before = rpc.allocator.allocated
        peaks.append((upscaler.upscale(picture), rpc.allocator.peak - before))
    assert psnr(peaks[0][0], peaks[1][0]) > 60 and peaks[1][1] <= 0.006 * 2**30 < peaks[0][1]


def test_after_a_generation(sd, twice):
    model, state = sd("sd1"), torch.load(twice)
    plain = ours(model, {"upscale_model": twice}, upscale_repeats=0)
    assert psnr(plain, model.reference()) > 50 and "upscale_model" not in plain.info["sdrt"]
    made = ours(model, {"upscale_model": twice}, upscale_repeats=2)
    assert psnr(made, upscalers.reference(state, upscalers.reference(state, plain))) > 50
    assert recorded_arguments(made).items() >= {"upscale_model": "twice.pth", "upscale_repeats": 2, "width": 88}.items()
    assert recorded_arguments(sdrt.load_upscaler(twice).upscale(plain, 2)) == recorded_arguments(made)
    with pytest.raises(sdrt.SettingError, match="the limit is 16,384"):
        ours(model, {"upscale_model": twice}, upscale_repeats=8)


def test_a_tiling_picture_still_tiles(sd, twice, monkeypatch):
    plain = ours(sd("sd1"), circular=True, steps=1, width=160)
    around = upscalers.reference(torch.load(twice), np.pad(plain, [(8, 8), (8, 8), (0, 0)], "wrap"))
    for most in (1 << 30, 1):
        monkeypatch.setattr(tiling, "_MOST_VALUES", most)
        made = ours(sd("sd1"), {"upscale_model": twice}, circular=True, steps=1, width=160)
        assert psnr(made, np.asarray(around)[16:-16, 16:-16]) > 60


def test_as_the_upscaler_of_hires_fix(sd, twice):
    model, size = sd("sd1"), {"width": 48, "height": 32}
    enlarged = upscalers.reference(torch.load(twice), ours(model, **size)).resize((72, 48), Image.Resampling.LANCZOS)
    want = ours(model, init_img=enlarged, width=72, height=48, steps=8, strength=3 / 8)
    hires = {**size, "hires": True, "hires_scale": 1.5, "hires_denoising_strength": 0.5}
    made = ours(model, {"hires_upscalers_dir": twice.parent}, **hires, hires_upscaler="twice")
    assert psnr(made, want) > 50 > psnr(ours(model, **hires, hires_upscaler="Lanczos"), want)
    assert json.loads(made.info["sdrt"])["arguments"]["hires_upscaler"] == "twice.pth"
    with pytest.raises(sdrt.SettingError, match="or the name of an upscaler"):
        ours(model, **hires, hires_upscaler=str(twice))


def test_the_commands(sd, twice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clear = SMALL.convert("RGBA")
    clear.putalpha(Image.linear_gradient("L").resize(SMALL.size))
    clear.save("in.png")
    assert run_cli("upscale", "in.png", "in.png", "--upscale-model", twice)[1].startswith("output_0.png (74x52)")
    assert run_cli("-M", "upscale", "-i", "in.png", "--upscale-model", twice, "--upscale-tile-size", 64)[0] == 0
    made = Image.open("output.png")
    assert made.tobytes() == Image.open("output_1.png").tobytes() and "twice.pth" in made.text["parameters"]
    assert psnr(made.getchannel("A").reduce(2), clear.getchannel("A")) > 40
    for flags, words in [
        (["upscale", "in.png", "--upscale-model", twice, "-o", "in.png"], "is one of the inputs"),
        (["upscale", "in.png"], "give an upscaler"),
        (["-M", "upscale", "-i", "in.png", "--upscale-model", twice, "--steps", 3], "no use for --steps"),
    ]:
        assert words in run_cli(*flags)[2]
    hires = ["--hires", "--hires-upscaler", twice, "-W", 16, "-H", 16, "--steps", 1, "-o", "hires.png"]
    assert run_cli("-m", sd("sd1").folder, *hires)[0] == 0 and Image.open("hires.png").size == (32, 32)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [pytest.param("rrdb", marks=pytest.mark.slow), "compact"])
def test_on_a_gpu(kind, gpu, tmp_path):
    save_file(
        state := upscalers.random_state(kind, **{"num_blocks": 1} if kind == "rrdb" else {}), tmp_path / "a.safetensors"
    )
    small = PHOTO.resize((8, 6))
    assert (
        psnr(sdrt.load_upscaler(tmp_path / "a.safetensors", gpu).upscale(small), upscalers.reference(state, small)) > 50
    )
