"""A step or a decoding at 512 px on the CPU: sdrt, stock ggml and the peer in F32 take turns on the same cores.

    python benchmarks/cpu_step.py sd-1.5 sd-vae moss-image [--threads N] [--checkpoint sd-1.5.safetensors]

Weights are random: F16 for Stable Diffusion, and for MOSS-Image, cut to four blocks, INT8 for sdrt and Q8_0 for stock
ggml. With the file that tests/full_size.py leaves, it also measures the peak memory of `sdrt generate`, and times
stable-diffusion-cpp-python if that is installed.
"""

import argparse
import dataclasses
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import peers
import torch

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.weights import catalogue

SD_CPP = """
import sys, time
from stable_diffusion_cpp import StableDiffusion
model, ticks = StableDiffusion(sys.argv[1], n_threads=int(sys.argv[2]), diffusion_flash_attn=True, verbose=False), []
model.generate_image("a kite", sample_steps=2, progress_callback=lambda *_: ticks.append(time.perf_counter()))
print(ticks[-1] - ticks[-2], time.perf_counter() - ticks[-1])
"""


def ours(name: str, stock: bool) -> Callable[[], Any]:
    card, kind = catalogue.find_card(peers.card_of(name)), None
    if name == "moss-image":
        card, kind = (
            dataclasses.replace(card, parts=card.parts | {"transformer": {"layers": 4}}),
            "q8_0" if stock else "int8",
        )
    pipeline = bench.StepBench(random_checkpoint(card, kind), "cpu", stock=stock)
    if name == "sd-vae":
        return functools.partial(pipeline.loaded.model.decode, np.random.default_rng(0).standard_normal((1, 4, 64, 64)))
    return pipeline.step({"width": 512, "height": 512, **({"cfg_scale": 1} if kind else {})})


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def from_a_file(path: str, threads: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-m", path, "-t", str(threads), "-o", f"{folder}/a.png", "--steps=1", "--device=cpu"]
        child = subprocess.Popen([sys.executable, "-m", "sdrt", "generate", *flags], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    print(f"sdrt generate: peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB" if not status else "sdrt generate failed")
    if importlib.util.find_spec("stable_diffusion_cpp"):
        output = subprocess.check_output([sys.executable, "-c", SD_CPP, path, str(threads)], text=True)
        print("stable-diffusion.cpp: step {:.1f} s, decoding {:.1f} s".format(*map(float, output.split()[-2:])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--threads", type=int, default=sdrt.device("cpu").info.processors)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-stock", action="store_true")
    parser.add_argument("--checkpoint")
    arguments = parser.parse_args()
    (cpu := sdrt.device("cpu")).set_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    print(f"{cpu.description} ({cpu.info.architecture}), {arguments.threads} threads, PyTorch {torch.__version__}")
    if arguments.checkpoint:  # first, because a child's peak starts from its parent's
        from_a_file(arguments.checkpoint, arguments.threads)
    for name in arguments.models:
        network, inputs = peers.network_and_arguments(name, 512, **{"num_layers": 4} if name == "moss-image" else {})
        runs = {"peer": functools.partial(network.eval(), *inputs), "sdrt": ours(name, stock=False)}
        runs |= {} if arguments.no_stock else {"sdrt --stock": ours(name, stock=True)}
        rounds = [{label: seconds(run) for label, run in runs.items()} for _ in range(1 + arguments.repeats)][1:]
        times = {label: statistics.median(each[label] for each in rounds) for label in runs}
        for label, taken in times.items():
            print(f"{name:<12}{label:<14}{taken:7.2f} s  {taken / times['peer']:5.2f} x the peer", flush=True)


if __name__ == "__main__":
    main()
