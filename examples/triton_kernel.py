"""A Triton kernel overrides a built-in one by its priority, and is captured. It needs an NVIDIA or AMD card."""

import sys

import numpy as np
import triton
import triton.language as tl

import sdrt
from sdrt import ops

device = sdrt.device()
if device.kind not in ("cuda", "rocm"):
    print("no card here")
    sys.exit()


@triton.jit
def silu(x, out, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    value = tl.load(x + offsets, mask)
    tl.store(out + offsets, value / (1 + tl.exp(-value)), mask)


@sdrt.kernel("example.silu", "silu", device=device.kind, priority=100, capture_safe=True)
def prepare(match: sdrt.Match) -> sdrt.TritonLaunch:
    count = match["x"].size
    grid = [triton.cdiv(count, 1024)]
    return sdrt.TritonLaunch(match, silu, grid, match.pointer("x"), match.pointer(0), count, BLOCK=1024)


x = np.random.default_rng(0).normal(size=(16, 300))
before = device.stats()
print(sdrt.check_kernel(prepare, ops.silu, x, device=device, repeats=3))
print("without it:", sdrt.jit(ops.silu, device, disable="example.silu").explain(x).steps[0].kernel)
print("replays:", device.stats().replays - before.replays)
