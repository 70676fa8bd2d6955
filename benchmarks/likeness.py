"""How near `sdrt generate` comes to each family's oracle in F32, at the published widths, on a CUDA card.

    python benchmarks/likeness.py sd1 sd2 sdxl flux1 flux2-klein z-image moss-image --flags=--stock
    python benchmarks/likeness.py flux1 --outliers stream logits vae

Weights are random, and scaled until another prompt gives another picture. The transformers have a third of their depth,
and T5 and Qwen four layers and a small vocabulary. They are saved as a diffusers folder in their published type, which
a new process runs for four steps. The oracle has the same weights in F32, with TF32 off. Figures are PSNR, in dB.
"""

import argparse
import contextlib
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import flow_miniatures
import outliers
import published_widths
from helpers import psnr

PROMPTS = ("a red kite over the sea!", "three blue boats in deep snow")
STEPS, SEED = 4, 3
ANOTHER_PROMPT = 26  # dB, at most
CFG = {"sd1": 5, "sd2": 5, "sdxl": 5, "flux1": 1, "flux2-klein": 1, "z-image": 1, "moss-image": 3}
# Text and image share these models' weights, so only a long prompt is heard among 4,096 tokens of image.
REPEATS = {"z-image": 30, "moss-image": 30}


def prompt_of(family: str, number: int) -> str:
    return " ".join([PROMPTS[number]] * REPEATS.get(family, 1))


@torch.no_grad()
def their_picture(family: str, pipeline: Any, side: int, prompt: int = 0) -> Image.Image:
    options = {"width": side, "height": side, "num_inference_steps": STEPS, "guidance_scale": CFG[family]}
    options |= {
        "flux1": {"guidance_scale": 3.5},
        "flux2-klein": {"text_encoder_out_layers": (1, 2, 3)},
        "z-image": {"guidance_scale": 0},
    }.get(family, {})
    draw = torch.randn

    def draw_in_f32(*shape: Any, dtype: Any = None, **rest: Any) -> torch.Tensor:
        return draw(*shape, **rest).to(dtype or torch.float32)

    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(SEED)
    with mock.patch("torch.randn", draw_in_f32):
        return pipeline(prompt=prompt_of(family, prompt), generator=generator, **options).images[0]


def our_picture(family: str, folder: Path, side: int, device: str, flags: str) -> Image.Image | None:
    command = [sys.executable, "-m", "sdrt", "generate", "-m", folder, "-p", prompt_of(family, 0), "--device", device]
    command += ["-W", side, "-H", side, "--steps", STEPS, "--cfg-scale", CFG[family], "-s", SEED, "--rng", "cpu"]
    command += ["-o", output := folder / "ours.png", *shlex.split(flags)]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    for line in done.stderr.splitlines():
        if done.returncode or not re.match(r"sdrt: defaults|sampling on", line):
            print(f"  {family} {flags}: {line}", flush=True)
    return None if done.returncode else Image.open(output).copy()


def make_the_prompt_matter(family: str, pipeline: Any, picture: Callable[[int], Image.Image]) -> None:
    for _ in range(5):
        if psnr(picture(0), picture(1)) <= ANOTHER_PROMPT:
            return
        published_widths.scale(pipeline, {published_widths.TEXT_WEIGHTS[family]: 1.5})


def measure(family: str, folder: Path, arguments: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device(arguments.device):
        pipeline = published_widths.build(family, arguments.depth)

    def picture(prompt: int = 0, side: int = arguments.side) -> Image.Image:
        return their_picture(family, pipeline, side, prompt)

    make_the_prompt_matter(family, pipeline, picture)
    outliers.add(pipeline, lambda: picture(side=min(256, arguments.side)), arguments.outliers)
    stored = torch.float16 if family.startswith("sd") and not arguments.outliers else torch.bfloat16
    outliers.round_weights(pipeline, stored)
    want = picture()
    figures = {"another prompt": psnr(picture(1), want)}
    flow_miniatures.cast_weights(pipeline, stored)
    pipeline.save_pretrained(folder)
    want.save(folder / "oracle.png")
    figures["oracle in 16 bits"] = psnr(picture(), want)
    pipeline = None
    torch.cuda.empty_cache()
    for flags in ["", *arguments.flags]:
        got = our_picture(family, folder, arguments.side, arguments.device, flags)
        figures[flags or "sdrt"] = psnr(got, want) if got else float("nan")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="+", choices=list(CFG))
    parser.add_argument("--flags", action="append", default=[], help="also run sdrt with these; may be repeated")
    parser.add_argument("--outliers", nargs="+", default=[], choices=outliers.KINDS, help="see tests/outliers.py")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--depth", type=float, default=1 / 3, help="the share of the transformer's blocks")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--keep", type=Path, help="leave each model, and the oracle's picture, in this folder")
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    for family in arguments.families:
        with contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as parent:
            figures = measure(family, Path(parent) / family, arguments)
        print(f"{family:<13}{', '.join(f'{name} {value:.1f}' for name, value in figures.items())}", flush=True)


if __name__ == "__main__":
    main()
