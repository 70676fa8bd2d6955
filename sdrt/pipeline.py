"""Loading a model, and making pictures with it."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from sdrt import families
from sdrt.errors import ModelError, SdrtError
from sdrt.families.base import Family
from sdrt.graph.dtypes import BF16, F16, F32
from sdrt.graph.module import Module
from sdrt.locate import open_checkpoint
from sdrt.runtime import discovery
from sdrt.runtime.device import Device
from sdrt.runtime.jit import jit
from sdrt.sampling.noise import Array, noise_source
from sdrt.sampling.predictions import Denoiser
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.solvers import SOLVERS
from sdrt.settings import Settings, resolve
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.retype import retyped, storage_type

Progress = Callable[[int, int], None]


def load(model: str | os.PathLike[str], device: str | Device | None = None, **options: Any) -> "Pipeline":
    """Open a catalogue name, a hub repository, a diffusers folder, or a GGUF or safetensors file.

    type: store the weights as this, such as "f16" or "q8_0"; "f32" also makes a GPU multiply in F32.
    stock, disable, capture: as for `sdrt.jit`.
    """
    target = discovery.device(device)  # before any download
    return Pipeline(open_checkpoint(model), target, **options)


class Pipeline:
    """A loaded model; `sdrt.load` makes one. Weights reach the device on first use, and stay until `close`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        *,
        type: str | None = None,
        stock: bool = False,
        disable: Sequence[str] = (),
        capture: bool = True,
    ) -> None:
        stored = None if type is None else storage_type(type)
        family, checkpoint = families.identify(checkpoint)
        if stored:
            checkpoint = checkpoint.map_weights(lambda _, weight: retyped(weight, stored))

        def compile(network: Module, function: Callable[..., Any]) -> Callable[..., Any]:
            wide = any(weight.dtype is BF16 or weight.dtype.quantised for weight in network.named_weights().values())
            precision = F32 if stored is F32 or device.kind == "cpu" else BF16 if wide else F16
            return self._compile(function, precision=precision, stock=stock, disable=disable, capture=capture)

        self.name, self.family, self.device = checkpoint.name, family.name, device
        with families.blaming(checkpoint):
            self._model: Family | None = family(checkpoint, compile)
        self._defaults = {**self._model.defaults, **checkpoint.defaults}

    def generate(self, prompt: str = "", *, progress: Progress | None = None, **settings: Any) -> list[Image.Image]:
        """Make `batch_count` pictures. Each has its seed in `info["seed"]`.

        Settings: negative_prompt, width, height, steps, cfg_scale, seed, batch_count, sampling_method, scheduler, rng
        and sampler_rng. `progress` is called after each step, with the steps done and the steps of all pictures.
        """
        return list(self.stream(prompt, progress=progress, **settings))

    def stream(self, prompt: str = "", *, progress: Progress | None = None, **settings: Any) -> Iterator[Image.Image]:
        """As `generate`, but yields each picture as soon as it is finished."""
        return self._pictures(self._resolve({"prompt": prompt, **settings}), progress)

    def close(self) -> None:
        """Free the weights and the workspace."""
        self._model = None
        self.device.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return jit(function, self.device, **options)

    def _open(self) -> Family:
        if self._model is None:
            raise SdrtError(f"the pipeline for {self.name} is closed; load the model again")
        return self._model

    def _resolve(self, asked: dict[str, Any]) -> Settings:
        return resolve(asked, self._defaults, self._open().size_multiple)

    def _pictures(self, settings: Settings, progress: Progress | None) -> Iterator[Image.Image]:
        model = self._open()
        denoise, limit = model.denoiser(settings), model.batch_limit(settings)
        for first in range(0, settings.batch_count, limit):
            seeds = settings.seeds[first : first + limit]
            for done, total, latents in _sample(denoise, settings, seeds, model.latent_shape(settings)):
                if not np.isfinite(latents).all():
                    raise ModelError(
                        f"the denoiser of {self.name} gave values that are not finite at step {done}. "
                        "Its weights may be damaged; if they are sound, use the type bf16 or f32."
                    )
                if progress:
                    progress(first * total + done * len(seeds), settings.batch_count * total)
            for seed, values in zip(seeds, model.decode(latents), strict=True):
                picture = _to_picture(values)
                picture.info["seed"] = seed
                yield picture


def _sample(
    denoise: Denoiser, settings: Settings, seeds: Sequence[int], shape: tuple[int, ...]
) -> Iterator[tuple[int, int, Array]]:
    """After each step: its number, the number of steps, and the sample."""
    solver, steps = SOLVERS[settings.sampling_method], SCHEDULES[settings.scheduler](denoise.levels, settings.steps)
    first = noise_source(settings.rng, seeds, shape)
    later = first if settings.sampler_rng == settings.rng else noise_source(settings.sampler_rng, seeds, shape)
    for done, x in enumerate(solver.run(denoise, first() * solver.first_scale(steps[0].sigma), steps, later), start=1):
        yield done, len(steps), x


def _to_picture(values: Array) -> Image.Image:
    pixels = np.round(np.clip(values / 2 + 0.5, 0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
