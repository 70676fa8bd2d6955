"""Transformers from GGUF weights on the CPU, at 512 px: sdrt and stock ggml take turns on the same weights.

    python benchmarks/cpu_gguf.py [--types q8_0,q4_K] [--threads N]

Weights are random. The blocks have their published widths, and there are two in all for klein and five for Z-Image.
"""

import argparse
import dataclasses

import sdrt
from sdrt.diagnostics import bench
from sdrt.diagnostics.random_models import random_checkpoint
from sdrt.weights import catalogue

DEPTHS = {"flux2-klein-4b": {"double_layers": 1, "single_layers": 1}, "z-image-turbo": {"layers": 1}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", default="q8_0,q4_K")
    parser.add_argument("--models", default=",".join(DEPTHS))
    parser.add_argument("--threads", type=int, default=sdrt.device("cpu").info.processors)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cpu = sdrt.device("cpu")
    cpu.set_threads(arguments.threads)
    print(f"{cpu.description} ({cpu.info.architecture}), {arguments.threads} threads")
    for name in arguments.models.split(","):
        card = catalogue.find_card(name)
        card = dataclasses.replace(card, parts=card.parts | {"transformer": card.parts["transformer"] | DEPTHS[name]})
        for kind in arguments.types.split(","):
            checkpoint = random_checkpoint(card, kind)
            pipelines = [bench.StepBench(checkpoint, "cpu", stock=stock) for stock in (False, True)]
            steps = [pipeline.step({"width": 512, "height": 512}) for pipeline in pipelines]
            ours, stock = bench.median_seconds(steps, arguments.repeats)
            print(f"{name:<16}{kind:<6}sdrt {ours:6.2f} s   stock {stock:6.2f} s   {ours / stock:.2f}", flush=True)


if __name__ == "__main__":
    main()
