"""Timing one denoising step, through the same code as a generation."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sdrt.families.flow import LlmFlowFamily
from sdrt.pipeline.generation import middle_step
from sdrt.pipeline.memory.planner import Runner
from sdrt.pipeline.pipeline import Pipeline
from sdrt.runtime.compiler.report import PlanReport, StepReport
from sdrt.runtime.jit import Jitted
from sdrt.sampling.noise import noise_source

WARM_UPS = 3  # the first run allocates and the second captures
_TEXT_TOKENS = 128  # for models that take any number, and with a vocabulary of single letters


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

    def _remember(self, runner: Runner, arguments: tuple[Any, ...], result: Any) -> None:
        self.last_call = runner.jitted, arguments

    def step(self, asked: Mapping[str, Any]) -> Callable[[], Any]:
        """One step in mid-schedule, from host arrays to host arrays. Sets `settings` and `batch`."""
        model = self._open()
        if isinstance(model, LlmFlowFamily):
            asked = {"prompt": "x" * (_TEXT_TOKENS - len(model.encode_text.tokens([]).ids)), **asked}
        self._plan(request := self._request(asked))
        self._loaded().planner.watch = self._remember
        self.settings = request.settings
        self.batch = asked.get("batch_count") or model.batch_limit(self.settings)
        x = noise_source("cpu", range(self.batch), model.latent_shape(self.settings))()
        return middle_step(model, model.denoiser(self.settings, self._embeddings), x)

    def explain(self) -> PlanReport:
        return self.last_call[0].explain(*self.last_call[1])

    def profile(self) -> list[tuple[StepReport, float]]:
        return self.last_call[0].profile(*self.last_call[1])
