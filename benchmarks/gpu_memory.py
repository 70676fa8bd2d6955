"""Whole pictures under a cap on a GPU's memory, against the uncapped run.

    python benchmarks/gpu_memory.py flux1-dev:q8_0 --caps 8 4
    python benchmarks/gpu_memory.py sdxl --caps 4 --side 2048
    python benchmarks/gpu_memory.py wan2.2-ti2v-5b --caps 8 --settings '{"steps": 2, "cfg_scale": 1}'

Each run is a process of its own, and its peak is the largest fall in the card's free memory, so nothing else may use
the card. Weights are random, and the text encoders have all their layers. A streamed step is held against the larger
of the uncapped step and the time that its streamed bytes take from pinned memory.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.ggml import ffi, lib
from sdrt.weights import catalogue

STEPS, PROMPT, GIB = 8, "a red kite", 2**30


class Run(NamedTuple):
    picture: np.ndarray
    step: float
    decoding: float  # with loading the decoder
    streamed: int  # bytes for each step
    plan: str


def generate(model: str, device: str, settings: dict[str, Any], cap: float | None) -> Run:
    name, _, kind = model.partition(":")
    checkpoint = random_checkpoint(catalogue.find_card(name), kind or None, shallow=False)
    pipeline = sdrt.Pipeline(checkpoint, device, max_vram=cap)
    steps, times = settings["steps"], []
    plan = pipeline.plan(PROMPT, **settings)
    calls: list[str] = []  # of networks, from the second step on

    def stepped(*_: int) -> None:
        times.append(time.perf_counter())
        pipeline.loaded.planner.watch = (lambda runner, *_: calls.append(runner.label)) if len(times) < steps else None

    [picture] = pipeline.generate(PROMPT, progress=stepped, **settings)
    decoding, step = (
        time.perf_counter() - times[-1],
        statistics.median(np.diff(times[min(bench.WARM_UPS, steps - 2) :])),
    )
    passes = len(calls) // (steps - 1)
    streamed = passes * sum(part.streamed_bytes for part in plan.parts if part.name == "denoiser")
    return Run(np.asarray(picture), step, decoding, streamed, str(plan))


def watched(device: sdrt.Device, work: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """Do some work in another process. Return its result, and the most that it took of the card's memory."""
    before = lowest = device.memory()[0]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(work, *arguments)
        while not future.done():
            lowest = min(lowest, device.memory()[0])
            time.sleep(0.002)
    return future.result(), before - lowest


def pinned_bandwidth(device: sdrt.Device) -> float:
    source, target = device.streamer.staging.allocate(GIB, "a copy"), device.allocator.allocate(GIB, "a copy")
    arguments = target.tensor, ffi.cast("void *", source.address), 0, GIB
    return GIB / bench.median_seconds([lambda: lib.ggml_backend_tensor_set(*arguments)], 5)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL[:TYPE]")
    parser.add_argument("--caps", type=float, nargs="+", required=True, metavar="GIB")
    parser.add_argument("--side", type=int, help="in pixels (default: the model's)")
    parser.add_argument("--settings", type=json.loads, default={}, help="further arguments of generate, as JSON")
    parser.add_argument("--device", default="cuda:0")
    arguments = parser.parse_args()
    bandwidth = pinned_bandwidth(device := sdrt.device(arguments.device))
    print(f"{device.description}; {bandwidth / 1e9:.1f} GB/s from pinned memory")
    settings = {"steps": STEPS, "width": arguments.side, "height": arguments.side, **arguments.settings}
    free, peak = watched(device, generate, arguments.model, device.name, settings, None)
    print(
        f"no cap: peak {peak / GIB:.2f} GiB, step {free.step * 1e3:.1f} ms, decoding {free.decoding:.1f} s", flush=True
    )
    for cap in arguments.caps:
        run, peak = watched(device, generate, arguments.model, device.name, settings, cap)
        ratio = run.step / max(free.step, run.streamed / bandwidth)
        squared = np.mean(np.square(np.subtract(run.picture, free.picture, dtype=np.float32)))
        likeness = f"{10 * np.log10(255**2 / squared):.1f} dB" if squared else "the same picture"
        times = f"step {run.step * 1e3:.1f} ms ({ratio:.2f} x), decoding {run.decoding:.1f} s"
        print(f"cap {cap:g}: peak {peak / GIB:.2f} GiB, {times}, {likeness}")
        print(run.plan, flush=True)


if __name__ == "__main__":
    main()
