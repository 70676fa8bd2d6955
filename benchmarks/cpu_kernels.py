"""Single kernels on the CPU, beside oneDNN's in PyTorch, and as a share of the processor's peak rate.

    python benchmarks/cpu_kernels.py [--threads 2]

They multiply in BF16 on a processor with AMX, and otherwise in F32. oneDNN's weights are packed beforehand. The peak
is that of a loop of multiplications on registers, which takes turns with the kernels. INT8's is twice that.
"""

import argparse
import ctypes
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import sdrt
from sdrt import ops
from sdrt.diagnostics.random_models import random_weight
from sdrt.kernels.cpu.native import has_amx
from sdrt.weights.retype import storage_type

PRECISION, TYPE = ("bf16", torch.bfloat16) if has_amx() else ("f32", torch.float32)
PEAK_LOOP = r"""
#include <immintrin.h>
double multiply(void) {  // returns the count of operations
    enum { rounds = 1000000 };
#if AMX
    const char shapes[64] = { 1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, [48] = 16, 16, 16, 16, 16, 16 };
    static short values[512] = { [0 ... 511] = 0x3c5a };
    asm volatile("ldtilecfg %0" :: "m"(shapes));
    _tile_loadd(4, values, 64);
    _tile_loadd(5, values, 64);
    for (int i = 0; i < rounds; i++) {
        _tile_dpbf16ps(0, 4, 5); _tile_dpbf16ps(1, 4, 5); _tile_dpbf16ps(2, 4, 5); _tile_dpbf16ps(3, 4, 5);
    }
    _tile_release();
    return rounds * 4.0 * 2 * 16 * 16 * 32;
#else
    float __attribute__((vector_size(__BIGGEST_ALIGNMENT__))) sums[12] = {};
    for (int i = 0; i < rounds; i++) {
        _Pragma("GCC unroll 12") for (int j = 0; j < 12; j++) {
            sums[j] = sums[j] * 0.5f + 1;
            asm volatile("" : "+v"(sums[j]));
        }
    }
    return rounds * 2.0 * sizeof sums / 4;
#endif
}
"""


class Kernel(NamedTuple):
    label: str
    operations: int
    ours: Callable[[], float]  # each returns its seconds
    theirs: Callable[[], float]


def timed(run: Callable[[], Any]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return seconds


def ours(name: str, function: Callable[..., Any], *inputs: torch.Tensor, **options: Any) -> Callable[[], float]:
    """Time the step whose kernel has this in its name."""
    jitted = sdrt.jit(function, "cpu", precision=PRECISION, **options)
    arrays = [x.float().contiguous().numpy() for x in inputs]
    return lambda: sum(seconds for step, seconds in jitted.profile(*arrays) if name in step.label)


def linear(rows: int, width: int, depth: int, stored: str) -> Kernel:
    weight = random_weight("layers.0.weight", (width, depth), storage_type(stored))
    x = torch.randn(rows, depth, dtype=TYPE)
    packed = torch.ops.mkldnn._reorder_linear_weight(torch.randn(width, depth, dtype=TYPE), rows)
    return Kernel(
        f"linear, {stored}, {rows} x {width} x {depth}",
        2 * rows * width * depth,
        ours("linear", lambda x: ops.linear(ops.layer_norm(x), weight), x),
        timed(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")),
    )


def convolution(batch: int, channels: int, side: int, kind: str) -> Kernel:
    shape = (channels, channels, 3, 3)
    weight = random_weight("conv.weight", shape, storage_type("f16"))
    x = torch.randn(batch, channels, side, side, dtype=TYPE).to(memory_format=torch.channels_last)
    geometry = ([1, 1], [1, 1], [1, 1], 1)
    packed = torch.ops.mkldnn._reorder_convolution_weight(torch.randn(shape, dtype=TYPE), *geometry, x.shape)
    return Kernel(
        f"convolution, {kind}, {batch} x {channels} x {side}²",
        2 * batch * side**2 * math.prod(shape),
        ours("conv2d", lambda x: ops.conv2d(ops.silu(ops.group_norm(x, 32)), weight, padding=1), x, convolution=kind),
        timed(lambda: torch.ops.mkldnn._convolution_pointwise(x, packed, None, *geometry, "none", [], "")),
    )


def attention(heads: int, tokens: int, head_size: int) -> Kernel:
    qkv = torch.randn(3, 1, heads, tokens, head_size, dtype=TYPE)
    return Kernel(
        f"attention, {heads} x {tokens} x {head_size}",
        4 * heads * tokens**2 * head_size,
        ours("attention", ops.attention, *qkv),
        timed(lambda: torch.nn.functional.scaled_dot_product_attention(*qkv)),
    )


def kernels() -> Iterator[Kernel]:
    """Yield those of SD 1.5, of its VAE, and of FLUX.2-klein."""
    for kind in ("exact", "int8") if has_amx() else ("exact",):
        yield from (convolution(*sizes, kind) for sizes in [(2, 320, 64), (2, 1280, 16), (1, 256, 256)])
    yield from (linear(*sizes, "f16") for sizes in [(8192, 320, 320), (512, 5120, 1280)])
    yield from (linear(1536, 3072, 3072, stored) for stored in ("bf16", "int8", "q8_0", "q4_K"))
    yield attention(8, 4096, 40)
    yield attention(24, 1536, 128)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    (cpu := sdrt.device("cpu")).set_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        flags = ["-O2", "-march=native", "-shared", "-fPIC", f"-DAMX={has_amx():d}", "-xc", "-", "-o", file.name]
        subprocess.run(["cc", *flags], input=PEAK_LOOP, text=True, check=True)
        multiply = ctypes.CDLL(file.name).multiply
    multiply.restype = ctypes.c_double
    peak_operations = arguments.threads * multiply()

    print(f"{cpu.description}, {PRECISION}, {arguments.threads} threads; in GOP/s")
    print(f"{'':<42}{'sdrt':>7}{'oneDNN':>8}{'peak':>7}{'share':>7}")
    for kernel in kernels():
        rounds = [(kernel.ours(), kernel.theirs(), timed(multiply)()) for _ in range(1 + arguments.repeats)]
        mine, other, loop = map(statistics.median, zip(*rounds[1:], strict=True))
        rates = kernel.operations / mine / 1e9, kernel.operations / other / 1e9, peak_operations / loop / 1e9
        print("{:<42}{:7.0f}{:8.0f}{:7.0f}{:7.0%}".format(kernel.label, *rates, rates[0] / rates[2]), flush=True)


if __name__ == "__main__":
    main()
