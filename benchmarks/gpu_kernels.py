"""Single kernels on a CUDA card, each in every way that it has: the INT8 product, and attention with and without Sage.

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

DEVICE, RANDOM = sdrt.device("cuda:0"), np.random.default_rng(0)


def noise(*shape: int) -> Any:
    return sdrt.to_device(RANDOM.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16), DEVICE)


def report(label: str, operations: float, function: Callable[..., Any], inputs: list[Any], **options: Any) -> None:
    """Of the last kernel."""
    way, ways = 0, 1
    while way < ways:
        with tuner.forcing(way) as taken:
            jitted = sdrt.jit(function, DEVICE, precision="bf16", **options)
            seconds = min(jitted.profile(*inputs)[-1][1] for _ in range(5))
        (name, ways), way = taken[-1], way + 1
        print(f"{label:<32}{name:<22}{seconds * 1e3:7.3f} ms {operations / seconds / 1e12:6.0f} TOP/s", flush=True)


def attention(*qkv: sdrt.Tensor) -> sdrt.Tensor:
    return ops.attention(*(x.swapaxes(0, 1) for x in qkv)).swapaxes(0, 1)


def main() -> None:
    print(DEVICE.description)
    values = sdrt.Weight(RANDOM.standard_normal((9216, 3072), np.float32))
    weight = retyped("layers.0.weight", values, storage_type("int8"))
    report("INT8 4608 x 9216 x 3072", 2 * 4608 * weight.size, lambda x: ops.linear(x, weight), [noise(4608, 3072)])
    for tokens in (4608, 16896):
        inputs = [noise(tokens, 24, 128) for _ in range(3)]
        for mode in ("exact", "sage"):
            report(f"{mode}, 24 x {tokens} x 128", 4 * 24 * 128 * tokens**2, attention, inputs, attention=mode)


if __name__ == "__main__":
    main()
