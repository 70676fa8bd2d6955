"""One call of `generate`, checked: its settings resolved, its pictures read and its LoRAs found."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sdrt.declarations.settings import PICTURES, Settings, check, resolve
from sdrt.errors import SettingError
from sdrt.families.base import Family
from sdrt.pictures.inputs import InputCache, Inputs, Size, read_inputs
from sdrt.pipeline import idle, recording
from sdrt.pipeline.prompting import Prompts, read_prompts
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.named_files import NamedFile, NamedFiles

_FAINT = 16  # of 255; a mask of zeros and ones is a common slip


@dataclass(frozen=True)
class Request:
    settings: Settings
    prompts: Prompts  # their LoRAs, and their text at each step
    inputs: Inputs | None
    recorded: dict[str, Any]  # the arguments that have a bearing on the picture, with names for paths
    notices: list[str]  # for the user, about what is not done quite as it was asked

    @property
    def files(self) -> list[Path]:
        """The LoRAs and embeddings that the prompts use."""
        return [file.path for file in self.prompts.files]


@dataclass(frozen=True)
class RequestReader:
    """Reads requests for one model, and raises for all that can be known without running a network."""

    model: Family
    defaults: Mapping[str, Any]
    lora_folder: NamedFiles
    embeddings: Embeddings
    input_cache: InputCache
    check_lora: Callable[[NamedFile], None] | None = None  # raises for one that does not fit the model

    def __call__(self, asked: Mapping[str, Any]) -> Request:
        """`asked` has settings, and may have `init_img` and `mask`."""
        given = check({name: value for name, value in asked.items() if name not in PICTURES})
        inputs = self._inputs(asked, given)
        settings = self._resolved(given, inputs.own_size if inputs else None)
        reasons = idle.reasons(self.model, settings, has_picture=inputs is not None)
        running = idle.cleared(settings, reasons)
        # Even an idle prompt may hold the tags of LoRAs.
        prompts = read_prompts(dataclasses.replace(running, prompt=settings.prompt), self.lora_folder, self.embeddings)
        variants = prompts.variants(running)
        for variant in variants:
            self.model.check(variant, self.embeddings)
        if self.check_lora:
            for lora in prompts.loras:
                self.check_lora(lora.file)

        size = inputs.picture.size if inputs else (settings.width, settings.height)
        recorded = self._recorded_settings(running, given, reasons)
        recorded |= {"width": size[0], "height": size[1], **self._recorded_files(asked, prompts)}
        if prompts.loras:
            recorded["prompt"] = settings.prompt

        notices = idle.notices({**given, "prompt": variants[0].prompt.strip()}, reasons)
        notices += _rounding_notices(given, inputs, size)
        if inputs and inputs.mask and not any(inputs.mask.histogram()[_FAINT:]):
            notices.append(
                "the mask is black or nearly so, and next to nothing is repainted; make it white where to paint"
            )
        return Request(running, prompts, inputs, recorded, notices)

    def _resolved(self, given: Mapping[str, Any], own_size: Size | None) -> Settings:
        """An input picture's own size comes before the model's."""
        if own_size is None:
            return resolve(given, self.defaults, self.model.size_multiple)
        width, height = _wanted_size(given, own_size)
        try:
            return resolve({**given, "width": width, "height": height}, self.defaults, self.model.size_multiple)
        except SettingError as error:
            raise SettingError(f"{error}. Give a smaller width and height (-W, -H) than the picture's own.") from None

    def _inputs(self, asked: Mapping[str, Any], given: Mapping[str, Any]) -> Inputs | None:
        init_img = asked.get("init_img")
        mask = asked.get("mask")
        if init_img is None and mask is None:
            return None
        if init_img is None:
            raise SettingError("a mask needs a picture to paint on; give one with init_img (-i)")
        if type(self.model).encode is Family.encode:
            raise SettingError(f"{self.model.name} models take no input picture; leave out init_img (-i)")

        def size_for(own_size: Size) -> Size:
            settings = self._resolved(given, own_size)
            if mask is not None and _wanted_size(given, own_size) == own_size:
                return own_size  # resizing would change the pixels outside the mask, so the model gets it padded
            return settings.width, settings.height

        sources = [init_img] if mask is None else [init_img, mask]
        read = functools.partial(read_inputs, init_img, mask, size_for)
        return self.input_cache.get(sources, (given.get("width"), given.get("height")), read)

    def _recorded_settings(
        self, settings: Settings, given: Mapping[str, Any], reasons: Mapping[str, str]
    ) -> dict[str, Any]:
        """Those that have a bearing on the picture. A record always has both prompts, if only as empty ones."""
        left_out = {"batch_count", *reasons} - {"prompt", "negative_prompt"}
        if settings.prompt_syntax == self.defaults.get("prompt_syntax", Settings.prompt_syntax):
            left_out.add("prompt_syntax")
        if "guidance" not in self.defaults and "guidance" not in given:
            left_out.add("guidance")
        left_out |= {name for name in ("clip_skip", "flow_shift") if getattr(settings, name) <= 0}  # the model's own
        return {name: value for name, value in vars(settings).items() if name not in left_out}

    def _recorded_files(self, asked: Mapping[str, Any], prompts: Prompts) -> dict[str, str]:
        """The names of the input pictures, and of the folders that the prompts use."""
        names = {
            key: recording.name_of(asked[key]) for key in PICTURES if isinstance(asked.get(key), str | os.PathLike)
        }
        if prompts.loras:
            names["lora_model_dir"] = recording.folder_name(self.lora_folder.folder)
        if prompts.embeddings and self.embeddings.files:
            names["embd_dir"] = recording.folder_name(self.embeddings.files.folder)
        return names


def _wanted_size(given: Mapping[str, Any], usual: Size) -> Size:
    return given.get("width", usual[0]), given.get("height", usual[1])


def _rounding_notices(given: Mapping[str, Any], inputs: Inputs | None, size: Size) -> list[str]:
    wanted = _wanted_size(given, inputs.own_size if inputs else size)
    return [
        f"{name} {before} is rounded up to {after}, the next that this model can make"
        for name, before, after in zip(("width", "height"), wanted, size, strict=True)
        if before != after
    ]
