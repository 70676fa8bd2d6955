"""How near `sdrt generate` comes to each family's oracle in F32, at the published widths, on a CUDA card.

    python benchmarks/likeness.py sd1 sd2 sdxl flux1 flux2-klein z-image moss-image wan --flags=--stock
    python benchmarks/likeness.py flux1 --outliers stream logits vae --gguf q8_0 q4_K
    python benchmarks/likeness.py flux1 --steps 28 --flags="--cache-mode firstblock"

Weights are random, and scaled until another prompt gives another picture. The transformers have a third of their
depth, and T5 and Qwen four layers and a small vocabulary. They are saved as a diffusers folder in their published type,
which a new process runs. The oracle has the same weights in F32, with TF32 off. Figures are PSNR, in dB.
"""

import argparse
import contextlib
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import flow_miniatures
import outliers
import published_widths
from helpers import psnr
from published_widths import CFG, FRAMES, SEED, STEPS, prompt_of, their_picture


def our_picture(family: str, model: Path, flags: str, arguments: argparse.Namespace) -> Image.Image | None:
    command = [sys.executable, "-m", "sdrt", "generate", "-m", model, "-p", prompt_of(family, 0), "-s", SEED]
    command += ["-W", arguments.side, "-H", arguments.side, "--steps", arguments.steps, "--cfg-scale", CFG[family]]
    command += ["--rng", "cpu", "--device", arguments.device]
    output = f"{model}-%d.png" if family in FRAMES else f"{model}-0.png"
    command += ["-o", output, *shlex.split(flags), *(["--video-frames", FRAMES[family]] if family in FRAMES else [])]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    for line in done.stderr.splitlines():
        if done.returncode or not re.match(r"sdrt: defaults|sampling on", line):
            print(f"  {family} {flags}: {line}", flush=True)
    files = sorted(model.parent.glob(f"{model.name}-?.png"))
    picture = None if done.returncode else published_widths.stacked([Image.open(file) for file in files])
    for file in files:
        file.unlink()
    return picture


def measure(family: str, folder: Path, arguments: argparse.Namespace) -> dict[str, float]:
    pipeline = published_widths.build(family, arguments.depth, arguments.device)

    def picture(prompt: int = 0, side: int = arguments.side) -> Image.Image:
        return their_picture(family, pipeline, side, prompt, arguments.steps)

    published_widths.make_the_prompt_matter(family, pipeline, arguments.side)
    outliers.add(pipeline, lambda: picture(side=min(256, arguments.side)), arguments.outliers)
    stored = torch.float16 if family.startswith("sd") and not arguments.outliers else torch.bfloat16
    outliers.round_weights(pipeline, stored)
    want = picture()
    figures = {"another prompt": psnr(picture(1), want)}
    flow_miniatures.cast_weights(pipeline, stored)
    pipeline.save_pretrained(folder)
    want.save(folder / "oracle.png")
    figures["oracle in 16 bits"] = in_16_bits = psnr(picture(), want)
    pipeline = None
    torch.cuda.empty_cache()
    runs = {flags or "sdrt": (folder, flags) for flags in ["", *arguments.flags]}
    for kind in arguments.gguf:
        file = folder / f"{kind}.gguf"
        command = [sys.executable, "-m", "sdrt", "convert", folder, "--type", kind, "-o", file]
        subprocess.run(command, check=True, capture_output=True)
        runs |= {file.name: (file, ""), f"{file.name} --fast": (file, "--fast")}
    for label, (model, flags) in runs.items():
        got = our_picture(family, model, flags, arguments)
        figures[label] = psnr(got, want) if got else float("nan")
        print(f"  {family} {label}: {figures[label]:.1f}, where the oracle in 16 bits has {in_16_bits:.1f}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="+", choices=list(CFG))
    parser.add_argument("--flags", action="append", default=[], help="also run sdrt with these; may be repeated")
    parser.add_argument("--gguf", nargs="+", default=[], metavar="TYPE", help="also run such files, and with --fast")
    parser.add_argument("--outliers", nargs="+", default=[], choices=outliers.KINDS, help="see tests/outliers.py")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--depth", type=float, default=1 / 3, help="the share of the transformer's blocks")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--keep", type=Path, help="leave each model, and the oracle's picture, in this folder")
    arguments = parser.parse_args()
    for family in arguments.families:
        with contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as parent:
            figures = measure(family, Path(parent) / family, arguments)
        print(f"{family:<13}{', '.join(f'{name} {value:.1f}' for name, value in figures.items())}", flush=True)


if __name__ == "__main__":
    main()
