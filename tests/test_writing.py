"""Which files sdrt replaces: one that was named outright, or its own. Never one that it reads."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_cli
from PIL import Image

import sdrt
from sdrt import atomic

DATA = Path(__file__).with_name("data")
MODEL = DATA / "format-1.gguf"


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def generate(*flags, model=MODEL):
    return run_cli("generate", "-m", model, "--steps", 1, "-W", 8, "-H", 8, "--device", "cpu", *flags)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "first", "second"),
    [
        ([], ["output.png"], ["output_1.png"]),
        (["-b", 2], ["output_0.png", "output_1.png"], ["output_2.png", "output_3.png"]),
        (["-o", "~/a.jpg", "-b", 2], ["a_0.jpg", "a_1.jpg"], ["a_2.jpg", "a_3.jpg"]),
        (["-o", "out_%03d.png"], ["out_000.png"], ["out_001.png"]),
        (["-o", "run%d/a.png"], ["run0/a.png"], ["run1/a.png"]),
        (["--sheet", "-b", 2], ["output.png"], ["output_1.png"]),
    ],
)
def test_a_name_that_sdrt_chooses_is_the_next_free_one(flags, first, second):
    assert generate(*flags)[0] == 0
    before = contents()
    status, out, _ = generate(*flags, "-s", 7)
    assert (status, sorted(before), sorted(contents())) == (0, first, first + second)
    assert before.items() <= contents().items()
    assert all(name in out for name in second)


def test_a_file_named_outright_is_replaced_and_keeps_its_mode():
    Path("a.png").write_bytes(b"old")
    Path("a.png").chmod(0o440)
    os.link("a.png", "other name.png")
    assert generate("-o", "a.png")[0] == 0
    assert (Image.open("a.png").size, Path("a.png").stat().st_mode & 0o777) == ((8, 8), 0o440)
    assert Path("other name.png").read_bytes() == b"old"


def test_nothing_is_written_through_a_link():
    Path("output.png").symlink_to("gone.png")
    Path("earlier.png").write_bytes(b"old")
    Path("latest.png").symlink_to("earlier.png")
    assert generate()[0] == generate("-o", "latest.png")[0] == 0
    assert sorted(contents()) == ["earlier.png", "latest.png", "output_1.png"]
    assert Path("earlier.png").read_bytes() == b"old"


def test_an_input_picture_is_never_written():
    Image.new("RGB", (8, 8), "red").save("output.png")
    Image.new("L", (8, 8), "white").save("mask.png")
    os.link("output.png", "hard.png")
    Path("soft.png").symlink_to("output.png")
    before = contents()
    inputs = ["-i", "~/output.png", "--mask", "mask.png"]
    for output in ("output.png", "~/output.png", "new/../output.png", "hard.png", "soft.png", "mask.png"):
        status, _, err = generate(*inputs, "-o", output, model=DATA / "release/sd1.gguf")
        assert (status, contents()) == (2, before) and "one of the inputs" in err
    assert generate(*inputs, model=DATA / "release/sd1.gguf")[1].startswith("output_1.png ")
    assert before.items() <= contents().items()


def test_a_model_is_never_written(tiny_ddpm):
    Path("m.gguf").write_bytes(MODEL.read_bytes())
    os.link("m.gguf", "hard.gguf")
    os.link(tiny_ddpm / "unet/config.json", "config.gguf")
    os.link(tiny_ddpm / "unet/config.json", "config.png")
    before = contents()
    for model, output in [("~/m.gguf", "~/m.gguf"), ("m.gguf", "hard.gguf"), (tiny_ddpm, "config.gguf")]:
        assert "one of the inputs" in run_cli("convert", model, "-o", output, "--type", "f16")[2]
        with pytest.raises(sdrt.SettingError, match="one of the inputs"):
            sdrt.convert(model, output)
    assert "one of the inputs" in generate("-o", "config.png", model=tiny_ddpm)[2]
    assert "must end in .gguf" in run_cli("convert", "m.gguf", "-o", "m.safetensors")[2]
    assert contents() == before


def test_converting_without_a_name_or_as_a_dry_run():
    Path("output.gguf").write_bytes(b"old")
    assert run_cli("-M", "convert", "-m", MODEL, "--dry-run")[1].startswith("would write output_1.gguf")
    assert run_cli("convert", MODEL, "-o", "new/m.gguf", "--dry-run")[0] == 0
    assert os.listdir() == ["output.gguf"]
    assert run_cli("-M", "convert", "-m", MODEL)[1].startswith("output_1.gguf")
    assert Path("output.gguf").read_bytes() == b"old"


@pytest.mark.parametrize("hard_links", [True, False])
def test_two_commands_at_once_take_two_names(hard_links, monkeypatch):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", no_links)
    slow = atomic.default_output("a.txt")
    quick = atomic.default_output("a.txt")
    with slow.written() as first, quick.written() as second:
        first.write_text("slow")
        second.write_text("quick")
    assert contents() == {"a.txt": b"quick", "a_1.txt": b"slow"}
    assert (quick.path.name, slow.path.name) == ("a.txt", "a_1.txt")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_killed_conversion_leaves_nothing_behind(number):
    script = f"import os, sys, sdrt; sdrt.convert(*sys.argv[1:], progress=lambda *_: os.kill(os.getpid(), {number:d}))"
    heed = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it
    assert subprocess.run([sys.executable, "-c", script, MODEL, "m.gguf"], preexec_fn=heed).returncode == -number
    left_behind = [".partial"] if number == signal.SIGKILL else []
    assert [Path(name).suffix for name in os.listdir()] == left_behind
    with atomic.written_atomically(Path("meanwhile.txt")):
        sdrt.convert(MODEL, "m.gguf")
    assert sorted(os.listdir()) == ["m.gguf", "meanwhile.txt"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--image", "photo.png"], "with -i (--init-img)"),
        (["-M", "convert", "-p", "<lora:ink:1>"], "no use for --prompt, --steps"),
        (["-M", "metadata", "--image", DATA / "record-1.png", "-o", "a.png"], "no use for --model, --output"),
    ],
)
def test_a_flag_that_the_mode_would_ignore_is_refused(flags, words):
    status, _, err = run_cli("-m", MODEL, "--steps", 1, *flags)
    assert (status, contents()) == (2, {}) and words in err
