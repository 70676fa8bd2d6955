"""How long a new process takes to finish its first denoising step, beyond reading the weights.

    python benchmarks/gpu_start.py flux1-dev:int8

Run it twice, for warm caches. Weights are random, and text encoders have all their layers.
The time that goes into drawing weights and copying them to the card is left out.
"""

import argparse
import time
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.last, self.phases = time.perf_counter(), dict[str, float]()

    def lap(self, phase: str) -> None:
        before, self.last = self.last, time.perf_counter()
        self.phases[phase] = self.phases.get(phase, 0) + self.last - before


def start(model: str, device_name: str) -> dict[str, float]:
    clock = Clock()
    import sdrt
    from sdrt.diagnostics.random_models import random_checkpoint
    from sdrt.weights import catalogue

    clock.lap("importing")
    device, (name, _, kind) = sdrt.device(device_name), model.partition(":")
    clock.lap("opening the card")
    load = device.weights.load

    def timed(*arguments: Any) -> None:
        clock.lap("first runs")
        load(*arguments)
        clock.lap("weights")

    device.weights.load = timed
    checkpoint = random_checkpoint(catalogue.find_card(name), kind or None, shallow=False)
    clock.lap("weights")
    pipeline = sdrt.Pipeline(checkpoint, device)
    clock.lap("building the model")
    pipeline.plan("a red kite", steps=1)
    clock.lap("tracing and planning")
    phases: dict[str, float] = {}

    def stepped(*_: int) -> None:
        clock.lap("first runs")
        phases.update(clock.phases)

    pipeline.generate("a red kite", steps=1, progress=stepped)
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL[:TYPE]")
    parser.add_argument("--device", default="cuda:0")
    arguments = parser.parse_args()
    phases = start(arguments.model, arguments.device)
    weights, listed = phases.pop("weights"), ", ".join(f"{name} {x:.2f}" for name, x in phases.items())
    print(f"{arguments.model}: {sum(phases.values()):.2f} s beyond {weights:.1f} s of weights ({listed})")


if __name__ == "__main__":
    main()
