"""A loaded model, and making pictures with it."""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from sdrt import host
from sdrt.cancelling import cancel_on, raise_if_cancelled
from sdrt.declarations.parts import ADD_ONS, FOLDERS, PathLike
from sdrt.declarations.pictures import PictureSource
from sdrt.declarations.signatures import method_takes
from sdrt.encoders.base import PromptEmbeds, read_spans
from sdrt.errors import NotFiniteError, OutOfMemoryError, SdrtError, SettingError
from sdrt.graph.padding import circular
from sdrt.lora.matching import Lora
from sdrt.pictures.inputs import InputCache
from sdrt.pipeline import recipe
from sdrt.pipeline.add_ons import AddOnSources
from sdrt.pipeline.arguments import GenerateArguments, Loras, for_each_prompt, latent_batch
from sdrt.pipeline.clips import stand_in_frame
from sdrt.pipeline.conditioning import encode_picture
from sdrt.pipeline.defaults import choose_defaults, default_settings, describe_defaults
from sdrt.pipeline.fast import made_fast
from sdrt.pipeline.identify import identify
from sdrt.pipeline.loaded import Blueprint, Identified, LoadedModel, identify_refiner
from sdrt.pipeline.memory.budget import Budget
from sdrt.pipeline.memory.report import MemoryPlan, shortage
from sdrt.pipeline.placement import Devices, KernelOptions, devices_by_role
from sdrt.pipeline.previews import fitted_projection, sample_latents
from sdrt.pipeline.reading import RequestReader
from sdrt.pipeline.rehearsing import plan_request
from sdrt.pipeline.request import Request
from sdrt.pipeline.run import Rehearsal, Run
from sdrt.runtime.devices import forks
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.model_folders import ModelFolders
from sdrt.weights.named_files import lora_folder
from sdrt.weights.retype import storage_type

T = TypeVar("T")
_CHECKED_INPUT_PIXELS = 64 << 20  # of input pictures, that are kept while many requests are checked
_log = logging.getLogger("sdrt")


class Pipeline:
    """A loaded model; `sdrt.load` makes one. Weights reach the device on first use, and stay while there is room."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Devices,
        *,
        refiner: Checkpoint | None = None,
        type: str | None = None,
        fast: bool = False,
        folders: ModelFolders | None = None,
        lora_model_dir: PathLike | None = None,
        embd_dir: PathLike | None = None,
        max_vram: float | Mapping[str, float] | None = None,
        max_ram: float | None = None,
        **options: Any,
    ) -> None:
        """`options` are the add-ons and the kernels' options."""
        devices = devices_by_role(device)
        budget = Budget(max_vram, max_ram)
        folders = folders or ModelFolders(())
        self._lora_folder = lora_folder(lora_model_dir, folders.shelves["lora"].folders)
        self._embeddings = Embeddings(embd_dir, folders.shelves["embedding"].folders)
        self._given_folders = {"lora_model_dir": lora_model_dir, "embd_dir": embd_dir}
        self._given_folders["hires_upscalers_dir"] = options.get("hires_upscalers_dir")
        add_ons = AddOnSources.of(options, folders)
        kernel_options = {name: x for name, x in options.items() if name not in ADD_ONS | FOLDERS}

        base = Identified(*identify(checkpoint))
        second = identify_refiner(refiner, base) if refiner else None
        blueprint = Blueprint(base, second, devices, budget, KernelOptions(**kernel_options), add_ons)
        stored = None if type is None else storage_type(type)
        if fast:
            blueprint = made_fast(blueprint, stored)
        self._loaded: LoadedModel | None = LoadedModel(blueprint, stored)
        self.devices = blueprint.all_devices
        self._chosen_defaults = choose_defaults(self.loaded.model, base.checkpoint)

        self.name = base.checkpoint.name
        self.family = base.family.name
        self.device = devices["diffusion"][0]
        self.defaults = default_settings(self._chosen_defaults)
        self.loaded_with = {"model": checkpoint.name}  # what pictures record of the model
        self.files = checkpoint.files + (refiner.files if refiner else ())

        self._lock = forks.ForkAwareLock()  # a request's LoRAs and plan must hold while its networks run
        self._closing = threading.Event()
        self._planned_for: object = None  # stands for the request whose LoRAs and plan are in place
        self._is_sampling = False
        self._logged_defaults = ""
        self._last_inputs = InputCache(0)
        self._projection: Callable[[Array], Array] | None = None

    @method_takes(GenerateArguments)
    def generate(self, prompt: str | Sequence[str] = "", **arguments: Any) -> list[Image.Image | Any]:
        """Make `batch_count` pictures for each prompt.

        Each has its seed in `info["seed"]`, and `sdrt.save` keeps its settings.
        """
        return list(self.stream(prompt, **arguments))

    @method_takes(GenerateArguments)
    def stream(self, prompt: str | Sequence[str] = "", **arguments: Any) -> Iterator[Image.Image | Any]:
        """Do as `generate` does, but yield each picture as soon as it is finished."""
        requests = self.read({"prompt": prompt, **arguments})
        run = Run(arguments.get("progress"), arguments.get("callback"), arguments.get("preview"))
        run.preview_interval = arguments.get("preview_interval") or 1
        return self.fulfil(requests, run)

    @method_takes(GenerateArguments)
    def plan(self, prompt: str | Sequence[str] = "", **arguments: Any) -> MemoryPlan:
        """Say how `generate` would use memory for its last prompt. Nothing is run; if nothing fits, this raises."""
        with self._turn():
            return [self._plan(request) for request in self.read({"prompt": prompt, **arguments})][-1]

    def encode_prompt(
        self,
        prompt: str,
        *,
        prompt_syntax: str | None = None,
        clip_skip: int | None = None,
        loras: Loras | None = None,
    ) -> PromptEmbeds:
        """Run the text encoders. `generate` takes the result as `prompt_embeds` or `negative_prompt_embeds`."""
        model = self.loaded.model
        if not model.encoders:
            raise SettingError(f"{self.family} models take no prompt")
        asked = {"prompt": prompt, "prompt_syntax": prompt_syntax, "clip_skip": clip_skip, "loras": loras}
        requests = self.checked(asked | stand_in_frame(model))
        variants = [variant for request in requests for variant in request.passes[0].variants()]
        if len(variants) > 1:
            raise SettingError("encode_prompt takes one prompt, which does not change from step to step")
        spans = read_spans(variants[0].prompt, variants[0], self._embeddings, model.encoders)
        with self._turn():
            self._apply_loras(requests[0].prompts.loras)
            states, pooled = self._run_alone(lambda run: model.encode_prompt(spans, variants[0]))
        return PromptEmbeds(states.copy(), None if pooled is None else pooled.copy())  # the encoders keep theirs

    def encode(self, picture: PictureSource, *, width: int | None = None, height: int | None = None) -> Array:
        """Return a picture's latent as (channels, height, width). The picture is read and sized as `init_img` is."""
        if self.loaded.model.makes_video:
            raise SettingError("encode is for models that make pictures; give a video's first frame as init_img")
        [request] = self.checked({"init_img": picture, "width": width, "height": height})
        if not request.inputs:
            raise SettingError("encode needs a picture: a path, a PIL image or a NumPy array")
        pixels = request.inputs.pixels(request.inputs.picture.size)
        return self._run_alone(lambda run: encode_picture(request.model, pixels[None], run)).mean[0]

    def decode(self, latents: ArrayLike) -> list[Image.Image | Any]:
        """Turn a latent, or a list or batch of them, into pictures or videos."""
        batch = latent_batch(latents, self.loaded.model)
        [request] = self.checked({"upscale_repeats": 0, **stand_in_frame(self.loaded.model)})
        channels = request.passes[0].latent_shape[0]
        if batch.shape[1] != channels:
            raise SettingError(f"this model's latents have {channels} channels, and those given have {batch.shape[1]}")
        return [self._run_alone(functools.partial(recipe.decode, request, latent[None]))[0] for latent in batch]

    def checker(self) -> Callable[[Mapping[str, Any]], Request]:
        """Make a function that checks the arguments of `generate`, given as a dict, without running a network.

        It raises as `generate` would, and logs nothing. It is for many requests, so it reads each file only once.
        """
        adapters = self.loaded.adapters
        check_lora = functools.cache(lambda file: adapters.check(Lora(file, 1, 1)))
        reader = dataclasses.replace(self._reader(InputCache(_CHECKED_INPUT_PIXELS)), check_lora=check_lora)
        return lambda arguments: [reader(call) for call in for_each_prompt(arguments, reader.model)][0]  # noqa: RUF015

    def close(self) -> None:
        """Give back the memory of the weights and the workspace. Other threads' calls end with `CancelledError`."""
        self._closing.set()
        contextvars.Context().run(self._free)  # where nothing can cancel it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For sdrt's own server, diagnostics and benchmarks

    @property
    def loaded(self) -> LoadedModel:
        if self._loaded is None:
            raise SdrtError(f"the pipeline for {self.name} is closed; load the model again")
        return self._loaded

    def checked(self, arguments: Mapping[str, Any]) -> list[Request]:
        """Read the arguments of `generate` into a request for each prompt."""
        forks.refuse_inherited(self.devices)
        reader = self._reader(self._last_inputs)
        return [reader(call) for call in for_each_prompt(arguments, reader.model)]

    def read(self, arguments: Mapping[str, Any]) -> list[Request]:
        """Read requests that are about to be run, and tell the user what was chosen for them."""
        requests = self.checked(arguments)
        for notice in dict.fromkeys(notice for request in requests for notice in request.notices):
            _log.warning("%s", notice)
        described = describe_defaults(self._chosen_defaults, arguments, requests[0].recorded)
        if described and described != self._logged_defaults:
            _log.info("defaults: %s", described)
            self._logged_defaults = described
        return requests

    def fulfil(self, requests: Sequence[Request], run: Run) -> Iterator[Any]:
        """Yield the pictures of requests that have been read."""
        if requests[0].preview_method == "proj":
            run.project = self._fitted_projection(requests[0])
        run.pictures_in_all = sum(request.settings.batch_count for request in requests)
        for request in requests:
            yield from self._follow_recipe(request, run)
            run.pictures_before += request.settings.batch_count

    def _reader(self, input_cache: InputCache) -> RequestReader:
        return RequestReader(
            model=self.loaded.model,
            refiner=self.loaded.refiner,
            model_name=self.name,
            loaded_with=self.loaded_with,
            defaults=self.defaults,
            lora_folder=self._lora_folder,
            embeddings=self._embeddings,
            given_folders=self._given_folders,
            add_ons=self.loaded.add_ons,
            input_cache=input_cache,
        )

    def _follow_recipe(self, request: Request, run: Run) -> Iterator[Any]:
        """Make a batch at a time under the lock. Between batches, other requests may have their turn."""
        token = object()
        done = 0
        batches = recipe.generate(request, run)
        while done < request.settings.batch_count:
            with self._turn():
                if self._planned_for is not token:
                    self._plan(request)
                    self._planned_for = token
                try:
                    self._is_sampling = True
                    with circular(request.settings.circular_axes):
                        pictures = next(batches)
                except NotFiniteError as error:
                    self._widen(error)
                    batches = recipe.generate(request, run, first=done)
                    continue
                finally:
                    self._is_sampling = False
            for picture in pictures:
                done += 1
                yield picture

    def _run_alone(self, work: Callable[[Run], T]) -> T:
        """Plan the memory of some `work` outside the recipe, and do it."""
        forks.refuse_inherited(self.devices)
        with self._turn():
            self._planned_for = None
            while True:
                plan = self.loaded.planner.plan(lambda: work(Rehearsal()), 0)
                if plan.too_large:
                    raise OutOfMemoryError(shortage(plan, "Use a smaller size, or another device."))
                try:
                    return work(Run())
                except NotFiniteError as error:
                    self._widen(error)

    def _widen(self, error: NotFiniteError) -> None:
        """Move the part that overflowed from F16 to BF16. If it was not in F16, the error stands."""
        if not self.loaded.compiler.widen(error.role):
            raise error
        self._planned_for = None

    def _plan(self, request: Request) -> MemoryPlan:
        self._apply_loras(request.loras)
        return plan_request(self.loaded, request)

    def _apply_loras(self, loras: Sequence[Lora]) -> None:
        if self._is_sampling:
            raise SdrtError("a pipeline cannot take another prompt while it samples; a callback may encode and decode")
        self._planned_for = None
        self.loaded.adapters.apply(loras)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Have the networks to this thread, until the pipeline is closed."""
        with cancel_on(self._closing, f"the pipeline for {self.name} is closed; load the model again"), self._lock:
            raise_if_cancelled()
            for file in self.files:
                file.check_unchanged()
            yield

    def _free(self) -> None:
        with self._lock:
            self._loaded = None
            self._last_inputs = InputCache(0)
            gc.collect()  # of the cycles that hold plans and weights
            for device in self.devices:
                device.release()
        host.trim_heap()

    def _fitted_projection(self, request: Request) -> Callable[[Array], Array]:
        if not self._projection:
            latents = sample_latents(request.passes[0].latent_shape[0])
            pixels = self._run_alone(lambda run: np.nan_to_num(request.model.decode(latents)))
            self._projection = fitted_projection(latents[0], pixels[0])
        return self._projection
