"""The command line, as users call it."""

import signal
import subprocess
import sys
import time

import pytest
from helpers import run_cli
from PIL import Image


def generate(model, *flags):
    return run_cli("generate", "-m", model, "--steps", 2, *flags)


@pytest.mark.parametrize(
    ("output", "count", "names", "kind"),
    [
        ("new/folder/a.png", 1, ["a.png"], "PNG"),
        ("模型 é.JPG", 2, ["模型 é_0.JPG", "模型 é_1.JPG"], "JPEG"),
        ("100%_%03d.webp", 2, ["100%_000.webp", "100%_001.webp"], "WEBP"),
    ],
)
def test_outputs_are_named_and_typed_as_asked(output, count, names, kind, tiny_ddpm, tmp_path):
    status, out, err = generate(tiny_ddpm, "-o", tmp_path / output, "-b", count, "-s", 9, "-W", 12, "-H", 6)
    assert status == 0
    assert sorted(path.name for path in (tmp_path / output).parent.iterdir()) == names
    picture = Image.open((tmp_path / output).parent / names[0])
    assert (picture.format, picture.size) == (kind, (12, 6))
    assert "(seed 9)" in out
    assert "100%" in err


def test_a_sheet(tiny_ddpm, tmp_path):
    assert "seed 42 to 49" in generate(tiny_ddpm, "-b", 8, "--sheet", "-o", tmp_path / "sheet.png")[1]
    generate(tiny_ddpm, "-s", 49, "-o", tmp_path / "last.png")
    sheet = Image.open(tmp_path / "sheet.png")
    assert sheet.size == (32, 16)
    assert sheet.crop((24, 8, 32, 16)).tobytes() == Image.open(tmp_path / "last.png").tobytes()


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--steps", 0], 2, "steps must be a whole number from 1"),
        (["-W", 0], 2, "width must be"),
        (["-b", 0], 2, "batch_count must be"),
        (["--cfg-scale", "nan"], 2, "cfg_scale must be"),
        (["--sampling-method", "eular"], 2, "one of euler, euler_a"),
        (["--type", "q9"], 2, "weight type must be one of"),
        (["-o", "picture.txt"], 2, "must end in one of .png"),
        (["--nonesuch"], 2, "unrecognized arguments"),
        (["--device", "cuda:99"], 1, "cuda"),
        (["-m", "absent.gguf"], 1, "there is no model 'absent.gguf'"),
        (["-m", "folder/absent.safetensors"], 1, "there is no model"),
        (["-m", "."], 1, "no model_index.json"),
        (["-o", "/dev/null/a.png"], 1, "cannot write"),
    ],
)
def test_mistakes_get_one_message_and_no_picture(flags, status, words, tiny_ddpm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    got, _, err = generate(tiny_ddpm, *flags)
    assert (got, list(tmp_path.iterdir())) == (status, [])
    assert words in err
    assert "sampling on" not in err


def test_convert_and_inspect(tiny_ddpm, tmp_path):
    path = tmp_path / "m.gguf"
    assert run_cli("convert", tiny_ddpm, "-o", path, "--type", "f16")[0] == 0
    status, out, _ = run_cli("inspect", path, "--tensors")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert {
        "family ddpm",
        "format GGUF",
        "sdrt.version 1",
        "conv_in.weight f16 (16, 3, 3, 3)",
        "conv_in.bias f32 (16,)",
    } <= set(lines)
    before = path.read_bytes()
    assert run_cli("convert", path, "-o", path, "--type", "q4_0")[0] == 2
    assert path.read_bytes() == before


def test_a_failed_conversion_leaves_the_old_file_and_nothing_else(tiny_ddpm, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "m.gguf").write_bytes(b"old")
    monkeypatch.setattr("gguf.GGUFWriter.write_tensor_data", full_disk)
    status, _, err = run_cli("convert", tiny_ddpm, "-o", path)
    assert (status, path.read_bytes(), list(tmp_path.iterdir())) == (1, b"old", [path])
    assert "No space left" in err


def test_listings():
    assert run_cli("devices")[1].splitlines()[1].startswith("cpu ")
    assert any("cuda.conv2d.v1" in line and "capture-safe" in line for line in run_cli("kernels")[1].splitlines())
    assert "ddpm-cifar10" in run_cli("generate", "-h")[1]


@pytest.mark.parametrize(("flags", "label"), [([], "cpu.conv2d.v1"), (["--stock"], "ggml conv2d")])
def test_bench_needs_no_download(flags, label, monkeypatch):
    monkeypatch.delattr("sdrt.weights.hub.fetch")
    status, out, _ = run_cli(
        "bench", "google/ddpm-cifar10-32", "-b", 1, "--repeats", 1, "--profile", "--device", "cpu", *flags
    )
    assert status == 0
    assert "random weights, 32x32, batch 1" in out
    assert label in out


def test_ctrl_c_exits_with_130_and_keeps_finished_pictures(tiny_ddpm, tmp_path):
    flags = ["-m", tiny_ddpm, "-b", "9999", "-W", "64", "-H", "64", "--steps", "2", "-o", tmp_path / "%d.png"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    child = subprocess.Popen(
        [sys.executable, "-m", "sdrt", "generate", *flags],
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=restore,
    )
    while not (tmp_path / "1.png").exists() and child.poll() is None:
        time.sleep(0.05)
    child.send_signal(signal.SIGINT)
    assert b"Traceback" not in child.communicate()[1]
    assert child.returncode == 130
    assert all(Image.open(path).load() for path in tmp_path.iterdir())


def test_a_pasted_stable_diffusion_cpp_command(sd, tmp_path):
    tuning = "--diffusion-fa --fa --vae-tiling --offload-to-cpu --clip-on-cpu --vae-on-cpu --vae-conv-direct --mmap"
    tuning += " --diffusion-conv-direct --color --guidance 3.5 --flow-shift 3 -t -1 -M img_gen --clip-skip -1"
    common = ["-p", "a kite", "--steps", 2, "--rng", "std_default", "--sampler-rng", "cpu"]
    folder = sd("sd1").folder
    parts = ["--diffusion-model", folder / "unet/diffusion_pytorch_model.safetensors", "--vae", folder / "vae"]
    parts += ["--clip_l", folder / "text_encoder/model.safetensors", "--backend", "te=cpu,vae=cpu,diffusion=CPU"]
    assert run_cli(*parts, *common, *tuning.split(), "-o", tmp_path / "a.png")[0] == 0
    assert run_cli("generate", "-m", folder, *common, "--device", "cpu", "-o", tmp_path / "b.png")[0] == 0
    assert Image.open(tmp_path / "a.png").tobytes() == Image.open(tmp_path / "b.png").tobytes()
    assert run_cli("--list-devices")[1] == run_cli("devices")[1]
