"""One prompt's call of `generate`, checked: its settings resolved, its pictures read and its LoRAs found."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdrt.declarations import checking
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS, Settings
from sdrt.encoders.base import PromptEmbeds, read_spans
from sdrt.errors import SettingError
from sdrt.families.base import Family, can_encode
from sdrt.lora.matching import Lora
from sdrt.pictures.inputs import InputCache, Inputs, Size, read_inputs
from sdrt.pictures.references import Box, Reference, listed, read_references
from sdrt.pipeline import arguments, idle, recording
from sdrt.pipeline.caching import check_cache
from sdrt.pipeline.passes import Pass, plan_passes
from sdrt.pipeline.prompting import Prompts, read_prompts
from sdrt.sampling.noise import Array
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.named_files import NamedFile, NamedFiles

_FAINT = 16  # of 255; a mask of zeros and ones is a common slip


@dataclass(frozen=True, kw_only=True)
class Request:
    model: Family
    model_name: str
    settings: Settings
    passes: list[Pass]
    prompts: Prompts
    embeddings: Embeddings  # the textual inversions that prompts may name
    inputs: Inputs | None
    references: list[Reference]
    crop: Box | None  # takes off the padding that a reference was given, from a result of its size
    prompt_embeds: PromptEmbeds | None
    negative_prompt_embeds: PromptEmbeds | None
    latents: Array | None  # the noise that each picture starts from, if it was given
    output_type: str
    recorded: dict[str, Any]  # the arguments that have a bearing on the picture, with names for paths
    notices: list[str]  # for the user, about what is not done quite as it was asked

    @property
    def files(self) -> list[Path]:
        """The LoRAs and textual inversions that it uses."""
        return [file.path for file in self.prompts.files]

    @functools.cached_property
    def batch_size(self) -> int:
        """How many pictures are made at once."""
        if self.settings.cache_mode:  # each picture has its own steps to skip
            return 1
        return min(self.settings.batch_count, *(each.model.batch_limit(each.settings) for each in self.passes))


@dataclass(frozen=True, kw_only=True)
class RequestReader:
    """Reads requests for one model, and raises for all that can be known without running a network."""

    model: Family
    refiner: Family | None
    model_name: str
    loaded_with: Mapping[str, str]
    defaults: Mapping[str, Any]
    lora_folder: NamedFiles
    embeddings: Embeddings
    input_cache: InputCache
    check_lora: Callable[[NamedFile], None] | None = None  # raises for one that does not fit the model

    def __call__(self, call: Mapping[str, Any]) -> Request:
        """`call` is one of those that `arguments.for_each_prompt` gives."""
        given = checking.check({name: call.get(name) for name in SETTINGS})
        given = self._size_of_latents(call) | given
        inputs = self._read_inputs(call, given)
        references = self._read_references(call)
        stated = self._resolve(given, inputs.own_size if inputs else self._size_of(references))

        reasons = idle.reasons(self.model, stated, {"init_img": inputs, "refiner": self.refiner})
        settings = idle.cleared(stated, reasons)
        # Even an idle prompt may hold the tags of LoRAs.
        prompts = read_prompts(replace(settings, prompt=stated.prompt), self.lora_folder, self.embeddings)
        further_loras = arguments.given_loras(call.get("loras", []))
        prompts = replace(prompts, loras=prompts.loras + further_loras)
        passes = plan_passes(self.model, self.refiner, settings, prompts, inputs)
        self._check_prompts(passes, prompts)
        check_cache(self.model, settings)

        width, height = inputs.picture.size if inputs else (settings.width, settings.height)
        crop = None
        if references and not inputs and not settings.hires:
            first = references[0]
            if first.unpadded and _wanted_size(given, first.size) == first.size:
                crop = first.unpadded
                width, height = first.size
        recorded = {**self.loaded_with, **recording.settings_arguments(settings, given, self.defaults, reasons)}
        recorded |= {"width": width, "height": height, **self._recorded_files(call, prompts)}
        if prompts.loras:
            recorded["prompt"] = stated.prompt + "".join(map(_tag, further_loras))

        notices = idle.notices({**given, "prompt": prompts.prompt.strip()}, reasons)
        notices += _size_notices(given, inputs, (width, height)) + _mask_notices(inputs) + prompts.notices()
        return Request(
            model=self.model,
            model_name=self.model_name,
            settings=settings,
            passes=passes,
            prompts=prompts,
            embeddings=self.embeddings,
            inputs=inputs,
            references=references,
            crop=crop,
            prompt_embeds=self._given_embeds(call, "", prompts.prompt),
            negative_prompt_embeds=self._given_embeds(call, "negative_", prompts.negative_prompt),
            latents=_checked_latents(call.get("latents"), passes[0]),
            output_type=_checked_output_type(call.get("output_type", "pil")),
            recorded=recorded,
            notices=notices,
        )

    def _size_of_latents(self, call: Mapping[str, Any]) -> dict[str, int]:
        """Starting latents set the default size."""
        if "latents" not in call:
            return {}
        rows, columns = call["latents"].shape[-2:]
        return {"width": columns * self.model.codec.reduction, "height": rows * self.model.codec.reduction}

    def _resolve(self, given: Mapping[str, Any], own_size: Size | None) -> Settings:
        """Complete the settings. An input picture's own size comes before the model's."""
        if own_size is None:
            return checking.resolve(given, self.defaults, self.model.size_multiple)
        width, height = _wanted_size(given, own_size)
        try:
            sized = {**given, "width": width, "height": height}
            return checking.resolve(sized, self.defaults, self.model.size_multiple)
        except SettingError as error:
            raise SettingError(f"{error}. Give a smaller width and height (-W, -H) than the picture's own.") from None

    def _read_inputs(self, call: Mapping[str, Any], given: Mapping[str, Any]) -> Inputs | None:
        init_img = call.get("init_img")
        mask = call.get("mask")
        if init_img is None and mask is None:
            return None
        if init_img is None:
            raise SettingError("a mask needs a picture to paint on; give one with init_img (-i)")
        if not can_encode(self.model):
            raise SettingError(f"{self.model.name} models take no input picture; leave out init_img (-i)")

        def size_for(own_size: Size) -> Size:
            settings = self._resolve(given, own_size)
            if mask is not None and _wanted_size(given, own_size) == own_size:
                return own_size  # resizing would change the pixels outside the mask, so the model gets it padded
            return settings.width, settings.height

        sources = [init_img] if mask is None else [init_img, mask]
        read = functools.partial(read_inputs, init_img, mask, size_for)
        return self.input_cache.get(sources, (given.get("width"), given.get("height")), read)

    def _read_references(self, call: Mapping[str, Any]) -> list[Reference]:
        sources = listed(call.get("ref_images"))
        rule = self.model.reference_rule
        if not sources:
            return []
        if not rule:
            raise SettingError(
                f"{self.model_name} takes no reference pictures. {self.model.without_references}, "
                "or start from the picture with init_img (-i)."
            )
        if rule.in_prompt and {"prompt_embeds", "negative_prompt_embeds"} & call.keys():
            raise SettingError("this model encodes its prompt together with the references; give the prompt as text")
        return read_references(sources, rule)

    def _size_of(self, references: list[Reference]) -> Size | None:
        rule = self.model.reference_rule
        return references[rule.sets_size].size if rule and references else None

    def _check_prompts(self, passes: list[Pass], prompts: Prompts) -> None:
        """Raise for a prompt that an encoder cannot take, or a LoRA that does not fit."""
        for each in passes:
            for variant in each.variants() if each.model.encoders else []:
                read_spans(variant.prompt, variant, self.embeddings, each.model.encoders)
                read_spans(variant.negative_prompt, variant, self.embeddings, each.model.encoders)
        if self.check_lora:
            for lora in prompts.loras:
                self.check_lora(lora.file)

    def _given_embeds(self, call: Mapping[str, Any], prefix: str, text: str) -> PromptEmbeds | None:
        embeds = arguments.given_embeds(call, prefix, self.model.prompt_widths)
        if embeds and text.strip():
            raise SettingError(f"give either {prefix}prompt or {prefix}prompt_embeds, and not both")
        return embeds

    def _recorded_files(self, call: Mapping[str, Any], prompts: Prompts) -> dict[str, Any]:
        """Name the input pictures, the folders that the prompts use, and the arguments that a record cannot hold."""
        recorded: dict[str, Any] = {}
        unrecorded = [name for name in recording.UNRECORDED if name in call]
        for name, declared in PICTURES.items():
            sources = listed(call.get(name))
            names = [recording.name_of(source) for source in sources if isinstance(source, str | os.PathLike)]
            if names and len(names) == len(sources):
                recorded[name] = names if declared.repeated else names[0]
            elif sources and declared.repeated:
                unrecorded.append(name)
        if prompts.loras:
            folder = prompts.loras[-1].file.path.parent if call.get("loras") else self.lora_folder.folder
            recorded["lora_model_dir"] = recording.folder_name(folder)
        if prompts.embeddings and self.embeddings.files:
            recorded["embd_dir"] = recording.folder_name(self.embeddings.files.folder)
        if unrecorded:
            recorded["unrecorded"] = unrecorded
        return recorded


def _tag(lora: Lora) -> str:
    return f"<lora:{lora.file.name}:{lora.strength!r}>"


def _checked_latents(latents: Array | None, first: Pass) -> Array | None:
    if latents is not None and latents.shape[1:] != first.latent_shape:
        raise SettingError(
            f"a latent for {first.settings.width}x{first.settings.height} has the shape {first.latent_shape}, "
            f"and those given have {latents.shape[1:]}"
        )
    return latents


def _checked_output_type(name: Any) -> str:
    if not isinstance(name, str) or name not in arguments.OUTPUT_TYPES:
        raise SettingError(f"output_type must be one of {', '.join(arguments.OUTPUT_TYPES)}; got {name!r:.80}")
    return name


def _wanted_size(given: Mapping[str, Any], usual: Size) -> Size:
    return given.get("width", usual[0]), given.get("height", usual[1])


def _size_notices(given: Mapping[str, Any], inputs: Inputs | None, size: Size) -> list[str]:
    wanted = _wanted_size(given, inputs.own_size if inputs else size)
    return [
        f"{name} {before} is rounded up to {after}, the next that this model can make"
        for name, before, after in zip(("width", "height"), wanted, size, strict=True)
        if before != after
    ]


def _mask_notices(inputs: Inputs | None) -> list[str]:
    if inputs and inputs.mask and not any(inputs.mask.histogram()[_FAINT:]):
        return ["the mask is black or nearly so, and next to nothing is repainted; make it white where to paint"]
    return []
