"""What the authors of graphs, kernels and families work with."""

import gc
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import drawer, error

import sdrt
from sdrt import ops

TESTED_ELSEWHERE = ("asyncio_service", "chat", "classify", "transcribe")
EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
EXAMPLES = [path for path in EXAMPLES if path.stem not in TESTED_ELSEWHERE]
X = drawer(0)(4, 6)


@pytest.mark.slow
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.name)
def test_examples_run(script):
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout and len(script.read_text().splitlines()) < 80


def test_the_triton_example_overrides_and_is_captured(gpu, monkeypatch, capsys):
    monkeypatch.setattr(sdrt, "device", lambda: gpu)
    runpy.run_path(str(EXAMPLES[0].with_name("triton_kernel.py")), run_name="example")
    *_, without, replays = capsys.readouterr().out.splitlines()
    assert without == "without it: cuda.rows.v1" and int(replays.split()[1]) > 3


def test_other_packages_add_kernels_and_families(tmp_path):
    info = tmp_path / "extra-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sdrt.kernels]\na = absent\nb = mine\n[sdrt.families]\nc = new_family\n")
    (tmp_path / "mine.py").write_text("import sdrt\nsdrt.numpy_kernel('mine.abs', 'abs')(abs)")
    shutil.copy(EXAMPLES[0].with_name("new_family.py"), tmp_path)
    shapes = {"in.weight": (8, 3, 3, 3), "in.bias": (8,), "out.weight": (3, 8, 3, 3), "out.bias": (3,)}
    torch.save({f"pixels_{name}": torch.randn(shape) for name, shape in shapes.items()}, tmp_path / "m.pt")
    options = {"env": {**os.environ, "PYTHONPATH": f"{tmp_path}:{EXAMPLES[0].parents[1]}"}, "cwd": tmp_path}

    def run(*words):
        return subprocess.run([sys.executable, "-m", "sdrt", *words], text=True, capture_output=True, **options)

    listed = run("kernels")
    assert "mine.abs.v1" in listed.stdout and "a of sdrt.kernels is left out" in listed.stderr
    assert run("generate", "-m", "m.pt").stdout == "output.png (seed 42)\n"


def test_check_kernel_finds_faults():
    right = sdrt.numpy_kernel("right", "abs", supports=lambda match: match["x"].ndim == 2)(np.abs)
    checked = sdrt.check_kernel(right, abs, X, repeats=1)
    assert checked.error == 0 and checked.seconds > 0 and checked.seconds_without > 0
    with pytest.raises(sdrt.KernelError, match="was not used: not supported"):
        sdrt.check_kernel(right, abs, X[0])
    with pytest.raises(sdrt.KernelError, match="differs from its reference"):
        sdrt.check_kernel(sdrt.numpy_kernel("wrong", "tanh")(lambda x: np.tanh(x) * 1.001), ops.tanh, X)

    @sdrt.kernel("lazy", "relu")
    def leaves_zeros_unwritten(match):
        return lambda call: np.copyto(call.array(0), call.array("x"), where=call.array("x") > 0)

    with pytest.raises(sdrt.KernelError, match="by nan"):
        sdrt.check_kernel(leaves_zeros_unwritten, ops.relu, X)


@pytest.mark.parametrize("cut", [False, True])
def test_a_plan_is_listed_and_drawn(cut):
    sdrt.numpy_kernel('odd "name\\', "softmax", supports=lambda match: False)(abs)

    def function(x):
        with sdrt.block():
            x = ops.rms_norm(x)
        return ops.softmax(ops.softmax(x))

    report = sdrt.jit(function, "cpu", cut=cut).explain(X)
    lines = [line.strip() for line in report.listing().splitlines()]
    assert lines[:4] == [
        "0  ggml rms_norm on cpu: rms_norm -> [4, 6]",
        "cpu.rows.v1 refused at rms_norm(f32[4, 6]): not preferred",
        "1  ggml softmax on cpu: softmax -> [4, 6]",
        'odd "name\\.v1 refused at softmax(f32[4, 6]): not supported',
    ]
    assert "1 -> 2" in report.graphviz().splitlines() and r"\lodd \"name\\.v1 refused" in report.graphviz()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_dlpack_both_ways(dtype):
    theirs = (torch.from_numpy(X) * 9).to(dtype).T
    ours = sdrt.jit(lambda x: x[1:], "cpu")(theirs)
    back = torch.from_dlpack(ours)
    assert back.data_ptr() == ours.span.address
    del ours
    gc.collect()
    sdrt.jit(lambda x: x[1:], "cpu")(theirs * 0)  # it would take the same memory, if that were free
    assert back.dtype == dtype and torch.equal(back, theirs[1:])


def test_dlpack_with_numpy_and_what_it_refuses():
    ours = sdrt.to_device(X, "cpu")
    copy = np.from_dlpack(ours, copy=True)
    assert np.array_equal(copy, X) and copy.ctypes.data != np.from_dlpack(ours).ctypes.data
    assert float(sdrt.to_device(torch.tensor(2.5), "cpu")) == 2.5
    with pytest.raises(sdrt.GraphError, match="detach"):
        sdrt.to_device(torch.ones(3, requires_grad=True))
    with pytest.raises(sdrt.DTypeError, match="complex"):
        sdrt.to_device(torch.ones(3, dtype=torch.complex64))


def test_a_gpus_arrays_never_pass_through_the_host(standin, monkeypatch):
    array = sdrt.to_device(X, standin)

    class Foreign:
        __dlpack__ = array.__dlpack__
        __dlpack_device__ = array.__dlpack_device__

    assert Foreign().__dlpack_device__() == (2, 0)
    with monkeypatch.context() as patch:
        patch.setattr("sdrt.runtime.devices.discovery._by_name", {})
        patch.setattr("sdrt.runtime.devices.discovery._open_gpu", lambda kind, index: standin)
        patch.setattr(standin, "upload", None)
        patch.setattr(standin, "download", None)
        result = sdrt.jit(lambda x: x * 2, stock=True)(Foreign())
    assert result.device is standin and error(result, 2 * X) == 0


def test_pytorch_on_a_card(cuda):
    x = torch.randn(300, 300, device="cuda").bfloat16()
    assert torch.equal(torch.from_dlpack(sdrt.jit(lambda x: x * 2)(x @ x)), 2 * (x @ x))
