"""The wheel, in a clean environment outside the checkout.

It has two of the four CPU variants, to save time.
"""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import release_pictures
from helpers import psnr, run_cli
from PIL import Image
from test_release import assert_pinned

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86's variants")]
# Where the environment picks OpenBLAS's kernels, NumPy uses AVX2 on any processor, and cannot be imported on a Nehalem.
# A Haswell without F16C runs those, and is still too old for the haswell variant.
OLD_PROCESSOR = "Haswell,-f16c,-bmi2" if "OPENBLAS_CORETYPE" in os.environ else "Nehalem"


def test_the_wheel_needs_no_compiler_and_picks_its_variant(tmp_path, flow):
    options = ["-Ccmake.define.SDRT_BACKEND=cpu", "-Ccmake.define.SDRT_CPU_VARIANTS=x64,haswell"]
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", *options, "-w", tmp_path, ROOT], check=True
    )
    [wheel] = tmp_path.glob("sdrt-*-py3-none-*.whl")
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {
        "LICENSE",
        "NOTICE",
        "clip-merges.LICENSE",
        "index.html",
        "py.typed",
        "sdrt_kernel.h",
        "sd-1.5.toml",
    } <= names
    assert wheel.stat().st_size < 30e6

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    model = shutil.copy(ROOT / "tests/data/format-1.gguf", tmp_path)
    subprocess.run([python, "-I", "-m", "pip", "install", "-q", "--no-compile", wheel], check=True)

    def run(*words, before=(), path=""):
        environment = {**os.environ, "PATH": path, "PYTHONPATH": ""}
        command = [*before, python, "-m", "sdrt", *words]
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        )
        return result.stdout

    run("generate", "-m", model, "--steps", "2", "-o", "native.png")
    qemu = shutil.which("qemu-x86_64")
    if qemu:  # this imports no NumPy
        script = "from sdrt.ggml import library; assert library.CPU_VARIANT == 'x64'"
        subprocess.run([qemu, "-cpu", "Nehalem", python, "-I", "-c", script], check=True)
    emulated = {OLD_PROCESSOR: "x64", "Haswell": "haswell"} if qemu else {}
    for processor, variant in emulated.items():
        emulator = [qemu, "-cpu", processor]
        assert f" {variant} " in run("devices", before=emulator)
        run("generate", "-m", model, "--steps", "2", "-o", "emulated.png", before=emulator)
        assert psnr(Image.open(tmp_path / "emulated.png"), Image.open(tmp_path / "native.png")) > 45

    # The oracles hold some libraries back, so only here do the tokenizers meet the versions that
    # users get.
    for family in ("flux1", "z-image"):
        words = ["generate", "-m", flow(family).folder, "-p", "a red kite", "-W", "64", "-H", "64", "--steps", "2"]
        run(*words, "-o", "installed.png")
        run_cli(*words, "-o", tmp_path / "checkout.png")
        assert psnr(Image.open(tmp_path / "installed.png"), Image.open(tmp_path / "checkout.png")) > 45

    # Unless this processor is a Haswell, these come from another variant than the checkout's.
    script = "import sys, release_pictures as pins\nfor x in pins.NAMES: pins.make(x).save(f'{sys.argv[1]}/{x}.png')"
    subprocess.run([python, "-E", "-c", script, tmp_path], cwd=ROOT / "tests", check=True)
    for name in release_pictures.NAMES:
        assert_pinned(Image.open(tmp_path / f"{name}.png"), name)

    assert "Built rpc" in run("add-backend", "rpc", path=os.environ["PATH"])
    assert list(tmp_path.glob("env/lib/*/site-packages/sdrt/_native/libggml-rpc.so"))
