"""Input pictures as people save them, and the settings recorded in ours."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sd_miniatures as mini
from helpers import run_cli
from PIL import ExifTags, Image, PngImagePlugin

import sdrt
from sdrt.pictures.a1111_reading import parse_parameters
from sdrt.pictures.reading import fitted, read_picture

RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))


def read(path):
    return np.asarray(read_picture(path, "white")).astype(int)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "L"),
        ("a.PNG", "P"),
        ("a.png", "LA"),
        ("a.png", "RGBA"),
        ("a.png", "I;16"),
        ("a.tif", "CMYK"),
        ("a.WebP", "RGB"),
        ("png.jpg", "RGB"),
    ],
)
def test_every_mode_gives_the_same_pixels(name, mode, tmp_path):
    picture = Image.fromarray(RAMP.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(RAMP).convert(mode)
    picture.save(tmp_path / name, "PNG" if "png" in name.lower() else None, lossless=True)
    assert np.abs(read(tmp_path / name) - RAMP[..., None]).max() <= 1


def test_a_cmyk_jpeg(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.JPG", quality=100)
    assert np.abs(read(tmp_path / "a.JPG") - (200, 30, 90)).max() <= 2


def test_transparency_is_laid_over_white(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 200, 128)).save(tmp_path / "half.png")
    Image.new("P", (2, 2)).save(tmp_path / "palette.png", transparency=0)
    assert read(tmp_path / "half.png")[0, 0].tolist() == [127, 127, 227]
    assert read(tmp_path / "palette.png").min() == 255


def test_a_rotated_photograph_is_turned_upright_and_sets_the_size(sd, tmp_path):
    picture, exif = Image.new("L", (128, 64)), Image.Exif()
    picture.paste(255, (0, 0, 64, 64))
    exif[ExifTags.Base.Orientation] = 6
    picture.save(tmp_path / "a.jpg", exif=exif)
    assert read(tmp_path / "a.jpg")[[10, 100], 32, 0].tolist() == [255, 0]
    assert sdrt.load(sd("sd1").folder).generate(init_img=tmp_path / "a.jpg", steps=1)[0].size == (64, 128)


def test_another_shape_is_cropped_about_the_centre():
    picture = Image.new("RGB", (96, 16))
    picture.paste("white", (32, 0, 64, 16))
    assert fitted(picture, 8, 8).min() == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-i", "absent.png"], "cannot read the picture"),
        (["-i", __file__], "Give a PNG"),
        (["--mask", __file__], "needs a picture"),
    ],
)
def test_bad_inputs(flags, words, sd, tmp_path):
    status, _, err = run_cli("generate", "-m", sd("sd1").folder, *flags, "-o", tmp_path / "a.png")
    assert status
    assert words in err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize("prompt", ["a kite", '-it\'s "$(touch x)" `y`; 猫\nSteps: 1, \x1b[2J \\(z\\)'])
def test_inspect_prints_a_command_that_makes_the_picture_again(prompt, suffix, sd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mini.photograph(0).save("in put.png")
    Path(sd("sd1").folder.name).symlink_to(sd("sd1").folder)  # where its name finds it
    flags = [
        "--steps",
        3,
        "-s",
        -1,
        "-b",
        2,
        "--cfg-scale",
        2.5,
        "--sampling-method",
        "dpm++2s_a",
        "--scheduler",
        "karras",
    ]
    flags += ["--clip-skip", 2, "-i", "in put.png", "--strength", 0.5, "-W", 30, "-H", 16, "--type", "f16", "-n", "fog"]
    assert run_cli("generate", "-m", sd("sd1").folder, f"--prompt={prompt}", *flags, "-o", f"a.{suffix}")[0] == 0
    command = run_cli("inspect", f"a_1.{suffix}")[1]
    assert command.strip().isprintable()
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, text=True).stdout.split(
        "\0"
    )
    assert run_cli(*words[1:-1], "-o", f"b.{suffix}")[0] == 0
    assert Path(f"b.{suffix}").read_bytes() == Path(f"a_1.{suffix}").read_bytes()
    assert not Path("x").exists()


def test_the_parameters_are_in_a1111s_form(sd, tmp_path):
    settings = {"negative_prompt": "fog", "steps": 1, "sampling_method": "euler_a", "scheduler": "karras"}
    pipeline = sdrt.load(sd("sd1").folder)
    pipeline.name = "mine, v2"
    [picture] = pipeline.generate("a kite", **settings)
    want = (
        "a kite\nNegative prompt: fog\nSteps: 1, Sampler: Euler a, Schedule type: Karras, CFG scale: 7, Seed: 42, "
        f'Clip skip: 1, Size: 64x64, Model: "mine, v2", RNG: NV, Version: sdrt {sdrt.__version__}'
    )
    for name in ("a.png", "a.jpg", "bare.png"):
        sdrt.save(picture, tmp_path / name, metadata=name != "bare.png")
    assert Image.open(tmp_path / "a.png").text["parameters"] == want
    comment = Image.open(tmp_path / "a.jpg").getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
    assert comment == b"UNICODE\0" + want.encode("utf-16-be")
    assert parse_parameters(want)["model"] == "mine, v2"
    assert "does not record" in run_cli("inspect", tmp_path / "bare.png")[2]


def with_text(path, key, text):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"tEXt", key.encode() + b"\0" + text.encode())
    Image.new("RGB", (1, 1)).save(path, pnginfo=chunks)
    return path


@pytest.mark.parametrize(
    "settings",
    [
        "Steps: 20, Sampler: DPM++ 2M Karras, CFG scale: 7.000000, Seed: 5, Size: 512x768, "
        "Model hash: 0123456789, Model: m",
        "Steps: 20, CFG scale: 7.000000, Guidance: 3.500000, Seed: 5, Size: 512x768, Model: m, "
        "Sampler: dpm++2m karras, "
        'Version: stable-diffusion.cpp, SDCPP: {"a": 1, "Seed": 2}',
    ],
)
def test_other_tools_pictures(settings, tmp_path):
    path = with_text(tmp_path / "a.png", "parameters", f"猫 here\nNegative prompt: fog\n{settings}")
    assert run_cli("-M", "metadata", "--image", path)[1] == (
        "sdrt generate --model m --prompt '猫 here' --negative-prompt fog --width 512 --height 768 --steps 20 "
        "--cfg-scale 7.000000 --seed 5 --sampling-method dpm++2m --scheduler karras\n"
    )


def test_record_version_1_still_opens_and_a_later_one_is_refused(tmp_path):
    command = run_cli("inspect", Path(__file__).parent / "data/record-1.png")[1]
    assert command == (
        "sdrt generate --model format-1.gguf --width 8 --height 8 --steps 10 --cfg-scale 7.0 --seed 42 "
        "--sampling-method ddim_trailing --scheduler trailing --rng cpu\n"
    )
    later = with_text(tmp_path / "a.png", "sdrt", json.dumps({"version": 2, "arguments": {}}))
    assert "Upgrade sdrt" in run_cli("inspect", later)[2]
