"""Reading the arguments of `generate` into a request."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from sdrt.declarations import checking
from sdrt.declarations.parts import ADD_ON_FILES
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS, Settings
from sdrt.encoders.base import PromptEmbeds, read_spans
from sdrt.errors import SettingError
from sdrt.families.base import Family, can_encode
from sdrt.lora.matching import Lora
from sdrt.pictures.inputs import InputCache, Inputs, Size, read_inputs
from sdrt.pictures.masks import MaskOptions
from sdrt.pictures.reading import read_picture
from sdrt.pictures.references import Reference, listed, read_references
from sdrt.pipeline import arguments, clips, idle, recording
from sdrt.pipeline.add_ons import AddOns
from sdrt.pipeline.caching import check_cache
from sdrt.pipeline.controls import plan_controls, read_control_pictures
from sdrt.pipeline.detailing import Detailing, plan_detailing
from sdrt.pipeline.extras import Extras, choose_extras, preview_method, read_portraits
from sdrt.pipeline.passes import Pass, plan_passes
from sdrt.pipeline.prompting import Prompts, read_prompts
from sdrt.pipeline.request import Request
from sdrt.pipeline.suitability import check_suitable
from sdrt.sampling.noise import Array
from sdrt.text.trigger import split_at_trigger
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.named_files import NamedFile, NamedFiles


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
    given_folders: Mapping[str, Any]  # by argument; those of the model folders are found again without being recorded
    add_ons: AddOns
    input_cache: InputCache
    check_lora: Callable[[NamedFile], None] | None = None  # raises for one that does not fit the model

    def __call__(self, call: Mapping[str, Any]) -> Request:
        """`call` is one of those that `arguments.for_each_prompt` gives."""
        given = checking.check({name: call.get(name) for name in SETTINGS})
        given = self._size_of_latents(call) | given
        key_frames = clips.read_key_frames(self.model, call, given)
        inputs = None if key_frames else self._read_inputs(call, given)
        references = self._read_references(call)
        control_pictures = read_control_pictures(listed(call.get("control_image")))
        proportioned = [key_frames.first] if key_frames else control_pictures
        own_size = inputs.own_size if inputs else self._size_of(references, proportioned, given)
        stated = clips.with_whole_length(self._resolve(given, own_size), self.model)

        has: dict[str, Any] = {"init_img": inputs, "mask": inputs and inputs.mask, "control_image": control_pictures}
        portraits = read_portraits(call, self.add_ons)
        has |= {"refiner": self.refiner, "ip_adapter_image": "ip_adapter_image" in call, "pm_id_images": portraits}
        has |= {kind: self.add_ons.sources.one(kind) for kind in ADD_ON_FILES}
        reasons = idle.reasons(self.model, stated, has)
        settings = idle.cleared(stated, reasons)
        # Even an idle prompt may hold the tags of LoRAs.
        prompts = read_prompts(replace(settings, prompt=stated.prompt), self.lora_folder, self.embeddings)
        further_loras = arguments.given_loras(call.get("loras", []))
        prompts = replace(prompts, loras=prompts.loras + further_loras)
        passes = plan_passes(self.model, self.refiner, settings, prompts, inputs)
        self._check_prompts(passes, prompts, bool(portraits))
        check_cache(self.model, settings)
        check_suitable(self.model, settings)
        controls = plan_controls(control_pictures, settings, self.add_ons)
        extras = choose_extras(call, settings, controls, self.add_ons)
        detailing = self._plan_detailing(call, settings, prompts, extras)

        width, height = inputs.picture.size if inputs and not settings.ad_only else (settings.width, settings.height)
        crop = None
        if references and not inputs and not settings.hires:
            first = references[0]
            if first.unpadded and _wanted_size(given, first.size) == first.size:
                crop = first.unpadded
                width, height = first.size
        recorded = {**self.loaded_with, **recording.settings_arguments(settings, given, self.defaults, reasons)}
        recorded |= {"width": width, "height": height, **self._recorded_files(call, prompts, extras)}
        if settings.ad_only and "strength" not in given:
            del recorded["strength"]  # the model's usual one would replace ADetailer's
        if prompts.loras:
            recorded["prompt"] = stated.prompt + "".join(map(_tag, further_loras))

        notices = idle.notices({**given, "prompt": prompts.prompt.strip()}, reasons)
        notices += idle.changes(given, settings, inputs, (width, height)) + prompts.notices()
        notices += extras.notices(self.add_ons.sources)
        request = Request(
            model=self.model,
            model_name=self.model_name,
            settings=settings,
            passes=passes,
            prompts=prompts,
            embeddings=self.embeddings,
            inputs=inputs,
            references=references,
            key_frames=key_frames,
            crop=crop,
            controls=controls,
            image_prompt=read_picture(call["ip_adapter_image"], "white") if extras.ip_adapter else None,
            portraits=portraits,
            detailing=detailing,
            add_ons=self.add_ons,
            extras=extras,
            preview_method=preview_method(call, self.add_ons.sources),
            prompt_embeds=self._given_embeds(call, "", prompts.prompt),
            negative_prompt_embeds=self._given_embeds(call, "negative_", prompts.negative_prompt),
            latents=_checked_latents(call.get("latents"), passes[0]),
            output_type=_checked_output_type(call.get("output_type", "pil")),
            recorded=recorded,
            notices=notices,
        )
        _ = request.size  # which raises if the upscaler would pass the limit
        return request

    def _size_of_latents(self, call: Mapping[str, Any]) -> dict[str, int]:
        """Starting latents set the default size."""
        if "latents" not in call:
            return {}
        rows, columns = call["latents"].shape[-2:]
        codec = self.model.codec
        size = {"width": columns * codec.reduction, "height": rows * codec.reduction}
        if self.model.makes_video:
            size["video_frames"] = (call["latents"].shape[2] - 1) * codec.time_reduction + 1
        return size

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

        if given.get("ad_only"):  # width and height are then those of each region
            return Inputs(read_picture(init_img, "white"), None, None)

        options = _mask_options(given, has_mask=mask is not None)
        is_masked = mask is not None or any(options.margins)

        def size_for(own_size: Size | None) -> Size:
            settings = self._resolve(given, own_size)
            if is_masked and own_size and _wanted_size(given, own_size) == own_size:
                return own_size  # resizing would change the pixels outside the mask, so the model gets it padded
            return settings.width, settings.height

        sources = [init_img] if mask is None else [init_img, mask]
        read = functools.partial(read_inputs, init_img, mask, options, size_for)
        return self.input_cache.get(sources, (given.get("width"), given.get("height"), options), read)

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

    def _size_of(
        self, references: list[Reference], controls: list[Image.Image], given: Mapping[str, Any]
    ) -> Size | None:
        """A reference sets the default size, and a control picture or a first frame the default proportions."""
        rule = self.model.reference_rule
        if rule and references:
            return references[rule.sets_size].size
        if not controls:
            return None
        width, height = controls[0].size
        scale = math.sqrt(self.defaults["width"] * self.defaults["height"] / (width * height))
        if "width" in given or "height" in given:
            scale = given["width"] / width if "width" in given else given["height"] / height
        multiple = self.model.size_multiple
        width, height = (max(round(side * scale / multiple), 1) * multiple for side in (width, height))
        return width, height

    def _plan_detailing(
        self, call: Mapping[str, Any], settings: Settings, prompts: Prompts, extras: Extras
    ) -> Detailing | None:
        if not extras.ad_model:
            if settings.ad_only:
                raise SettingError("ad_only (--mode adetailer) makes pictures with a detector; give --ad-model")
            return None
        if self.model.makes_video:
            raise SettingError("ADetailer is for pictures; leave --ad-model out of a video")
        detailing = plan_detailing(self.model, settings, call, prompts, self.lora_folder, self.embeddings)
        for each in filter(None, detailing.passes):
            check_cache(self.model, each.settings)
            check_suitable(self.model, each.settings)
            self._check_prompts([each], prompts, needs_trigger=False)
        return detailing

    def _check_prompts(self, passes: list[Pass], prompts: Prompts, needs_trigger: bool) -> None:
        """Raise for a prompt that an encoder or PhotoMaker cannot take, or a LoRA that does not fit."""
        for each in passes:
            for variant in each.variants() if each.model.encoders else []:
                spans = read_spans(variant.prompt, variant, self.embeddings, each.model.encoders)
                read_spans(variant.negative_prompt, variant, self.embeddings, each.model.encoders)
                if needs_trigger:
                    split_at_trigger(spans)
        if self.check_lora:
            for lora in prompts.loras:
                self.check_lora(lora.file)

    def _given_embeds(self, call: Mapping[str, Any], prefix: str, text: str) -> PromptEmbeds | None:
        embeds = arguments.given_embeds(call, prefix, self.model.prompt_widths)
        if embeds and text.strip():
            raise SettingError(f"give either {prefix}prompt or {prefix}prompt_embeds, and not both")
        return embeds

    def _recorded_files(self, call: Mapping[str, Any], prompts: Prompts, extras: Extras) -> dict[str, Any]:
        """Name the add-ons, input pictures and folders that are used, and the arguments that a record cannot hold."""
        recorded = extras.recorded()
        unrecorded = [name for name in recording.UNRECORDED if name in call]
        for name, declared in PICTURES.items():
            sources = listed(call.get(name))
            names = [recording.name_of(source) for source in sources if isinstance(source, str | os.PathLike)]
            if names and len(names) == len(sources):
                recorded[name] = names if declared.repeated else names[0]
            elif sources and (self.model.makes_video or name not in ("init_img", "mask")):  # else strength tells
                unrecorded.append(name)
        folders = self.given_folders
        used = {
            "lora_model_dir": prompts.loras,
            "embd_dir": prompts.embeddings,
            "hires_upscalers_dir": extras.hires_upscaler,
        }
        if call.get("loras"):
            folders = {**folders, "lora_model_dir": prompts.loras[-1].file.path.parent}
        elif self.lora_folder.folders == [Path.cwd()]:
            folders = {**folders, "lora_model_dir": "."}
        recorded |= {name: recording.folder_name(folders[name]) for name in used if used[name] and folders[name]}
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


def _mask_options(given: Mapping[str, Any], has_mask: bool) -> MaskOptions:
    margins = tuple(given.get("outpaint", ()))
    if not has_mask and not any(margins):
        return MaskOptions()
    return MaskOptions(
        invert=given.get("invert_mask", False),
        blur=tuple(given.get("mask_blur", ())),
        margins=margins,
        fill=given.get("masked_content") == "fill",
        padding=given.get("mask_padding", Settings.mask_padding) if given.get("only_masked") else None,
    )
