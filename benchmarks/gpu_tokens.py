"""Decoding with examples/chat.py on a card, at the size of Llama 3 8B, as a share of the rate of a copy.

    python benchmarks/gpu_tokens.py [--type q8_0] [--layers 32] [--explain]

Weights are random. Each token's logits are read on the host, as sampling would. A copy's rate counts the bytes that it
reads and those that it writes. Decoding's counts the weights alone, without the table of embeddings.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

import sdrt
from sdrt.diagnostics import bench
from sdrt.runtime.jit import Jitted

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from llama_files import Llama, RandomLlama

PROMPT, DECODED, GIB = 512, 128, 2**30


def copy_rate(device: sdrt.Device) -> float:
    source, target = (
        sdrt.to_device(np.ones(GIB // 4, np.float32), device).span,
        device.allocator.allocate(GIB, "a copy"),
    )

    def copy() -> None:
        for _ in range(10):
            device.copy(target, source)
        device.synchronize()

    return 20 * GIB / bench.median_seconds([copy], 5)[0]


def seconds_per_token(run: Jitted, ids: np.ndarray, first: int) -> float:
    started = time.perf_counter()
    for position in range(first, first + DECODED):
        logits = np.asarray(run(ids[position : position + 1], np.int32(position)))
    assert np.isfinite(logits).all() and logits.any()
    return (time.perf_counter() - started) / DECODED


def show_kernels(run: Jitted, ids: np.ndarray) -> None:
    counts: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for step, seconds in run.profile(ids[:1], np.int32(PROMPT)):
        label = f"{step.label} {step.shapes}"
        counts[label] += 1
        total[label] += round(seconds * 1e9)
    for label, nanoseconds in total.most_common():
        print(f"{counts[label]:4} x {nanoseconds / counts[label] / 1e3:7.1f} µs  {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--type", default="q8_0")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--explain", action="store_true", help="time each kernel too, with its weights in the cache")
    parser.add_argument("--device", default="cuda:0")
    arguments = parser.parse_args()
    device, weights = sdrt.device(arguments.device), RandomLlama(arguments.type, arguments.layers)
    run = sdrt.jit(Llama(weights, 2048, device), device)
    ids = np.random.default_rng(0).integers(0, 30000, PROMPT + DECODED).astype(np.int32)
    run(ids[:PROMPT], np.int32(0))
    copied = copy_rate(device)
    print(f"{device.description}: a copy moves {copied / 1e9:,.0f} GB/s")
    for first in (PROMPT, 0):
        seconds = np.median([seconds_per_token(run, ids, first) for _ in range(4)][1:])
        rate = weights.bytes_per_token() / seconds
        print(
            f"after {first} tokens: {1 / seconds:.0f} tokens/s, {rate / 1e9:,.0f} GB/s, {rate / copied:.1%} of a copy"
        )
    if arguments.explain:
        show_kernels(run, ids)


if __name__ == "__main__":
    main()
