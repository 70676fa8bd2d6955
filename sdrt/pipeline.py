"""Loading a model, and making pictures with it."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from PIL import Image

from sdrt import families
from sdrt.errors import SdrtError, SettingError
from sdrt.families.base import Compile, Family
from sdrt.generation import encode_source, make_batch
from sdrt.graph.dtypes import F32
from sdrt.locate import open_checkpoint
from sdrt.lora.adapters import Adapters
from sdrt.pictures import metadata
from sdrt.pictures.reading import PictureSource, fitted, read_picture
from sdrt.placement import Compiler, Devices, devices_by_role
from sdrt.settings import Settings, resolve
from sdrt.text.tags import split_lora_tags
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.named_files import Embeddings, find_lora
from sdrt.weights.retype import retyped, storage_type

Progress: TypeAlias = Callable[[int, int], None]
PathLike: TypeAlias = str | os.PathLike[str]

_RECORDED = (
    "vae",
    "clip_l",
    "clip_g",
    "t5xxl",
    "llm",
    "tokenizer",
    "prediction",
    "type",
    "attention",
    "lora_model_dir",
    "embd_dir",
)


def load(
    model: PathLike,
    device: Devices = None,
    *,
    vae: PathLike | None = None,
    clip_l: PathLike | None = None,
    clip_g: PathLike | None = None,
    t5xxl: PathLike | None = None,
    llm: PathLike | None = None,
    tokenizer: PathLike | None = None,
    prediction: str | None = None,
    **options: Any,
) -> "Pipeline":
    """Open a catalogue name, a hub repository, a diffusers folder, or a model file.

    device: one device, or a dict with a device for any of "diffusion", "te" and "vae".
    vae, clip_l, clip_g, t5xxl, llm, tokenizer: files or folders to use in place of the model's own parts.
    prediction: "eps" or "v", for a file that does not say.
    type: store the weights as this, such as "f16" or "q8_0"; "f32" also makes a GPU multiply in F32.
    lora_model_dir, embd_dir: where the LoRAs and embeddings that prompts name are.
    attention, stock, disable, capture: as for `sdrt.jit`.
    """
    devices = devices_by_role(device)  # before any download
    parts = {"vae": vae, "clip_l": clip_l, "clip_g": clip_g, "t5xxl": t5xxl, "llm": llm, "tokenizer": tokenizer}
    pipeline = Pipeline(open_checkpoint(model, parts, prediction), devices, **options)
    given = {"prediction": prediction, **parts, **options}
    pipeline._loaded_with = {"model": str(model), **{key: str(given[key]) for key in _RECORDED if given.get(key)}}
    return pipeline


class Pipeline:
    """A loaded model; `sdrt.load` makes one. Weights reach the device on first use, and stay until `close`."""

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
    ) -> None:
        stored = None if type is None else storage_type(type)
        self._devices, self._loaded_with = devices_by_role(device), {"model": checkpoint.name}
        self._lora_folder = Path(lora_model_dir or ".").expanduser()
        self._embeddings = Embeddings(Path(embd_dir).expanduser() if embd_dir else None)
        family, checkpoint = families.identify(checkpoint)
        if stored:
            checkpoint = checkpoint.map_weights(lambda name, weight: retyped(name, weight, stored))
        with families.blaming(checkpoint):
            model = family(
                checkpoint, self._compiler(Compiler(self._devices, stored is F32, stock, disable, capture, attention))
            )
        self.name, self.family, self.device = checkpoint.name, family.name, self._devices["diffusion"]
        self._defaults = {**model.defaults, **checkpoint.defaults}
        self._parts: tuple[Family, Adapters] | None = model, Adapters(model.networks, model.aliases)
        self._lock = threading.RLock()  # a request's LoRAs must stay on while its networks run

    def generate(self, prompt: str = "", **settings: Any) -> list[Image.Image]:
        """Make `batch_count` pictures. Each has its seed in `info["seed"]`, and `sdrt.save` keeps its settings.

        Settings: negative_prompt, width, height, steps, cfg_scale, seed, batch_count, sampling_method, scheduler,
        clip_skip, guidance, flow_shift, rng and sampler_rng; and init_img, strength and mask, where a picture is a
        path or a PIL image.
        `progress` is called after each step, with the steps done and the steps of all pictures.
        """
        return list(self.stream(prompt, **settings))

    def stream(
        self,
        prompt: str = "",
        *,
        init_img: "PictureSource | None" = None,
        mask: "PictureSource | None" = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> Iterator[Image.Image]:
        """As `generate`, but yields each picture as soon as it is finished."""
        if mask is not None and init_img is None:
            raise SettingError("a mask needs a picture to paint on; give one with init_img (-i)")
        picture = None if init_img is None else read_picture(init_img, "white")
        size = dict(zip(("width", "height"), picture.size, strict=True)) if picture else {}
        resolved = self._resolve({"prompt": prompt, **settings}, size)
        inputs = [picture, None if mask is None else read_picture(mask, "black")]
        pixels, painted = (None if x is None else fitted(x, resolved.width, resolved.height) for x in inputs)

        arguments = {**self._loaded_with, **dataclasses.asdict(resolved)}
        arguments |= {
            key: os.fspath(x) for key, x in (("init_img", init_img), ("mask", mask)) if isinstance(x, str | os.PathLike)
        }
        used = {
            "batch_count": False,
            "strength": picture is not None,
            "clip_skip": resolved.clip_skip > 0,
            "guidance": "guidance" in self._defaults,
            "flow_shift": "flow_shift" in self._defaults and resolved.flow_shift > 0,
        }
        arguments = {name: value for name, value in arguments.items() if used.get(name, True)}

        text, strengths = split_lora_tags(resolved.prompt)
        negative, misplaced = split_lora_tags(resolved.negative_prompt)
        if misplaced:
            raise SettingError(
                "a LoRA changes the whole model, so its tag belongs in the prompt; use a negative strength"
            )
        loras = [(find_lora(name, self._lora_folder), strength) for name, strength in strengths.items()]
        plain = dataclasses.replace(resolved, prompt=text, negative_prompt=negative)
        return self._pictures(
            plain, loras, pixels, None if painted is None else painted.mean(0) > 0, arguments, progress
        )

    def close(self) -> None:
        """Free the weights and the workspace."""
        self._parts = None
        for device in self._devices.values():
            device.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _compiler(self, compiler: Compile) -> Compile:
        """A place for subclasses to listen in."""
        return compiler

    def _open(self, loras: Sequence[tuple[Path, float]] | None = None) -> Family:
        if self._parts is None:
            raise SdrtError(f"the pipeline for {self.name} is closed; load the model again")
        if loras is not None:
            self._parts[1].wear(loras)
        return self._parts[0]

    def _resolve(self, asked: Mapping[str, Any], size: Mapping[str, int]) -> Settings:
        return resolve(asked, {**self._defaults, **size}, self._open().size_multiple)

    def _pictures(
        self,
        settings: Settings,
        loras: Sequence[tuple[Path, float]],
        pixels: Any,
        mask: Any,
        arguments: Mapping[str, Any],
        progress: Progress | None,
    ) -> Iterator[Image.Image]:
        def report(first: int, count: int, done: int, total: int) -> None:
            if progress:
                progress(first * total + done * count, settings.batch_count * total)

        with self._lock:
            model = self._open(loras)
            denoise, source = model.denoiser(settings, self._embeddings), encode_source(model, settings, pixels, mask)
        for first in range(0, settings.batch_count, limit := model.batch_limit(settings)):
            seeds = settings.seeds[first : first + limit]
            with self._lock:
                batch = make_batch(
                    self._open(loras), denoise, settings, source, seeds, functools.partial(report, first, len(seeds))
                )
            for seed, picture in zip(seeds, batch, strict=True):
                metadata.record(picture, self.name, {**arguments, "seed": seed})
                yield picture
