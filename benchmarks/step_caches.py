"""What a step cache saves and loses on trained weights, beside simply taking fewer steps.

    python benchmarks/step_caches.py ddpm-cifar10 easycache:threshold=0.1 easycache taylorseer

For each cache, it prints the median over the seeds of the steps that ran, and of the PSNR against the picture with no
cache. The last column is the PSNR of a picture with no cache and only as many steps as ran.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from PIL import Image

import sdrt
from sdrt.sampling.caches import StepCache

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import psnr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("caches", nargs="+", metavar="MODE[:OPTIONS]")
    parser.add_argument("--prompt", default="")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=16)
    arguments = parser.parse_args()
    pipeline = sdrt.load(arguments.model)
    steps_run: list[float] = []
    StepCache.report = lambda cache: steps_run.append(len(cache.steps) * (1 - cache.skipped / cache.calls))

    def timed(seed: int, **settings: Any) -> tuple[Image.Image, float]:
        started = time.perf_counter()
        [picture] = pipeline.generate(arguments.prompt, seed=seed, **{"steps": arguments.steps, **settings})
        return picture, time.perf_counter() - started

    plain = [timed(seed) for seed in range(arguments.seeds)]
    print(f"{'':<28}{'steps run':>10}{'speed-up':>10}{'dB':>8}{'dB, fewer steps':>17}")
    for cache in arguments.caches:
        mode, _, options = cache.partition(":")
        rows = []
        for seed, (want, plain_seconds) in enumerate(plain):
            picture, seconds = timed(seed, cache_mode=mode, cache_option=options)
            ran = steps_run[-1]
            fewer, _ = timed(seed, steps=round(ran))
            rows.append((ran, plain_seconds / seconds, psnr(picture, want), psnr(fewer, want)))
        ran, speed_up, cached_db, fewer_db = map(statistics.median, zip(*rows, strict=True))
        print(f"{cache:<28}{ran:>10.1f}{speed_up:>10.2f}{cached_db:>8.1f}{fewer_db:>17.1f}")


if __name__ == "__main__":
    main()
