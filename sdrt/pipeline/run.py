"""What differs between running the recipe and rehearsing it: noise, checks, and the caller's functions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from sdrt.cancelling import raise_if_cancelled
from sdrt.errors import NotFiniteError, SettingError
from sdrt.pictures.arrays import MODES, to_picture
from sdrt.pipeline.arguments import Callback, Preview, Progress
from sdrt.pipeline.placement import ROLES
from sdrt.pipeline.request import Request
from sdrt.sampling.noise import Array, noise_source, turned_towards
from sdrt.sampling.schedules import Step


@dataclass
class Run:
    """A real run of the recipe."""

    progress: Progress | None = None
    callback: Callback | None = None
    preview: Preview | None = None
    preview_interval: int = 1
    project: Callable[[Array], Array] = np.asarray  # from a latent to the pixels of a rough preview
    begin_stage: Callable[[str], None] = lambda _: None  # is told of "condition", "sample", "decode" and "finish"
    pictures_before: int = 0  # of the call's earlier prompts
    pictures_in_all: int = 1  # of all its prompts

    def batches(self, request: Request, first: int, steps: int) -> Iterator[range]:
        """Yield the numbers of each batch's pictures, from the `first` on. Each picture takes so many `steps`."""
        self._steps_per_picture = steps
        for self._batch in _batches(request, first):
            self._steps_done = 0
            yield self._batch

    def noise_source(self, kind: str, seeds: Sequence[int], shape: tuple[int, ...]) -> Callable[[], Array]:
        return noise_source(kind, seeds, shape)

    def steps_to_take(self, steps: range, denoisers: Sequence[object]) -> Sequence[int]:
        return steps

    def finite(self, role: str, values: Array, when: str = "") -> Array:
        """Return the values that a part gave, or raise if they are not all finite."""
        if not np.isfinite(values).all():
            raise NotFiniteError(
                f"the {ROLES[role]} gave values that are not finite{when}. "
                "Its weights may be damaged; `sdrt selftest --model` checks them and the kernels.",
                role,
            )
        return values

    def picture(self, pixels: Array) -> Image.Image:
        return to_picture(pixels)

    def show(self, request: Request, estimate: Array) -> None:
        """Give a preview of a batch's first picture, if the step in hand is due one."""
        if self.preview and (self._steps_done + 1) % self.preview_interval == 0:
            is_rough = request.preview_method == "proj"
            still = request.still(estimate)
            pixels = self.project(still[0]) if is_rough else request.decode_preview(still)[0]
            self.preview(to_picture(np.nan_to_num(pixels)))

    def after_step(self, latents: Array, step: Step) -> Array:
        """Check a step's result, report progress, and let the callback replace the latents."""
        raise_if_cancelled()
        self._steps_done += 1
        self.finite("diffusion", latents, f" at step {self._steps_done}")
        if self.progress:
            finished = (self.pictures_before + self._batch.start) * self._steps_per_picture
            self.progress(
                finished + self._steps_done * len(self._batch), self.pictures_in_all * self._steps_per_picture
            )
        if not self.callback:
            return latents

        replacement = self.callback(self._steps_done, step.next_sigma, latents)
        replacement = np.asarray(latents if replacement is None else replacement)
        if replacement.shape != latents.shape or replacement.dtype.kind != "f" or not np.isfinite(replacement).all():
            raise SettingError(f"callback must return None, or finite latents of the shape {latents.shape}")
        return replacement.astype(np.float32, copy=False)


class Rehearsal(Run):
    """It makes each distinct call of a network once, and spends no time on values, which are all zeros."""

    def batches(self, request: Request, first: int, steps: int) -> Iterator[range]:
        return iter({len(batch): batch for batch in _batches(request, first)}.values())

    def noise_source(self, kind: str, seeds: Sequence[int], shape: tuple[int, ...]) -> Callable[[], Array]:
        return lambda: np.zeros((len(seeds), *shape), np.float32)

    def steps_to_take(self, steps: range, denoisers: Sequence[object]) -> Sequence[int]:
        """Take the last step of each denoiser, and the first of all, in case a network switches on the noise level."""
        last_steps = {id(denoisers[number]): number for number in steps}
        return sorted({*steps[:1], *last_steps.values()})

    def finite(self, role: str, values: Array, when: str = "") -> Array:
        return values

    def picture(self, pixels: Array) -> Image.Image:
        channels, height, width = pixels.shape
        return Image.new(MODES[channels], (width, height), color=None)

    def show(self, request: Request, estimate: Array) -> None:
        if request.preview_method in ("tae", "vae"):
            request.decode_preview(request.still(estimate))

    def after_step(self, latents: Array, step: Step) -> Array:
        return latents


def _batches(request: Request, first: int) -> Iterator[range]:
    pictures = range(request.settings.batch_count)
    for start in range(first, len(pictures), request.batch_size):
        yield pictures[start : start + request.batch_size]


class Noise:
    """The noise of one batch. Each picture has generators of its own, so that it is the same as if made alone."""

    draw_for_solver: Callable[[], Array]

    def __init__(self, request: Request, pictures: range, run: Run) -> None:
        self.seeds_by_picture = [request.settings.seeds_of(picture) for picture in pictures]
        self._seeds = [seeds["seed"] for seeds in self.seeds_by_picture]
        self._settings = request.settings
        self._run = run
        self._given = None if request.latents is None else request.latents[pictures.start : pictures.stop]

    def restart(self, shape: tuple[int, ...]) -> Array:
        """Seed the generators for a pass, and return the noise that it starts from."""
        draw = self._run.noise_source(self._settings.rng, self._seeds, shape)
        if self._settings.sampler_rng == self._settings.rng:
            self.draw_for_solver = draw
        else:
            self.draw_for_solver = self._run.noise_source(self._settings.sampler_rng, self._seeds, shape)
        given = self._given
        self._given = None  # it is for the first pass
        noise = draw() if given is None else given
        if share := self._settings.variation_strength:
            seeds = [each["variation_seed"] for each in self.seeds_by_picture]
            noise = turned_towards(noise, self._run.noise_source(self._settings.rng, seeds, shape)(), share)
        return noise

    def source_for_encoder(self, shape: tuple[int, ...]) -> Callable[[], Array]:
        """As in stable-diffusion.cpp, the VAE's draws come from generators of their own with the same seeds."""
        return self._run.noise_source(self._settings.rng, self._seeds, shape)
