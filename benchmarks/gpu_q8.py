"""Time the Q8_0 patterns on a GPU, against stock ggml's nodes for the same graph unless the build is lean.

    python benchmarks/gpu_q8.py

Each graph is a chain of steps with weights of their own, far more than the cache holds. Times are for one step of a
replay. A copy's bandwidth counts the bytes read and the bytes written.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import sdrt
from sdrt import ops
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_weight
from sdrt.ggml import gpu_backends
from sdrt.graph.dtypes import as_dtype

WIDTH = 4096
HIDDEN = 14336
STREAMS = 4
CLAMP = 3.0
Q8_BYTES_PER_VALUE = 34 / 32
RANDOM = np.random.default_rng(0)


class Chain(NamedTuple):
    step: Callable[..., Any]  # takes the state and its weights, and returns the next state
    first_state: Any
    weight_shapes: list[tuple[int, int]]  # of one step
    rows: int = 1


def up_and_down(x: sdrt.Tensor, up: sdrt.Weight, down: sdrt.Weight) -> sdrt.Tensor:
    return ops.linear(ops.linear(x, up), down)


def pair(x: sdrt.Tensor, a: sdrt.Weight, b: sdrt.Weight) -> sdrt.Tensor:
    return ops.rms_norm(ops.linear(x, a) + ops.linear(x, b))


def gate_and_up(x: sdrt.Tensor, gate: sdrt.Weight, up: sdrt.Weight) -> sdrt.Tensor:
    x = ops.rms_norm(x)
    activated = ops.silu(ops.clip(ops.linear(x, gate), high=CLAMP))
    return activated * ops.clip(ops.linear(x, up), -CLAMP, CLAMP)


def expand(state: tuple[sdrt.Tensor, ...], weight: sdrt.Weight) -> tuple[sdrt.Tensor, ...]:
    """Apply a hyper-connection to the residual streams, and pass the rest of the state on."""
    residual, x, post, comb = state
    residual = post * ops.linear(x, weight)[:, None] + comb.swapaxes(1, 2) @ residual
    return residual, x, post, comb


def chains(device: sdrt.Device) -> dict[str, Chain]:
    def noise(*shape: int) -> sdrt.DeviceArray:
        return sdrt.to_device(RANDOM.standard_normal(shape, np.float32), device)

    comb = sdrt.to_device(RANDOM.dirichlet([1] * STREAMS, (1, STREAMS)), device)
    expand_state = (noise(1, STREAMS, WIDTH), noise(1, WIDTH), noise(1, STREAMS, 1), comb)
    square = (WIDTH, WIDTH)
    return {
        "matrix-vector": Chain(up_and_down, noise(1, WIDTH), [(HIDDEN, WIDTH), (WIDTH, HIDDEN)]),
        "pair": Chain(pair, noise(1, WIDTH), [square, square]),
        "gate and up": Chain(gate_and_up, noise(1, WIDTH), [square, square]),
        "expand": Chain(expand, expand_state, [square]),
        "batched": Chain(up_and_down, noise(4608, 3072), [(9216, 3072), (3072, 9216)], rows=4608),
    }


def run_chain(step: Callable[..., Any], weights: list[list[sdrt.Weight]], state: Any) -> sdrt.Tensor:
    for step_weights in weights:
        state = step(state, *step_weights)
    return state[0] if isinstance(state, tuple) else state


def median_seconds(device: sdrt.Device, run: Callable[..., Any], *arguments: Any) -> float:
    def run_and_wait() -> Any:
        result = run(*arguments)
        device.synchronize()
        return result

    return bench.median_seconds([run_and_wait], 15)[0]


def report(name: str, chain: Chain, device: sdrt.Device, steps: int, copy_bandwidth: float) -> None:
    """Print a step's time and rates, with sdrt's kernels and then with stock ggml."""
    weights = []
    for i in range(steps):
        weights.append([random_weight(f"layers.{i}.weight", shape, as_dtype("q8_0")) for shape in chain.weight_shapes])
    values_per_step = sum(weight.size for weight in weights[0])
    for stock in [False] if gpu_backends.facts(device.kind).is_lean else [False, True]:
        run = sdrt.jit(functools.partial(run_chain, chain.step, weights), device, precision="bf16", stock=stock)
        seconds = median_seconds(device, run, chain.first_state) / steps
        share = values_per_step * Q8_BYTES_PER_VALUE / seconds / copy_bandwidth
        rate = 2 * chain.rows * values_per_step / seconds / 1e12
        kernels = ", ".join(dict.fromkeys(step.kernel or "stock" for step in run.explain(chain.first_state).steps))
        print(f"{name:<14}{seconds * 1e6:9.1f} us {share:5.0%} of a copy {rate:6.1f} TOP/s  {kernels}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chains", nargs="*", metavar="CHAIN", help="by default all")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=64)
    arguments = parser.parse_args()
    device = sdrt.device(arguments.device)
    source, target = (sdrt.to_device(np.ones(1 << 28, np.float32), device).span for _ in range(2))
    copy_bandwidth = 2 * source.nbytes / median_seconds(device, device.copy, target, source)
    print(f"{device.description}; a copy moves {copy_bandwidth / 1e9:.0f} GB/s")
    for name, chain in chains(device).items():
        if not arguments.chains or name in arguments.chains:
            report(name, chain, device, arguments.steps, copy_bandwidth)


if __name__ == "__main__":
    main()
