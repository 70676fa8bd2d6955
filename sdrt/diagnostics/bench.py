"""Timing one denoising step, through the same code as a generation."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.encoders.llm import LlmEncoder
from sdrt.pipeline.clips import stand_in_frame
from sdrt.pipeline.conditioning import condition
from sdrt.pipeline.memory.planner import Runner
from sdrt.pipeline.pipeline import Pipeline
from sdrt.pipeline.rehearsing import plan_request
from sdrt.pipeline.run import Run
from sdrt.runtime.compiler.report import PlanReport, StepReport
from sdrt.sampling.denoiser import GuidedDenoiser
from sdrt.sampling.noise import noise_source

WARM_UPS = 3  # the first run allocates and the second captures
_TEXT_TOKENS = 128  # for models that take any number, and with a vocabulary of single letters


def median_seconds(runs: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """Time functions that each wait for their own result. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(WARM_UPS + repeats):
        for run, record in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            record.append(time.perf_counter() - start)
    return [statistics.median(record[WARM_UPS:]) for record in times]


class StepBench(Pipeline):
    """A pipeline that remembers its last call of a network, so that the call can be explained and profiled."""

    def step(self, asked: Mapping[str, Any]) -> Callable[[], Any]:
        """Make a function that takes one step in mid-schedule, from host arrays to host arrays.

        Sets `settings` and `batch`.
        """
        model = self.loaded.model
        for encoder in model.encoders:
            if isinstance(encoder, LlmEncoder):
                asked = {"prompt": "x" * (_TEXT_TOKENS - len(encoder.tokens([]).ids) + encoder.skipped), **asked}
        [request] = self.read({**stand_in_frame(model), **asked})
        plan_request(self.loaded, request)
        self.loaded.planner.watch = self._remember
        self.settings = request.settings
        self.batch = asked.get("batch_count") or model.batch_limit(self.settings)

        denoise = GuidedDenoiser(condition(request, Run())[0].denoisers[0], self.settings.guidance_terms)
        noise = noise_source("cpu", range(self.batch), model.latent_shape(self.settings))()
        if model.takes_masked_picture:  # the noise also stands for the picture
            painted = np.ones((self.settings.height, self.settings.width), np.float32)
            denoise.extra_channels = model.inpainting_channels(painted, noise)
        sigma = float(denoise.levels.sigmas[len(denoise.levels.sigmas) // 2])
        x = noise * denoise.levels.deviation(sigma)
        if self.batch != request.batch_size:
            self.loaded.planner.plan(lambda: denoise(x, sigma), 0)
        return lambda: denoise(x, sigma)

    def explain(self) -> PlanReport:
        return self._last_runner.jitted.explain(*self._last_arguments)

    def resident_bytes(self) -> int:
        """Count the bytes of that network's weights on its device."""
        return self._last_runner.placement.resident_bytes(self._last_runner.device)

    def profile(self) -> list[tuple[StepReport, float]]:
        return self._last_runner.jitted.profile(*self._last_arguments)

    def _remember(self, runner: Runner, arguments: tuple[Any, ...], result: Any) -> None:
        self._last_runner = runner
        self._last_arguments = arguments
