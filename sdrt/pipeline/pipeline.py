"""A loaded model, and making pictures with it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from PIL import Image

from sdrt import families
from sdrt.errors import OutOfMemoryError, SdrtError
from sdrt.families.base import Family
from sdrt.families.defaults import choose_defaults, default_settings, describe_defaults
from sdrt.graph.dtypes import F32, DType
from sdrt.graph.weight import alias
from sdrt.lora.adapters import Adapters
from sdrt.lora.matching import Lora
from sdrt.pictures import metadata
from sdrt.pictures.inputs import InputCache
from sdrt.pictures.reading import PictureSource
from sdrt.pipeline.generation import Source, encode_source, make_batch, rehearse_batch
from sdrt.pipeline.memory.budget import Budget
from sdrt.pipeline.memory.planner import Planner
from sdrt.pipeline.memory.report import MemoryPlan, shortage
from sdrt.pipeline.placement import Compiler, Devices, devices_by_role
from sdrt.pipeline.previews import fitted_preview, sample_latents
from sdrt.pipeline.prompting import prompted_denoiser
from sdrt.pipeline.request import Request, RequestReader
from sdrt.runtime.devices import forks
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.named_files import lora_folder
from sdrt.weights.retype import retyped, storage_type

Progress: TypeAlias = Callable[[int, int], None]
Preview: TypeAlias = Callable[[Image.Image], None]
PathLike: TypeAlias = str | os.PathLike[str]

_SMALLER_TYPES = ("f16", "q8_0", "q4_K", "q4_0")  # to suggest when a model does not fit
_HOST_BYTES_PER_PIXEL = 64  # for the arrays that a picture goes through
_CHECKED_INPUT_PIXELS = 64 << 20  # of input pictures, that are kept while many requests are checked
_log = logging.getLogger("sdrt")


class _Parts(NamedTuple):
    model: Family
    adapters: Adapters
    planner: Planner
    compiler: Compiler
    checkpoint: Checkpoint


class Pipeline:
    """A loaded model; `sdrt.load` makes one. Weights reach the device on first use, and stay while there is room."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Devices,
        *,
        type: str | None = None,
        lora_model_dir: PathLike | None = None,
        embd_dir: PathLike | None = None,
        stock: bool = False,
        disable: Sequence[str] = (),
        capture: bool = True,
        attention: str = "exact",
        max_vram: float | None = None,
        max_ram: float | None = None,
    ) -> None:
        self._options: dict[str, Any] = {"stock": stock, "disable": disable, "capture": capture, "attention": attention}
        self._devices = devices_by_role(device)
        self.loaded_with = {"model": checkpoint.name}  # what pictures record of the model
        self._lora_folder = lora_folder(lora_model_dir)
        self._embeddings = Embeddings(embd_dir)
        self._budget = Budget(max_vram, max_ram)
        self.files = checkpoint.files
        self._family, checkpoint = families.identify(checkpoint)
        self._parts: _Parts | None = self._built(checkpoint, None if type is None else storage_type(type))
        self.name, self.family, self.device = checkpoint.name, self._family.name, self._devices["diffusion"][0]
        self._chosen = choose_defaults(self._parts.model, checkpoint)
        self.defaults = default_settings(self._chosen)
        self._described = ""  # the defaults as they were last logged
        self._last_inputs = InputCache(0)
        self._lock = forks.ForkAwareLock()  # a request's LoRAs and plan must hold while its networks run
        self._planned_for: object = None
        self._previewer: Callable[[Array], Image.Image] | None = None

    def generate(self, prompt: str = "", **settings: Any) -> list[Image.Image]:
        """Make `batch_count` pictures. Each has its seed in `info["seed"]`, and `sdrt.save` keeps its settings.

        Settings: negative_prompt, width, height, steps, cfg_scale, seed, batch_count, sampling_method, scheduler,
        clip_skip, guidance, flow_shift, prompt_syntax, rng and sampler_rng; and init_img, strength and mask, where a
        picture is a path or a PIL image.
        `progress` is called after each step, with the steps done and the steps of all pictures. `preview` is
        called with a small, rough picture of where sampling is heading.
        """
        return list(self.stream(prompt, **settings))

    def stream(
        self,
        prompt: str = "",
        *,
        init_img: "PictureSource | None" = None,
        mask: "PictureSource | None" = None,
        progress: Progress | None = None,
        preview: Preview | None = None,
        **settings: Any,
    ) -> Iterator[Image.Image]:
        """As `generate`, but yields each picture as soon as it is finished."""
        request = self._request({"prompt": prompt, "init_img": init_img, "mask": mask, **settings})
        return self._pictures(request, progress, preview)

    def plan(
        self,
        prompt: str = "",
        *,
        init_img: "PictureSource | None" = None,
        mask: "PictureSource | None" = None,
        **settings: Any,
    ) -> MemoryPlan:
        """How `generate` would use memory, to be printed. Nothing is run; if nothing fits, it raises as that would."""
        with self._lock:
            self._check_files()
            return self._plan(self._request({"prompt": prompt, "init_img": init_img, "mask": mask, **settings}))

    def checker(self) -> Callable[[Mapping[str, Any]], Request]:
        """Make a function that checks the arguments of `generate`, given as a dict, without running a network.

        It raises as `generate` would, and logs nothing. It is for many requests, so it reads each file only once.
        """
        adapters = self._loaded().adapters
        check_lora = functools.cache(lambda file: adapters.check(Lora(file, 1, 1)))
        return dataclasses.replace(self._reader(InputCache(_CHECKED_INPUT_PIXELS)), check_lora=check_lora)

    def close(self) -> None:
        """Free the weights and the workspace."""
        self._parts = None
        for device in {device for each in self._devices.values() for device in each}:
            device.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _built(self, checkpoint: Checkpoint, stored: DType | None) -> _Parts:
        planner = Planner(self._budget, [device for each in self._devices.values() for device in each])
        typed = checkpoint.map_weights(lambda name, x: retyped(name, x, stored)) if stored else checkpoint
        compiler = Compiler(self._devices, planner, stored is F32, **self._options)
        with families.blaming(checkpoint):
            model = self._family(typed, compiler)
        # Other handles, because a device keeps its copy of a weight for as long as the handle lives.
        spare = checkpoint.map_weights(lambda _, weight: alias(weight))
        return _Parts(model, Adapters(model.networks, model.aliases, model.name), planner, compiler, spare)

    def _loaded(self) -> _Parts:
        if self._parts is None:
            raise SdrtError(f"the pipeline for {self.name} is closed; load the model again")
        return self._parts

    def _open(self) -> Family:
        return self._loaded().model

    def _check_files(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def _reader(self, input_cache: InputCache) -> RequestReader:
        return RequestReader(self._open(), self.defaults, self._lora_folder, self._embeddings, input_cache)

    def _request(self, asked: Mapping[str, Any]) -> Request:
        """Read a request that is about to be run, and tell the user what was chosen for it."""
        forks.refuse_inherited(device for each in self._devices.values() for device in each)
        request = self._reader(self._last_inputs)(asked)
        for notice in request.notices:
            _log.warning("%s", notice)
        described = describe_defaults(self._chosen, asked, request.recorded)
        if described and described != self._described:
            _log.info("defaults: %s", described)
            self._described = described
        return request

    def _rehearsed(self, parts: _Parts, request: Request, begun: Denoiser | None = None) -> MemoryPlan:
        parts.adapters.apply(request.prompts.loras)
        settings, model = request.settings, parts.model
        count = min(settings.batch_count, model.batch_limit(settings))
        return parts.planner.plan(
            lambda: rehearse_batch(model, settings, count, begun or self._begin(model, request)[0]),
            _HOST_BYTES_PER_PIXEL * count * settings.width * settings.height,
        )

    def _plan(self, request: Request, begun: Denoiser | None = None) -> MemoryPlan:
        self._planned_for = None
        if (plan := self._rehearsed(parts := self._loaded(), request, begun)).too_large:
            smaller = ((name, self._built(parts.checkpoint, storage_type(name))) for name in _SMALLER_TYPES)
            fitting = (name for name, each in smaller if not self._rehearsed(each, request).too_large)
            raise OutOfMemoryError(shortage(plan, next(fitting, None)))
        return plan

    def _begin(self, model: Family, request: Request) -> tuple[Denoiser, Source]:
        source = encode_source(model, request.settings, request.inputs)
        return prompted_denoiser(model, request.settings, request.prompts, self._embeddings), source

    def _watcher(self, request: Request, preview: Preview) -> Callable[[Array], None]:
        if not self._previewer:
            model, self._planned_for = self._open(), None
            latents = sample_latents(model.latent_shape(request.settings)[0])
            self._loaded().planner.plan(lambda: model.decode(latents), 0)
            self._previewer = fitted_preview(model, latents)
        previewer = self._previewer
        return lambda clean: preview(previewer(clean[0]))

    def _pictures(self, request: Request, progress: Progress | None, preview: Preview | None) -> Iterator[Image.Image]:
        settings = request.settings

        def report(first: int, count: int, done: int, total: int) -> None:
            if progress:
                progress(first * total + done * count, settings.batch_count * total)

        with self._lock:
            self._check_files()
            watch = preview and self._watcher(request, preview)
            self._plan(request)
            self._planned_for = token = object()
            denoise, source = self._loaded().compiler.widening(
                lambda: self._begin(self._open(), request), lambda: self._plan(request)
            )
            limit = self._open().batch_limit(settings)
        plan_again = functools.partial(self._plan, request, denoise)
        for first in range(0, settings.batch_count, limit):
            seeds = settings.seeds[first : first + limit]
            with self._lock:
                self._check_files()
                if self._planned_for is not token:  # another request came between
                    plan_again()
                    self._planned_for = token
                watched = dataclasses.replace(denoise, watch=watch)
                reporting = functools.partial(report, first, len(seeds))
                make = functools.partial(make_batch, self._open(), settings, seeds, watched, source, reporting)
                batch = self._loaded().compiler.widening(make, plan_again)
            for seed, made in zip(seeds, batch, strict=True):
                picture = request.inputs.paste_back(made) if request.inputs else made
                metadata.record(picture, self.name, {**self.loaded_with, **request.recorded, "seed": seed})
                yield picture
