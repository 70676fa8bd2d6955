"""The Q8_0 patterns on a GPU, against stock ggml's nodes for the same graph.

    python benchmarks/gpu_q8.py

Each graph is a chain of steps with weights of their own, far more than the cache holds. Times are for one step of a
replay. A copy's bandwidth counts the bytes read and the bytes written.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import sdrt
from sdrt import ops
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_weight
from sdrt.graph.dtypes import as_dtype

WIDTH, HIDDEN, STREAMS, CLAMP = 4096, 14336, 4, 3.0
RANDOM = np.random.default_rng(0)


def up_and_down(x: sdrt.Tensor, up: sdrt.Weight, down: sdrt.Weight) -> sdrt.Tensor:
    return ops.linear(ops.linear(x, up), down)


def pair(x: sdrt.Tensor, a: sdrt.Weight, b: sdrt.Weight) -> sdrt.Tensor:
    return ops.rms_norm(ops.linear(x, a) + ops.linear(x, b))


def gate_and_up(x: sdrt.Tensor, gate: sdrt.Weight, up: sdrt.Weight) -> sdrt.Tensor:
    x = ops.rms_norm(x)
    return ops.silu(ops.clip(ops.linear(x, gate), high=CLAMP)) * ops.clip(ops.linear(x, up), -CLAMP, CLAMP)


def expand(state: tuple[sdrt.Tensor, ...], weight: sdrt.Weight) -> tuple[sdrt.Tensor, ...]:
    residual, x, post, comb = state
    return post * ops.linear(x, weight)[:, None] + comb.swapaxes(1, 2) @ residual, x, post, comb


def chains(device: sdrt.Device) -> dict[str, tuple[Callable[..., Any], Any, list[tuple[int, int]]]]:
    """For each: its step, its first state, and the shapes of a step's weights."""

    def noise(*shape: int) -> sdrt.DeviceArray:
        return sdrt.to_device(RANDOM.standard_normal(shape, np.float32), device)

    mixing = sdrt.to_device(RANDOM.dirichlet([1] * STREAMS, (1, STREAMS)), device)
    streams, square = (noise(1, STREAMS, WIDTH), noise(1, WIDTH), noise(1, STREAMS, 1), mixing), (WIDTH, WIDTH)
    return {
        "matrix-vector": (up_and_down, noise(1, WIDTH), [(HIDDEN, WIDTH), (WIDTH, HIDDEN)]),
        "pair": (pair, noise(1, WIDTH), [square] * 2),
        "gate and up": (gate_and_up, noise(1, WIDTH), [square] * 2),
        "expand": (expand, streams, [square]),
        "batched": (up_and_down, noise(4608, 3072), [(9216, 3072), (3072, 9216)]),
    }


def through(step: Callable[..., Any], weights: list[list[sdrt.Weight]], state: Any) -> sdrt.Tensor:
    for own in weights:
        state = step(state, *own)
    return state[0] if isinstance(state, tuple) else state


def seconds(device: sdrt.Device, run: Callable[..., Any], *arguments: Any) -> float:
    return bench.median_seconds([lambda: (run(*arguments), device.synchronize())], 15)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chains", nargs="*", metavar="CHAIN", help="by default all")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=64)
    arguments = parser.parse_args()
    device = sdrt.device(arguments.device)
    source, target = (sdrt.to_device(np.ones(1 << 28, np.float32), device).span for _ in range(2))
    bandwidth = 2 * source.nbytes / seconds(device, device.copy, target, source)
    print(f"{device.description}; a copy moves {bandwidth / 1e9:.0f} GB/s")
    for name, (step, state, shapes) in chains(device).items():
        if name not in (arguments.chains or [name]):
            continue
        weights = [
            [random_weight(f"layers.{i}.weight", x, as_dtype("q8_0")) for x in shapes] for i in range(arguments.steps)
        ]
        values, rows = sum(x.size for x in weights[0]), 1 if isinstance(state, tuple) else state.shape[0]
        for stock in (False, True):
            run = sdrt.jit(functools.partial(through, step, weights), device, precision="bf16", stock=stock)
            taken = seconds(device, run, state) / arguments.steps
            share, rate = values * 34 / 32 / taken / bandwidth, 2 * rows * values / taken / 1e12
            kernels = ", ".join(dict.fromkeys(x.kernel or "stock" for x in run.explain(state).steps))
            print(f"{name:<14}{taken * 1e6:9.1f} us {share:5.0%} of a copy {rate:6.1f} TOP/s  {kernels}", flush=True)


if __name__ == "__main__":
    main()
