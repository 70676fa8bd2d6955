"""Every op against PyTorch or NumPy, on seeded random shapes."""

import inspect
import subprocess
import sys

import ml_dtypes
import numpy as np
import op_cases
import op_cases_of_layers
import op_cases_of_selection
import pytest
import torch
from helpers import drawer, error
from op_cases import CASES

import sdrt
from sdrt import ops


def as_oracle_input(x):
    return torch.from_numpy(x.astype(np.float64) if x.dtype == np.float32 else x)


def check_case(name, seed, device, tolerance, as_weights=False, **options):
    """Compare a case with its oracle.

    With `as_weights`, all arguments but the first are weights.
    """
    ours, oracle, arguments = CASES[name](drawer((name, seed)))
    want = oracle(*map(as_oracle_input, arguments))
    if as_weights:
        arguments[1:] = map(sdrt.Weight, arguments[1:])
    got = sdrt.jit(ours, device, **options)(*arguments)
    pairs = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
    for result, expected in pairs:
        allowed = 0 if result.dtype.kind in "ib" else tolerance
        assert error(result, expected) <= allowed, (seed, [x.shape for x in arguments])


@pytest.mark.parametrize("name", CASES)
def test_stock_lowering(name, device):
    tolerance = 3e-3 if device.name == "cuda:0" else 2e-5  # on CUDA, stock ggml multiplies F32 in TF32
    for seed in range(12):
        check_case(name, seed, device, tolerance, stock=True)


@pytest.mark.parametrize("name", CASES)
def test_with_cpu_kernels_and_weights(name, cpu):
    for seed in range(12, 24):
        check_case(name, seed, cpu, 2e-5, as_weights=True)


@pytest.mark.parametrize("name", CASES)
def test_with_cuda_kernels(name, cuda):
    for seed in range(3):
        check_case(name, seed, cuda, 2e-5, as_weights=seed > 0)


def test_every_op_has_a_case():
    source = "".join(map(inspect.getsource, (op_cases, op_cases_of_layers, op_cases_of_selection)))
    assert [name for name in ops.__all__ if name not in CASES and f"{name}(" not in source] == []


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_types_are_kept(dtype, device):
    x = drawer(0)(3, 5).astype(dtype)
    y = drawer(1)(5)

    def function(x, y):
        return x.T * 2 + 1, x + y, (y / 4).astype(dtype).astype("f32")

    narrow, mixed, rounded = sdrt.jit(function, device)(x, y)
    assert (narrow.dtype, mixed.dtype) == (dtype, np.float32)
    assert np.array_equal(narrow, (x.astype(np.float32).T * 2 + 1).astype(dtype))
    assert np.array_equal(rounded, (y / 4).astype(dtype).astype(np.float32))


@pytest.mark.parametrize("stock", [True, False])
def test_f16_weights_do_not_narrow_activations(stock, cpu):
    draw = drawer(0)
    x = draw(1, 8, 4, 4) * 1e6
    weight = draw(8, 8, 3, 3).astype(np.float16)

    def run(w):
        function = lambda x: ops.linear(ops.conv2d(x, w).reshape(4, 8), w[:, :, 0, 0])
        return sdrt.jit(function, cpu, stock=stock)(x)

    assert error(run(weight), run(weight.astype(np.float32))) < 1e-6


def test_many_rows(device):
    """More than a GPU grid's second and third axes can count."""
    x = drawer(0)(70000, 3)

    def function(x):
        wide = ops.concat([ops.pad(x, [(0, 0), (1, 0)]), x[:, ::2]], 1)
        return ops.softmax(ops.layer_norm(wide)).T[::-1].mean(1)

    wide = torch.from_numpy(np.concatenate([np.pad(x, [(0, 0), (1, 0)]), x[:, ::2]], 1)).double()
    want = torch.nn.functional.layer_norm(wide, [6]).softmax(1).mean(0).flip(0)
    assert error(sdrt.jit(function, device, stock=True)(x), want) < 1e-4


@pytest.mark.parametrize("module", ["sdrt", "sdrt.graph.tensor"])
def test_operators_work_when_only_tensor_is_imported(module):
    script = f"""
from {module} import Tensor
from sdrt.graph.dtypes import F32

x = Tensor((2, 3), F32)
assert (abs(1 - x) @ x.T / 2)[0].sum().shape == ()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
