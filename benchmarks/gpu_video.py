"""Wan on a CUDA card, at 832 x 480 and 81 frames: a step and a decoding, beside diffusers.

    python benchmarks/gpu_video.py wan2.1-t2v-1.3b wan2.1-t2v-14b vae [--video-frames N] [--layers N] [--no-peers]

Weights are random. A step is one pass, in BF16 and under --fast; diffusers has its blocks compiled, and its tensors are
on the card already. sdrt's decoding goes from a latent on the host to PIL images, and diffusers' stays on the card. Its
peak is the largest fall in the card's free memory during a process of its own.
"""

import argparse
import functools
import gc
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from gpu_memory import GIB, watched

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.weights import catalogue

WIDTH, HEIGHT = 832, 480


def best_seconds(run: Callable[[], Any], repeats: int = 2) -> float:
    """These take seconds, so there are few. The first run tunes, and the second captures."""
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times[2:])


def card_of(name: str, layers: int | None) -> catalogue.Card:
    card = catalogue.find_card(name)
    return replace(
        card, parts=card.parts | {"transformer": card.parts["transformer"] | ({"layers": layers} if layers else {})}
    )


def latent_shape(frames: int) -> tuple[int, ...]:
    return 1, 16, frames // 4 + 1, HEIGHT // 8, WIDTH // 8


def our_step(card: catalogue.Card, frames: int, fast: bool, device: str = "cuda:0") -> tuple[bench.StepBench, Any]:
    ours = bench.StepBench(random_checkpoint(card), device, fast=fast)
    return ours, ours.step({"cfg_scale": 1, "width": WIDTH, "height": HEIGHT, "video_frames": frames})


def our_decoding(frames: int, cap: float | None, device: str = "cuda:0") -> float:
    ours = sdrt.Pipeline(random_checkpoint(card_of("wan2.1-t2v-1.3b", 1)), device, max_vram=cap)
    latent = np.random.default_rng(0).standard_normal(latent_shape(frames), np.float32)
    return best_seconds(functools.partial(ours.decode, latent))


def peer_step(card: catalogue.Card, frames: int, device: str = "cuda") -> Callable[[], Any]:
    import diffusers
    import torch

    sizes = card.parts["transformer"]
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        network = diffusers.WanTransformer3DModel(
            num_attention_heads=sizes["width"] // 128, num_layers=sizes["layers"], ffn_dim=sizes["inner"]
        )
        arguments = torch.randn(latent_shape(frames)), torch.tensor([500]), torch.randn(1, 512, 4096)
    torch.set_default_dtype(torch.float32)
    network.eval().compile_repeated_blocks()
    return torch.no_grad()(lambda: network(*arguments).sample.sum().item())


def peer_decoding(frames: int, kind: str, device: str = "cuda") -> Callable[[], Any]:
    import diffusers
    import torch

    torch.backends.cudnn.benchmark = True
    vae = diffusers.AutoencoderKLWan().eval().to(device, getattr(torch, kind))
    latent = torch.randn(latent_shape(frames)).to(device, vae.dtype)
    return torch.no_grad()(lambda: vae.decode(latent).sample.sum().item())


def show(name: str, label: str, seconds: float, note: str = "") -> None:
    print(f"{name:<18}{label:<22}{seconds:8.3f} s  {note}", flush=True)
    gc.collect()


def time_decoding(frames: int, with_peers: bool) -> None:
    for cap in (None, 4):
        seconds, peak = watched(sdrt.device("cuda:0"), our_decoding, frames, cap)
        show("vae", f"sdrt --max-vram {cap}" if cap else "sdrt", seconds, f"peak {peak / GIB:.2f} GiB")
    for kind in ("float32", "bfloat16") if with_peers else ():
        show("vae", f"diffusers, {kind}", best_seconds(peer_decoding(frames, kind), 1))


def time_steps(card: catalogue.Card, frames: int, with_peers: bool) -> None:
    for fast in (False, True):
        ours, step = our_step(card, frames, fast)
        with ours:
            seconds = best_seconds(step)
            show(
                card.name,
                "sdrt" + " --fast" * fast,
                seconds,
                f"workspace {ours.explain().workspace_bytes / GIB:.2f} GiB",
            )
        del step
    if with_peers:
        show(card.name, "diffusers, compiled", best_seconds(peer_step(card, frames)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--video-frames", type=int, default=81)
    parser.add_argument("--layers", type=int, help="fewer blocks, for a long clip")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    print(sdrt.device("cuda:0").description)
    for name in arguments.models:
        if name == "vae":
            time_decoding(arguments.video_frames, not arguments.no_peers)
        else:
            time_steps(card_of(name, arguments.layers), arguments.video_frames, not arguments.no_peers)


if __name__ == "__main__":
    main()
