"""One denoising step, or one decoding, on a CUDA card: sdrt, stock ggml, diffusers eager and compiled, and the floor.

    python benchmarks/gpu_step.py flux1-dev:bf16,int8,q4_K+fast sdxl vae [--stock] [--no-peers] [--fp8-peer]

Models have their published sizes and random weights. sdrt's step is the one that `sdrt generate` runs, from host
arrays to host arrays; the peer's tensors are on the card already. MOSS-Image is one pass, and its peer is DiffSynth.
flux1-kontext-dev and flux2-klein-4b-edit have one reference. A type with "+fast" is a file of that type under --fast.
"Compiled" has its repeated blocks under torch.compile, and the whole call in a CUDA graph where that works. The floor
is the peer's multiplications at the rate of a large BF16 product that runs as long. The FP8 peer is compiled too, and
has torchao's FP8 products, with a scale for each row, in its blocks.
"""

import argparse
import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import diffusers
import numpy as np
import peers
import torch
from torch.utils.flop_counter import FlopCounterMode

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.ggml import gpu_backends
from sdrt.graph.module import layers_of
from sdrt.lora.adapters import as_down_factor
from sdrt.weights import catalogue

REPEATS = 9


def milliseconds(run: Callable[[], Any]) -> float:
    return 1e3 * bench.median_seconds([lambda: (run(), torch.cuda.synchronize())], REPEATS)[0]


def time_peer(name: str, with_fp8: bool) -> dict[str, float]:
    torch.set_default_dtype(torch.float16 if name.startswith("sd") else torch.bfloat16)
    with torch.device("cuda"):
        network, arguments = peers.network_and_arguments(name, 512 if name == "sd-1.5" else 1024)
        square = torch.randn(8192, 8192).bfloat16()
    torch.set_default_dtype(torch.float32)
    step = functools.partial(network.eval(), *arguments)
    with FlopCounterMode(display=False) as counter:
        step()
    products = counter.get_total_flops() / (2 * 8192**3)
    floor = milliseconds(lambda: [square @ square for _ in range(round(products) or 1)]) / (round(products) or 1)
    times = {"floor": floor * products, "peer, eager": milliseconds(step)}
    times["peer, compiled"] = time_compiled(name, network, step)
    if with_fp8:
        torch.compiler.reset()
        peers.quantise_to_fp8(network)
        times["peer, FP8"] = time_compiled(name, network, step)
    return times


def time_compiled(name: str, network: Any, step: Callable[[], Any]) -> float:
    """Compile one block of each kind, which the others share."""
    if hasattr(network, "compile_repeated_blocks"):
        network.compile_repeated_blocks()
    else:
        for part in getattr(network, "layers", [network]):
            part.compile()
    taken = milliseconds(step)
    if name in ("z-image-turbo", "moss-image", "qwen-image-2.1"):  # these wait for the card in mid-step
        return taken
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return min(taken, milliseconds(graph.replay))


def time_ours(name: str, kind: str | None, rank: int, **options: Any) -> str:
    device, started = sdrt.device("cuda:0"), time.perf_counter()
    card = catalogue.find_card(peers.card_of(name))
    with bench.StepBench(random_checkpoint(card, kind), device, **options) as ours:
        model, random = ours.loaded.model, np.random.default_rng(0)
        for path, layer in layers_of(model.networks["transformer"]).items() if rank else ():
            if "blocks." in path and isinstance(layer, sdrt.nn.Linear):
                shapes = (rank, layer.weight.shape[1]), (len(layer.weight), rank)
                down, up = (sdrt.Weight(random.standard_normal(x, np.float32) / 100) for x in shapes)
                layer.low_rank = as_down_factor(down, layer.weight, on_gpu=not options["stock"]), up
        asked: dict[str, Any] = {"cfg_scale": 1} if name == "moss-image" else {}
        if name in peers.WITH_REFERENCE:
            asked["ref_images"] = random.integers(0, 256, (1024, 1024, 3), np.uint8)
        step = ours.step(asked)
        if name == "vae":
            latent = random.standard_normal((1, 16, 128, 128), np.float32)
            step = lambda: (model.codec.run_decoder(latent), device.synchronize())  # noqa: E731
        step()
        first, taken, plan = time.perf_counter() - started, milliseconds(step), ours.explain()
        gib = (ours.resident_bytes() + plan.workspace_bytes) / 2**30
    return f"{taken:8.1f} ms  ({gib:.1f} GiB, {plan.splits} split, first step done after {first:.0f} s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL[:TYPE,...]")
    parser.add_argument("--stock", action="store_true", help="also time stock ggml, in the first type")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--fp8-peer", action="store_true", help="it needs `pip install torchao`")
    parser.add_argument("--lora-rank", type=int, default=0, help="a low-rank term beside every layer of FLUX's blocks")
    parser.add_argument("--attention", default="exact")
    arguments = parser.parse_args()
    if arguments.stock and gpu_backends.facts("cuda").is_lean:
        parser.error("a lean build lacks ggml's fastest kernels. For --stock, run `build_ggml.py --no-lean`.")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, diffusers {diffusers.__version__}", flush=True)
    for name, _, kinds in (spec.partition(":") for spec in arguments.models):
        runs = [(kind, False) for kind in kinds.split(",")]
        for kind, stock in runs + [(runs[0][0], True)] * arguments.stock:
            options = {"stock": stock, "fast": kind.endswith("+fast"), "attention": arguments.attention}
            result = time_ours(name, kind.removesuffix("+fast") or None, arguments.lora_rank, **options)
            print(f"{name:<20}{' '.join(['sdrt', *['--stock'] * stock, kind]):<20}{result}", flush=True)
            gc.collect()
        for label, taken in {} if arguments.no_peers else time_peer(name, arguments.fp8_peer).items():
            print(f"{name:<20}{label:<20}{taken:8.1f} ms", flush=True)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
