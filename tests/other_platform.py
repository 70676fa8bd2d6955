"""Tests for an installed sdrt on another platform. They run in the folder that platform_samples.py fills."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import f16_range_cases
import numpy as np
import pytest
from PIL import Image

import sdrt
from sdrt import host

SETTINGS = json.loads(Path("settings.json").read_text())
SMALL = ["--device", "cpu", "-W", "32", "-H", "32", "--steps", "1"]
SDRT = [sys.executable, "-m", "sdrt"]
NEWEST_ARM = "max,sve128=on,pauth=off"
EMULATED_ARM = {"cortex-a72": "armv8.0_1", "neoverse-n1": "armv8.2_2", NEWEST_ARM: "armv8.6_1"}
on_vulkan = pytest.mark.skipif("GGML_VK_VISIBLE_DEVICES" not in os.environ, reason="needs a Vulkan driver")


def run(*words, **options):
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", **options)


def is_within(decibels, name, picture):
    want = np.load(f"{name}.npy").astype(float)
    return want.std() > 1 and np.mean((np.asarray(picture) - want) ** 2) < 255**2 / 10 ** (decibels / 10)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_picture_is_that_of_x86_linux(name, monkeypatch):
    monkeypatch.setenv("SDRT_CPU_BF16", "off")
    with sdrt.load(f"{name}.gguf", "cpu") as pipeline:
        assert is_within(50, name, pipeline.generate(**SETTINGS[name])[0])


@on_vulkan
@pytest.mark.parametrize("name", SETTINGS)
def test_vulkan_is_the_default_and_gives_that_picture(name):
    assert sdrt.device().name == "vulkan:0"
    with sdrt.load(f"{name}.gguf") as pipeline:
        assert is_within(50, name, pipeline.generate(**SETTINGS[name])[0])


@on_vulkan
def test_vulkan_takes_large_values_and_many_rows():
    assert all(f16_range_cases.error(name, "vulkan:0") < 5e-3 for name in f16_range_cases.CASES)
    rows = np.random.default_rng(0).standard_normal((70_000, 8), np.float32)
    assert np.allclose(*(sdrt.jit(sdrt.ops.layer_norm, each)(rows) for each in ("vulkan:0", "cpu")), atol=1e-4)


@pytest.mark.skipif("WINEDLLOVERRIDES" not in os.environ, reason="needs Wine")
def test_without_vulkan_the_cpu_is_used(tmp_path):
    import winreg

    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, r"Software\Wine\DllOverrides") as key:
        winreg.SetValueEx(key, "vulkan-1", 0, winreg.REG_SZ, "")
        try:
            done = run(*SDRT, "generate", "-m", "ddpm.gguf", "--steps", "1", "-o", tmp_path / "a.png")
        finally:
            winreg.DeleteValue(key, "vulkan-1")
    assert done.returncode == 0 and "Install your GPU's driver" in done.stderr, done.stderr


@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="needs qemu")
def test_a_picture_in_arms_bf16(tmp_path):
    """Its 16-bit weights are multiplied in BF16, so that it is near to the exact picture and no nearer."""
    command = [*SDRT, "generate", "-m", "ddpm.gguf", "--steps", "4", "-o", tmp_path / "a.png"]
    done = run(*command, env=os.environ | {"QEMU_CPU": NEWEST_ARM})
    assert done.returncode == 0, done.stderr
    assert [is_within(each, "ddpm", Image.open(tmp_path / "a.png")) for each in (40, 65)] == [True, False]


@pytest.mark.parametrize("processor", EMULATED_ARM if "QEMU_CPU" in os.environ else [""])
def test_the_kernels(processor):
    environment = os.environ | ({"QEMU_CPU": processor} if processor else {})
    ask = "import sdrt; print(sdrt.device('cpu').info.architecture)"
    assert not processor or run(sys.executable, "-c", ask, env=environment).stdout.strip() == EMULATED_ARM[processor]
    done = run(*SDRT, "selftest", "--device", "cpu", env=environment)
    assert done.returncode == 0 and "q4_K" in done.stdout, done
    assert processor != NEWEST_ARM or "tiles: INT8 conv" in done.stdout
    left_to_ggml = ("one row", "few rows") if processor == "cortex-a72" else ()  # which has no sdot
    unchecked = [line for line in done.stdout.splitlines() if "not checked" in line]
    assert all(any(case in line for case in left_to_ggml) for line in unchecked), unchecked


def test_an_assertion_of_ggmls_is_an_error():
    from sdrt.ggml import lib

    with pytest.raises(sdrt.GgmlError):
        lib.ggml_backend_buffer_get_size(sdrt.ggml.ffi.NULL)


def test_long_paths_that_are_not_ascii(tmp_path):
    folder = tmp_path.joinpath(*["模型 é " + "x" * 60] * 5)
    folder.mkdir(parents=True)
    model = shutil.copy("sd1.gguf", tmp_path / "модель.gguf")  # Wine 8 cannot resolve a long path, as loading does
    for prompt in ("a kite", "猫"):  # the second replaces the first
        done = run(*SDRT, "generate", "-m", model, "-p", prompt, "-o", folder / "絵.png", *SMALL)
        assert done.returncode == 0, done.stderr
    assert os.listdir(folder) == ["絵.png"]
    with Image.open(folder / "絵.png") as picture:
        assert picture.info["parameters"].startswith("猫")


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere an open file can be replaced")
def test_a_picture_is_kept_when_its_name_is_in_use(tmp_path):
    sdrt.save(Image.new("L", (1, 1), 1), tmp_path / "a.png")
    with open(tmp_path / "a.png", "rb"), pytest.raises(sdrt.SdrtError, match="the new file is a_1.png"):
        sdrt.save(Image.new("L", (1, 1), 2), tmp_path / "a.png")
    assert {path.name: Image.open(path).getpixel((0, 0)) for path in tmp_path.iterdir()} == {"a.png": 1, "a_1.png": 2}


def test_a_batch_resumes_and_keeps_another_out(tmp_path):
    (tmp_path / "prompts.txt").write_text("a kite\r\nun café\r\n", "utf-8")
    command = [*SDRT, "batch", tmp_path / "prompts.txt", "-o", tmp_path / "out", "-m", "sd1.gguf", *SMALL]
    assert "2 made" in run(*command).stdout and "0 made, 2 there already" in run(*command).stdout
    [manifest] = (path for path in (tmp_path / "out").iterdir() if path.suffix != ".png")
    with open(manifest, "a+b") as file:
        host.lock_file(file)
        assert "another batch is writing" in run(*command).stderr


def test_the_server_gives_a_picture():
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*SDRT, "serve", "-m", "sd1.gguf", "--listen-port", "0", *SMALL], **pipes) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline().decode())[0]
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            job = json.load(fetch(f"{address}/sdrt/v1/jobs", b'{"prompt": "a kite"}'))["id"]
            assert b"succeeded" in fetch(f"{address}/sdrt/v1/jobs/{job}/events").read()
            assert Image.open(io.BytesIO(fetch(f"{address}/sdrt/v1/jobs/{job}/pictures/0").read())).size == (32, 32)
        finally:
            server.send_signal(signal.SIGTERM)
