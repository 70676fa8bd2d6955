"""Compiling and tuning ahead of time, into a folder that is then moved and cannot be written."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import run_cli

_LAUNCHES = """
import sys, numpy as np, pathlib, standin, triton, sdrt
from sdrt.kernels import triton_launch, tuner
from standin.interpreter import compile_for_interpreter

triton_launch.compile_for = compile_for_interpreter
card = standin.open_device(pathlib.Path(sys.argv[1]))
counts = {"compiled": 0, "timed": 0}
def counted(name, function):
    def call(*arguments):
        counts[name] += 1
        return function(*arguments)
    return call
triton.compile = counted("compiled", triton.compile)
tuner._seconds = counted("timed", lambda *_: 1 / counts["timed"])
x, weight = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
product = sdrt.jit(lambda x: sdrt.ops.linear(x, WEIGHT), card, precision="f16")
WEIGHT = sdrt.Weight(weight)
assert np.allclose(product(x), x @ weight.T, atol=0.05)
print(*counts.values())
"""


@pytest.mark.slow
def test_a_shipped_folder_leaves_nothing_to_compile_or_tune(tmp_path):
    def counts(folder):
        """Its home is a file, so that not even root can write there."""
        places = dict.fromkeys(["HOME", "TRITON_HOME", "XDG_CACHE_HOME"], os.devnull)
        environment = os.environ | places | {"SDRT_KERNEL_CACHE": str(folder), "PYTHONPATH": os.path.dirname(__file__)}
        result = subprocess.run([sys.executable, "-c", _LAUNCHES, tmp_path], env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()[-3000:]
        return [int(word) for word in result.stdout.split()]

    compiled, timed = counts(tmp_path / "made")
    assert compiled > 1 and timed > 1
    shipped = shutil.move(tmp_path / "made", tmp_path / "shipped")
    listing = lambda: {path: path.stat().st_mtime_ns for path in shipped.rglob("*")}
    before = listing()
    assert counts(shipped) == [0, 0] and listing() == before
    for path in shipped.glob("binaries/*"):
        path.write_bytes(path.read_bytes()[:-40])
    assert counts(shipped) == [1, 0]


def test_the_command(tiny_ddpm, tmp_path, monkeypatch):
    monkeypatch.setenv("SDRT_KERNEL_CACHE", "")
    flags = ["tune", "-m", tiny_ddpm, "--device", "cpu", "-o"]
    status, out, _ = run_cli(*flags, tmp_path / "kernels", "--warm-up", "16x8")
    assert status == 0 and "cpu needs neither" in out and (tmp_path / "kernels").is_dir()
    assert run_cli(*flags, os.devnull)[0] == 1 and run_cli(*flags, tmp_path, "--warm-up", "16")[0] == 2


def test_on_a_card(tiny_ddpm, tmp_path, cuda):
    command = [sys.executable, "-m", "sdrt", "tune", "-m", tiny_ddpm, "-o", tmp_path / "kernels"]
    subprocess.run(command, check=True)
    environment = os.environ | {"SDRT_KERNEL_CACHE": str(tmp_path / "kernels"), "TRITON_CACHE_DIR": str(tmp_path / "t")}
    subprocess.run([*command[:3], "generate", "-m", tiny_ddpm, "-o", tmp_path / "a.png"], env=environment, check=True)
    assert list(tmp_path.glob("kernels/binaries/*")) and not list(tmp_path.glob("t/*/*.cubin"))


HASHES = """
import sys
from sdrt.kernels import source_hash
from sdrt.kernels.gpu import sage_kernels
for name in sys.argv[1:]:
    source_hash.settle(getattr(sage_kernels, name))
print(sage_kernels.attend.cache_key)
"""


def test_a_kernels_hash_does_not_depend_on_what_was_compiled_before():
    orders = (["attend"], ["quantise_kv", "softmax_step", "attend"])
    first, second = (subprocess.check_output([sys.executable, "-c", HASHES, *order]) for order in orders)
    assert first == second
