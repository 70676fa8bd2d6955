"""Timing one denoising step, through the same code as a generation."""

import functools
import math
import statistics
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sdrt.catalogue import Card
from sdrt.families import FAMILIES
from sdrt.families.base import Compile
from sdrt.graph.dtypes import F32, Shape
from sdrt.graph.module import Module
from sdrt.graph.weight import Bytes, lazy_weight
from sdrt.pipeline import Pipeline
from sdrt.runtime.jit import Jitted
from sdrt.runtime.report import PlanReport, StepReport
from sdrt.sampling.noise import noise_source
from sdrt.weights.checkpoint import Checkpoint, Part

WARM_UPS = 3  # the first run allocates and the second captures


def random_checkpoint(card: Card) -> Checkpoint:
    """The card's model at its published size, with weights that keep activations of an ordinary size."""
    checkpoint = Checkpoint(card.name, {name: Part(config) for name, config in card.parts.items()}, card.defaults)
    for part, network in FAMILIES[card.family].build(checkpoint).items():
        for name, empty in network.named_weights().items():
            draw = functools.partial(_draw, name, empty.shape)
            checkpoint.parts[part].tensors[name] = lazy_weight(name, empty.shape, F32, draw)
    return checkpoint


def _draw(name: str, shape: Shape) -> Bytes:
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(math.prod(shape), np.float32)
    values *= math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
    values += len(shape) == 1 and name.endswith("weight")  # a norm's
    return values.view(np.uint8)


def median_seconds(runs: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """Each of `runs` must wait for its own result. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(WARM_UPS + repeats):
        for run, record in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            record.append(time.perf_counter() - start)
    return [statistics.median(record[WARM_UPS:]) for record in times]


class StepBench(Pipeline):
    """A pipeline that remembers its last call of a network, so that the call can be explained and profiled."""

    last_call: tuple[Jitted, tuple[Any, ...]]

    def step(self, asked: Mapping[str, Any]) -> Callable[[], Any]:
        """One step in mid-schedule, from host arrays to host arrays. Sets `settings` and `batch`."""
        model, self.settings = self._open(), self._resolve(asked, {})
        self.batch = asked.get("batch_count") or model.batch_limit(self.settings)
        x = noise_source("cpu", range(self.batch), model.latent_shape(self.settings))()
        denoise = model.denoiser(self.settings, self._embeddings)
        if model.takes_masked_picture:
            denoise = replace(denoise, extra=np.concatenate([x[:, :1], x], 1))
        sigma = float(np.median(denoise.levels.sigmas))
        return functools.partial(denoise, x * math.hypot(1, sigma), sigma)

    def explain(self) -> PlanReport:
        return self.last_call[0].explain(*self.last_call[1])

    def profile(self) -> list[tuple[StepReport, float]]:
        return self.last_call[0].profile(*self.last_call[1])

    def _compiler(self, compiler: Compile) -> Compile:
        def compile(role: str, network: Module, function: Callable[..., Any], wide: bool = False) -> Callable[..., Any]:
            jitted = compiler(role, network, function, wide)
            assert isinstance(jitted, Jitted)

            def remembering(*arguments: Any) -> Any:
                self.last_call = jitted, arguments
                return jitted(*arguments)

            return remembering

        return compile
