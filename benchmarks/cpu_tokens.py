"""Tokens a second of examples/chat.py beside llama.cpp, on the same GGUF files and threads.

llama.cpp's `llama-bench` must be on the path. Build it for this processor: conda-forge's decodes Q4_K slowly.
"""

import argparse
import json
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np

import sdrt
from sdrt.runtime.jit import Jitted

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from llama_files import Llama

PROMPT, DECODED, ROUNDS = 512, 128, 3


def our_rates(run: Jitted, ids: np.ndarray) -> tuple[float, float]:
    """Like llama-bench, read a prompt and decode from an empty cache, with no sampling."""
    start = time.perf_counter()
    np.asarray(run(ids, np.int32(0)))
    middle = time.perf_counter()
    for position in range(DECODED):
        np.asarray(run(ids[position : position + 1], np.int32(position)))
    return PROMPT / (middle - start), DECODED / (time.perf_counter() - middle)


def their_rates(path: str, threads: int) -> list[float]:
    flags = ["-m", path, "-t", threads, "-p", PROMPT, "-n", DECODED, "-r", 1, "-o", "json"]
    flags += ["-fa", 1, "-dev", "none", "-nopo", 1]  # flash attention and no BLAS, which is three times as fast
    printed = subprocess.run(["llama-bench", *map(str, flags)], capture_output=True, check=True).stdout
    return [result["avg_ts"] for result in json.loads(printed)]


def small_call_seconds() -> float:
    """Time a whole call of a cached graph that has almost nothing to compute, and the freeing of its result."""
    x, weight = np.ones((1, 8), np.float32), np.ones((8, 8), np.float32)
    run = sdrt.jit(lambda x: sdrt.ops.silu(sdrt.ops.linear(x, weight)) + x, "cpu")
    return float(np.median(timeit.repeat(lambda: run(x), number=1000, repeat=15))) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    sdrt.device("cpu").set_threads(1)
    print(f"a small call: {small_call_seconds() * 1e6:.1f} µs")
    sdrt.device("cpu").set_threads(args.threads)
    ids = np.random.default_rng(0).integers(0, 30000, PROMPT)
    for path in args.files:
        run = sdrt.jit(Llama(sdrt.load_weights(path), PROMPT, "cpu"), "cpu")
        our_rates(run, ids)
        ours, theirs = np.median([(our_rates(run, ids), their_rates(path, args.threads)) for _ in range(ROUNDS)], 0)
        for work, a, b in zip(("prompt", "decoding"), ours, theirs, strict=True):
            print(f"{Path(path).name} {work}: {a:.0f} tokens/s, llama.cpp {b:.0f}, ratio {a / b:.2f}")


if __name__ == "__main__":
    main()
