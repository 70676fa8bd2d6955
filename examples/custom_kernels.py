"""One fused pattern, relu(x)², as a NumPy kernel for the CPU and a Triton kernel for CUDA."""

import numpy as np

import sdrt
from sdrt import Pattern, ops

SQUARED_RELU = Pattern("square", Pattern("relu", "x"))


@sdrt.numpy_kernel("example.squared_relu", SQUARED_RELU)
def on_cpu(x):
    return np.maximum(x, 0) ** 2


if sdrt.device().kind == "cuda":
    import triton
    import triton.language as tl

    @triton.jit
    def squared_relu(x, out, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.maximum(tl.load(x + at, at < count), 0)
        tl.store(out + at, value * value, at < count)

    @sdrt.kernel("example.squared_relu_cuda", SQUARED_RELU, device="cuda", replay_reusable=True)
    def on_cuda(match):
        count = match["x"].size
        grid = [triton.cdiv(count, 1024)]
        return sdrt.TritonLaunch(match, squared_relu, grid, match.pointer("x"), match.pointer(0), count, BLOCK=1024)


def function(x):
    return ops.square(ops.relu(x - 1)) + x


x = np.random.default_rng(0).normal(size=(64, 300))
print(sdrt.jit(function).explain(x))
np.testing.assert_allclose(sdrt.jit(function)(x), sdrt.jit(function, stock=True)(x), atol=1e-6)
