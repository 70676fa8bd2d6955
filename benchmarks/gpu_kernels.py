"""Time every variant of single kernels on a CUDA card: the INT8 product, and attention with and without Sage.

    python benchmarks/gpu_kernels.py

Times are the best of five from `Jitted.profile`, on random values. Sage's include its quantising.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import sdrt
from sdrt import ops
from sdrt.kernels import tuner
from sdrt.weights.retype import retyped, storage_type

DEVICE = sdrt.device("cuda:0")
RANDOM = np.random.default_rng(0)
HEADS = 24
HEAD_SIZE = 128


def noise(*shape: int) -> Any:
    return sdrt.to_device(RANDOM.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16), DEVICE)


def last_kernel_seconds(jitted: Any, inputs: list[Any]) -> float:
    _, seconds = jitted.profile(*inputs)[-1]
    return seconds


def report(label: str, operations: float, function: Callable[..., Any], inputs: list[Any], **options: Any) -> None:
    """Print the time and rate of each variant of the function's last kernel."""
    variant = 0
    variant_count = 1  # until the first run tells
    while variant < variant_count:
        with tuner.forcing(variant) as taken:
            jitted = sdrt.jit(function, DEVICE, precision="bf16", **options)
            seconds = min(last_kernel_seconds(jitted, inputs) for _ in range(5))
        name, variant_count = taken[-1]
        print(f"{label:<32}{name:<22}{seconds * 1e3:7.3f} ms {operations / seconds / 1e12:6.0f} TOP/s", flush=True)
        variant += 1


def attention(*qkv: sdrt.Tensor) -> sdrt.Tensor:
    """Attend with tokens before heads, as a linear layer leaves them."""
    return ops.attention(*(x.swapaxes(0, 1) for x in qkv)).swapaxes(0, 1)


def main() -> None:
    print(DEVICE.description)
    values = sdrt.Weight(RANDOM.standard_normal((9216, 3072), np.float32))
    weight = retyped("layers.0.weight", values, storage_type("int8"))
    report("INT8 4608 x 9216 x 3072", 2 * 4608 * weight.size, lambda x: ops.linear(x, weight), [noise(4608, 3072)])
    for tokens in (4608, 16896):
        qkv = [noise(tokens, HEADS, HEAD_SIZE) for _ in range(3)]
        operations = 4 * HEADS * HEAD_SIZE * tokens**2
        for mode in ("exact", "sage"):
            report(f"{mode}, {HEADS} x {tokens} x {HEAD_SIZE}", operations, attention, qkv, attention=mode)


if __name__ == "__main__":
    main()
