"""A step or a decoding on the CPU: sdrt, PyTorch and OpenVINO take turns on the same cores.

    python benchmarks/cpu_step.py sd-1.5 sd-vae sdxl [--precision f32] [--threads N] [--checkpoint sd-1.5.safetensors]
    python benchmarks/cpu_step.py flux2-klein-4b:q8_0,q4_K,int8 z-image-turbo:q8_0,q4_K,int8 --peers stock,pytorch

Weights are random, and in their published type unless others follow the model's name; "f16+fast" has --fast.
Pictures are 512 px, and SDXL's 1024. Transformers have their published widths, and only a few blocks. OpenVINO needs
`pip install openvino`. With the file that tests/full_size.py leaves, it also measures the peak memory of
`sdrt generate`, and times stable-diffusion-cpp-python if that is installed.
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
from pathlib import Path
from typing import Any

import cpu_peers
import numpy as np
import peers
import torch

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.kernels.cpu.native import tile_unit
from sdrt.weights import catalogue

SD_CPP = """
import sys, time
from stable_diffusion_cpp import StableDiffusion
model, ticks = StableDiffusion(sys.argv[1], n_threads=int(sys.argv[2]), diffusion_flash_attn=True, verbose=False), []
model.generate_image("a kite", sample_steps=2, progress_callback=lambda *_: ticks.append(time.perf_counter()))
print(ticks[-1] - ticks[-2], time.perf_counter() - ticks[-1])
"""
# Each transformer's depth, in sdrt's words and in the peer's.
DEPTHS = {
    "flux2-klein-4b": ({"double_layers": 1, "single_layers": 4}, {"num_layers": 1, "num_single_layers": 4}),
    "z-image-turbo": ({"layers": 2}, {"n_layers": 2}),
    "moss-image": ({"layers": 4}, {"num_layers": 4}),
}


def side_of(name: str) -> int:
    return 1024 if name == "sdxl" else 512


def ours(name: str, kind: str | None, **options: Any) -> Callable[[], Any]:
    card = catalogue.find_card(peers.card_of(name))
    asked = {"width": side_of(name), "height": side_of(name)}
    if name in DEPTHS:
        card = dataclasses.replace(
            card, parts=card.parts | {"transformer": card.parts["transformer"] | DEPTHS[name][0]}
        )
        asked["cfg_scale"] = 1
    pipeline = bench.StepBench(random_checkpoint(card, kind), "cpu", **options)
    if name == "sd-vae":
        return functools.partial(pipeline.loaded.model.decode, np.random.default_rng(0).standard_normal((1, 4, 64, 64)))
    return pipeline.step(asked)


def theirs(name: str, wanted: list[str], precision: str, threads: int, folder: Path) -> dict[str, Callable[[], Any]]:
    if not {"pytorch", "openvino"} & set(wanted):
        return {}
    torch.set_default_dtype(cpu_peers.TYPES[precision])
    network, inputs = peers.network_and_arguments(name, side_of(name), **DEPTHS.get(name, ({}, {}))[1])
    torch.set_default_dtype(torch.float32)
    runs = {}
    if "openvino" in wanted and name not in DEPTHS:
        runs["OpenVINO"] = cpu_peers.in_openvino(network, inputs, precision, threads, folder / f"{name}.xml")
        network.to(cpu_peers.TYPES[precision], memory_format=torch.channels_last)
    if "pytorch" in wanted:
        runs["PyTorch"] = functools.partial(network.eval(), *inputs)
    return runs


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


def compare(title: str, runs: dict[str, Callable[[], Any]], repeats: int) -> None:
    rounds = [{label: seconds(run) for label, run in runs.items()} for _ in range(1 + repeats)][1:]
    times = {label: [each[label] for each in rounds] for label in runs}
    for label, taken in times.items():
        ratio = statistics.median(times["sdrt"]) / statistics.median(taken)
        spread = f"{min(taken):.2f} to {max(taken):.2f}"
        print(
            f"{title:<22}{label:<10}{statistics.median(taken):7.2f} s ({spread})   sdrt takes {ratio:.2f}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL[:TYPE,...]")
    parser.add_argument("--threads", type=int, default=sdrt.device("cpu").info.processors)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peers", default="pytorch,openvino", help="of pytorch, openvino and stock")
    parser.add_argument("--precision", choices=cpu_peers.TYPES, default="bf16" if tile_unit() else "f32")
    parser.add_argument("--converted", type=Path, default="build/openvino", help="where OpenVINO's files are kept")
    parser.add_argument("--checkpoint")
    arguments = parser.parse_args()
    if arguments.precision == "f32":
        os.environ["SDRT_CPU_BF16"] = "off"
    (cpu := sdrt.device("cpu")).set_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    print(f"{cpu.description} ({cpu.info.architecture}), {arguments.threads} threads, PyTorch {torch.__version__}")
    if arguments.checkpoint:  # first, because a child's peak starts from its parent's
        from_a_file(arguments.checkpoint, arguments.threads)
    wanted = arguments.peers.split(",")
    for model in arguments.models:
        name, _, kinds = model.partition(":")
        others = theirs(name, wanted, arguments.precision, arguments.threads, arguments.converted)
        for kind in kinds.split(","):
            runs = {"sdrt": ours(name, kind.removesuffix("+fast") or None, fast=kind.endswith("+fast")), **others}
            if "stock" in wanted and kind != "int8":
                runs["--stock"] = ours(name, kind or None, stock=True)
            compare(f"{name} {kind}", runs, arguments.repeats)


if __name__ == "__main__":
    main()
