"""Whole pictures of FLUX.1 dev from files on disk, on a CUDA card: sdrt beside diffusers.

    python benchmarks/gpu_picture.py /tmp/flux [--steps 4] [--peers eager,compiled,FP8]

It first leaves a diffusers folder of 33 GB there, with random BF16 weights at the published sizes, and a LoRA of rank
32 for every block. Each picture has a new prompt, so the text encoders run. "Command" is `sdrt generate` in a new
process, with the files in the page cache. Its caches are those of kernels and of Python's bytecode. A full step of
`firstblock` has the threshold 0, and a skipped one 10. The FP8 peer is compiled too, and needs `pip install torchao`.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import peers
import torch
from safetensors.torch import save_file

import sdrt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import published_widths

PROMPTS = (f"a red kite, number {number}" for number in itertools.count())
_COMMAND_FLAGS = ("", "--fast", "--type int8")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "PYTHONPYCACHEPREFIX")


def write_model(folder: Path, depth: float, device: str) -> None:
    if (folder / "lora.safetensors").exists():
        return
    torch.set_default_dtype(torch.bfloat16)
    pipeline = published_widths.build("flux1", depth, device, whole_text=depth == 1)
    torch.set_default_dtype(torch.float32)
    pipeline.save_pretrained(folder / "model")
    factors = {}
    for name, layer in pipeline.transformer.named_modules():
        if "blocks." in name and isinstance(layer, torch.nn.Linear):
            factors[f"transformer.{name}.lora_A.weight"] = torch.randn(32, layer.in_features).bfloat16() / 100
            factors[f"transformer.{name}.lora_B.weight"] = torch.randn(layer.out_features, 32).bfloat16() / 100
    save_file(factors, folder / "lora.safetensors")


def seconds(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def show(label: str, values: list[float], unit: str = "s") -> None:
    print(f"{label:<52}{statistics.median(values):8.3f} {unit:<3}({min(values):.3f} to {max(values):.3f})", flush=True)


def command(arguments: argparse.Namespace, flags: str, caches: Path) -> Callable[[], Any]:
    words = [sys.executable, "-m", "sdrt", "generate", "-m", arguments.folder / "model", "-p", "a red kite"]
    words += ["-W", arguments.side, "-H", arguments.side, "--steps", arguments.steps, "-o", caches / "a.png"]
    words += ["--device", arguments.device, *flags.split()]
    caches.mkdir()
    variables = os.environ | dict.fromkeys(_CACHE_VARIABLES, str(caches)) | {"PYTHONDONTWRITEBYTECODE": ""}
    return functools.partial(subprocess.run, list(map(str, words)), env=variables, capture_output=True, check=True)


def time_commands(arguments: argparse.Namespace) -> None:
    """They take turns, so that a busy host slows all alike."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [command(arguments, flags, Path(folder, str(number))) for number, flags in enumerate(_COMMAND_FLAGS)]
        rounds = [[seconds(run) for run in runs] for _ in range(4)]
    for flags, (cold, *warm) in zip(_COMMAND_FLAGS, zip(*rounds, strict=True), strict=True):
        label = f"sdrt {flags}".strip()
        show(f"{label}: command, empty caches", [cold])
        show(f"{label}: command, warm caches", warm)


def time_ours(arguments: argparse.Namespace, fast: bool) -> None:
    label = "sdrt --fast" if fast else "sdrt"
    with sdrt.load(arguments.folder / "model", arguments.device, fast=fast) as pipeline:

        def picture(**settings: Any) -> None:
            usual = {"width": arguments.side, "height": arguments.side, "steps": arguments.steps}
            pipeline.generate(next(PROMPTS), **usual | settings)

        def step_times(**settings: Any) -> list[float]:
            ends: list[float] = []
            picture(steps=arguments.repeats + 6, progress=lambda *_: ends.append(time.perf_counter()), **settings)
            return [1e3 * (end - start) for start, end in itertools.pairwise(ends[5:])]

        times = [seconds(picture) for _ in range(2 + arguments.repeats)]
        show(f"{label}: prompt to pixels", times[2:])
        show(f"{label}: step", step_times(), "ms")
        for kind, threshold in [("full", 0), ("skipped", 10)]:
            times = step_times(cache_mode="firstblock", cache_option=f"{threshold=}")
            show(f"{label}: {kind} step of firstblock", times, "ms")
        lora = {"loras": arguments.folder / "lora.safetensors"}
        show(f"{label}: first picture with a LoRA", [seconds(lambda: picture(**lora))])
        show(f"{label}: step with a LoRA", step_times(**lora), "ms")


def time_peer(arguments: argparse.Namespace, kind: str) -> None:
    pipeline = diffusers.FluxPipeline.from_pretrained(arguments.folder / "model", dtype=torch.bfloat16)
    pipeline.to(arguments.device).set_progress_bar_config(disable=True)
    if kind == "FP8":
        peers.quantise_to_fp8(pipeline.transformer)
    if kind != "eager":
        torch.compiler.reset()
        pipeline.transformer.compile_repeated_blocks()

    def picture(steps: int = arguments.steps) -> None:
        pipeline(next(PROMPTS), width=arguments.side, height=arguments.side, num_inference_steps=steps)

    times = [seconds(picture) for _ in range(2 + arguments.repeats)][2:]
    show(f"diffusers, {kind}: prompt to pixels", times)
    longer = [seconds(lambda: picture(arguments.steps + 10)) for _ in range(2)]
    show(f"diffusers, {kind}: a further step", [100 * (each - statistics.median(times)) for each in longer], "ms")


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--depth", type=float, default=1, help="the share of the blocks, for a quick trial")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--device", default="cuda:0")
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--peers", default="compiled,FP8", help="of eager, compiled and FP8")
    arguments = parser.parse_args()
    write_model(arguments.folder, arguments.depth, arguments.device)
    torch.cuda.empty_cache()
    time_commands(arguments)
    time_ours(arguments, fast=False)
    time_ours(arguments, fast=True)
    for kind in filter(None, arguments.peers.split(",")):
        time_peer(arguments, kind)


if __name__ == "__main__":
    main()
