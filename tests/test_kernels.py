"""One harness for sdrt's own kernels: each is compared with the stock lowering and with PyTorch in F64."""

import ctypes
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import drawer, error, kernels_of

import sdrt
from sdrt import ops
from sdrt.kernels.match import DeviceInfo


class Case(NamedTuple):
    kernel: str
    fused: tuple
    ours: object
    oracle: object
    inputs: list  # shapes
    weights: list = ()
    offset: float = 0


def convolution(x, weight, addend=None, upsample=False, bias=True, padding=((1, 1), (1, 1)), **attrs):
    def ours(x, *rest):
        *extra, w, b = rest
        y = ops.conv2d(ops.upsample(x) if upsample else x, w, b if bias else None, padding=padding, **attrs)
        return extra[0] + y if extra else y

    def oracle(x, *rest):
        *extra, w, b = rest
        x = F.pad(F.interpolate(x, scale_factor=2) if upsample else x, padding[1] + padding[0])
        return F.conv2d(x, w, b if bias else None, **attrs) + sum(extra)

    fused = ("upsample",) * upsample + ("conv2d",) + ("add",) * bool(addend)
    return Case("conv2d", fused, ours, oracle, [x, addend] if addend else [x], [weight, weight[:1]])


def winograd(*shapes, **options):
    return convolution(*shapes, **options)._replace(kernel="conv2d_winograd")


def linear(x, outputs, residual=False):
    def function(library):
        return lambda x, *rest: library.linear(x, *rest[-2:]) + rest[0] if residual else library.linear(x, *rest)

    inputs = [x, (*x[:-1], outputs)] if residual else [x]
    return Case(
        "linear", ("linear", "add")[: 1 + residual], function(ops), function(F), inputs, [(outputs, x[-1]), (outputs,)]
    )


def group_norm(x, groups, silu=True, affine=True, offset=0):
    def function(library):
        return lambda x, *rest: (library.silu if silu else lambda y: y)(library.group_norm(x, groups, *rest))

    fused = ("group_norm", "silu")[: 1 + silu]
    return Case("group_norm", fused, function(ops), function(F), [x], [x[1:2]] * 2 * affine, offset)


def attention(q, keys, shared=None, mask=None, causal=False):
    """Tokens come before heads, as a linear layer leaves them."""
    k = (q[0], keys, shared or q[2], q[3])
    split = lambda inputs: [x.swapaxes(1, 2) for x in inputs[:3]] + list(inputs[3:])
    ours = lambda *inputs: ops.attention(*split(inputs), causal=causal).swapaxes(1, 2)
    oracle = lambda *inputs: F.scaled_dot_product_attention(*split(inputs), is_causal=causal, enable_gqa=True).swapaxes(
        1, 2
    )
    return Case("attention", ("attention",), ours, oracle, [q, k, k, mask] if mask else [q, k, k])


CASES = {
    "conv 3x3": convolution((2, 32, 9, 7), (48, 32, 3, 3), addend=(2, 48, 9, 7)),
    "conv from RGB": convolution((3, 3, 8, 8), (33, 3, 3, 3), addend=(3, 33, 1, 1)),
    "conv deep": convolution((1, 300, 5, 6), (3, 300, 3, 3), bias=False),
    "conv down": convolution((2, 16, 9, 8), (16, 16, 3, 3), padding=((0, 1), (0, 1)), stride=2),
    "conv up": convolution((2, 48, 3, 5), (80, 48, 3, 3), addend=(1, 80, 1, 1), upsample=True),
    "conv 1x1": convolution((2, 21, 11, 13), (70, 21, 1, 1), padding=((0, 0), (0, 0))),
    "conv uneven": convolution((1, 5, 12, 11), (7, 5, 2, 5), padding=((3, 0), (1, 2)), stride=(1, 2), dilation=(2, 1)),
    "winograd": winograd((3, 32, 13, 6), (35, 32, 3, 3), addend=(3, 35, 13, 6)),
    "winograd deep": winograd((1, 304, 5, 4), (40, 304, 3, 3), addend=(1, 40, 1, 1), upsample=True),
    "winograd in chunks": winograd((2, 32, 70, 61), (32, 32, 3, 3), padding=((0, 2), (0, 0)), bias=False),
    "linear": linear((3, 67, 48), 160, residual=True),
    "linear one row": linear((1, 531), 19),
    "group norm": group_norm((2, 32, 7, 9), 8),
    "group norm odd": group_norm((3, 30, 5), 3, silu=False, affine=False),
    "group norm large": group_norm((1, 20, 50, 45), 2, offset=100),
    "attention": attention((2, 70, 2, 40), 77),
    "attention one head": attention((1, 16, 1, 128), 16),
    "attention grouped": attention((1, 37, 4, 64), 37, shared=2, causal=True),
    "attention masked": attention((2, 9, 3, 24), 130, mask=(2, 1, 1, 130)),
    "matmul": Case("matmul", ("matmul",), *[lambda a, b: a @ b] * 2, [(2, 3, 17, 40), (2, 3, 40, 9)]),
    "matmul shared": Case("matmul", ("matmul",), *[lambda a, b: a @ b.T] * 2, [(3, 17, 33), (21, 33)]),
}
CPU_CASES = [name for name, case in CASES.items() if case.kernel not in ("attention", "matmul")]
GPU_CASES = [name for name, case in CASES.items() if case.kernel != "conv2d_winograd"]
TOLERANCES = {"f32": 2e-5, "f16": 2e-3, "bf16": 1.5e-2}
NUMPY_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def prepared(case, stored):
    draw = drawer(case.inputs)
    inputs = [draw(*shape) + np.float32(case.offset) for shape in case.inputs]
    weights = [draw(*shape).astype(NUMPY_TYPES[stored]) for shape in case.weights]
    return inputs, weights, lambda *inputs: case.ours(*inputs, *weights)


def check(case, device, stored, precision):
    inputs, weights, function = prepared(case, stored)
    jitted = sdrt.jit(
        function, device, precision=precision, disable=["cpu.conv2d_winograd"] * (case.kernel == "conv2d")
    )
    [step] = [step for step in jitted.explain(*inputs).steps if step.kernel]
    assert step.kernel == f"{device.kind}.{case.kernel}.v1"
    assert step.ops == case.fused
    want = case.oracle(*(torch.from_numpy(x.astype(np.float64)) for x in (*inputs, *weights)))
    got = np.asarray(jitted(*inputs))
    assert error(got, want) < TOLERANCES[precision]
    assert error(got, sdrt.jit(function, "cpu", stock=True)(*inputs)) < TOLERANCES[precision]
    return got


@pytest.mark.parametrize("stored", NUMPY_TYPES)
@pytest.mark.parametrize("name", CPU_CASES)
def test_cpu_kernel(name, stored, cpu):
    results = []
    for threads in (1, 2, 3):
        cpu.set_threads(threads)
        results.append(check(CASES[name], cpu, stored, "f32"))
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", GPU_CASES)
def test_gpu_kernel(name, gpu):
    check(CASES[name], gpu, "f16", "f16")


@pytest.mark.parametrize("precision", ["bf16", "f32"])
@pytest.mark.parametrize("name", ["conv up", "linear", "group norm", "attention grouped"])
def test_gpu_kernel_in_other_types(name, precision, gpu):
    check(CASES[name], gpu, precision, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    "case",
    [
        convolution((2, 320, 64, 64), (320, 320, 3, 3), addend=(2, 320, 64, 64)),
        convolution((1, 128, 128, 128), (256, 128, 3, 3), upsample=True),
        linear((4, 1031, 1280), 2560, residual=True),
        group_norm((1, 128, 512, 512), 32),
        attention((2, 4096, 8, 40), 1000),
        attention((2, 1500, 16, 128), 1500, causal=True),
    ],
    ids=lambda case: case.kernel,
)
def test_large_tiles(case, precision, cuda):
    check(case, cuda, precision, precision)


@pytest.mark.parametrize(("architecture", "shared_memory"), [("sm_86", 101376)])
def test_largest_tiles_fit_a_consumer_card(architecture, shared_memory, standin_device, monkeypatch):
    monkeypatch.setattr(standin_device, "info", DeviceInfo("cuda", architecture, 4, shared_memory))
    for case in (linear((512, 256), 512), attention((1, 512, 4, 128), 512)):
        inputs, _, function = prepared(case, "f16")
        assert kernels_of(sdrt.jit(function, standin_device, precision="f16").explain(*inputs)) == [
            f"cuda.{case.kernel}.v1"
        ]


def test_int8_rows_are_converted_by_kernels(device):
    through = sdrt.define_op(f"through_{device.name}", lambda x: (x.shape, x.dtype))

    @sdrt.kernel("copy", through, device=device.kind, formats={"0": sdrt.INT8_ROWS, 0: sdrt.INT8_ROWS})
    def copy(match):
        nbytes = sdrt.INT8_ROWS.nbytes(match["0"].shape)
        if device.kind == "cpu":
            return lambda call: ctypes.memmove(call.outputs[0], call.inputs["0"], nbytes)
        return lambda call: call.driver.copy(call.outputs[0], call.inputs["0"], nbytes, call.stream)

    x = drawer(0)(2, 3, 1500)
    x[0, 1] = 0
    jitted = sdrt.jit(lambda x: through(through(x).reshape(6, -1)) * 1, device)
    names = [f"{device.kind}.quantise_rows.v1", "copy.v1", "copy.v1", f"{device.kind}.dequantise_rows.v1"]
    assert kernels_of(jitted.explain(x)) == names
    scale = np.maximum(np.abs(x).max(-1, keepdims=True) / 127, np.float32(1e-30))
    assert np.array_equal(jitted(x), (np.round(x / scale) * scale).reshape(6, -1))


def test_every_built_in_kernel_is_in_the_harness():
    covered = {case.kernel for case in CASES.values()} | {"quantise_rows", "dequantise_rows"}
    assert {kernel.name.split(".")[1] for kernel in sdrt.registered_kernels()} == covered


@pytest.mark.parametrize("addend", [(2, 1, 5, 5), (4, 1, 1), (3, 4, 5, 5)])
def test_an_addend_that_does_not_fit_is_added_afterwards(addend, cpu):
    draw = drawer(addend)
    x, weight, extra = draw(1 if addend[0] == 3 else 2, 3, 5, 5), draw(4, 3, 3, 3), draw(*addend)
    jitted = sdrt.jit(lambda x, extra: ops.conv2d(x, weight, padding=1) + extra, cpu)
    assert [step.ops for step in jitted.explain(x, extra).steps if step.kernel] == [("conv2d",)]
    assert (
        error(jitted(x, extra), F.conv2d(torch.from_numpy(x), torch.from_numpy(weight), padding=1).numpy() + extra)
        < 1e-5
    )
