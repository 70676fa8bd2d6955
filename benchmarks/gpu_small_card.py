"""Whole pictures of FLUX.1 dev on a large CUDA card that stands in for one of 8 or 12 GiB, such as an RTX 4070.

    python benchmarks/gpu_small_card.py /tmp/flux [--caps 8 12] [--steps 4]

sdrt gets only what an sm_89 has: its shared memory, and no wgmma or TMA, so also no cuBLASLt or cuDNN. The peer is
diffusers with group offloading under the same cap, and keeps the card's own libraries. Both keep the card's memory
bandwidth, multiprocessors and link, so only their ratio says anything about a smaller card. Each run is a process of
its own. The folder is that of gpu_picture.py.
"""

import argparse
import dataclasses
import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import diffusers
import gpu_picture
import torch

import sdrt
from sdrt.kernels.gpu import blaslt, common, configs, cudnn

_SM_89_SHARED_MEMORY = 101376


def pretend_to_be_sm_89(device: sdrt.Device) -> None:
    os.environ["DISABLE_MMA_V3"] = "1"  # Triton then multiplies with mma.sync
    common.capability = configs.capability = lambda _: 89
    blaslt.available = cudnn.available = lambda _: False
    device.info = dataclasses.replace(device.info, shared_memory=_SM_89_SHARED_MEMORY)


def time_pictures(label: str, arguments: argparse.Namespace, draw: Callable[..., Any], **settings: Any) -> None:
    def picture() -> None:
        draw(next(gpu_picture.PROMPTS), width=arguments.side, height=arguments.side, **settings)

    gpu_picture.show(label, [gpu_picture.seconds(picture) for _ in range(1 + arguments.repeats)][1:])


def time_ours(arguments: argparse.Namespace, cap: float, fast: bool) -> None:
    device = sdrt.device(arguments.device)
    pretend_to_be_sm_89(device)
    with sdrt.load(arguments.folder / "model", device, max_vram=cap, fast=fast) as pipeline:
        label = f"sdrt{' --fast' * fast}, {cap:g} GiB: prompt to pixels"
        time_pictures(label, arguments, pipeline.generate, steps=arguments.steps)


def time_peer(arguments: argparse.Namespace, cap: float) -> None:
    device = torch.device(arguments.device)
    is_card = device.type == "cuda"
    if is_card:
        torch.cuda.set_per_process_memory_fraction(cap * 2**30 / torch.cuda.mem_get_info(device)[1], device)
    pipeline = diffusers.FluxPipeline.from_pretrained(arguments.folder / "model", dtype=torch.bfloat16)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.enable_group_offload(
        device, offload_type="leaf_level", use_stream=is_card, record_stream=is_card, exclude_modules="vae"
    )
    label = f"diffusers, {cap:g} GiB: prompt to pixels"
    time_pictures(label, arguments, pipeline, num_inference_steps=arguments.steps)


def in_own_process(function: Callable[..., None], *arguments: Any) -> None:
    """Run a function to its end. If it fails, its traceback is printed and the other runs go on."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()


def main() -> None:
    parser = gpu_picture.make_parser(__doc__)
    parser.add_argument("--caps", type=float, nargs="+", default=[8, 12], help="in GiB")
    parser.add_argument("--no-peer", action="store_true")
    parser.set_defaults(repeats=2)
    arguments = parser.parse_args()
    in_own_process(gpu_picture.write_model, arguments.folder, arguments.depth, arguments.device)
    for cap in arguments.caps:
        for fast in (False, True):
            in_own_process(time_ours, arguments, cap, fast)
        if not arguments.no_peer:
            in_own_process(time_peer, arguments, cap)


if __name__ == "__main__":
    main()
