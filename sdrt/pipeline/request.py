"""One prompt's call of `generate`, checked: its settings resolved, its pictures read and its files found."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sdrt.declarations.settings import Settings
from sdrt.encoders.base import PromptEmbeds
from sdrt.families.base import Family
from sdrt.lora.matching import Lora
from sdrt.pictures.inputs import Inputs, Size
from sdrt.pictures.masks import Box
from sdrt.pictures.references import Reference
from sdrt.pipeline.add_ons import AddOns
from sdrt.pipeline.clips import KeyFrames
from sdrt.pipeline.controls import ControlPicture
from sdrt.pipeline.detailing import Detailing
from sdrt.pipeline.extras import Extras
from sdrt.pipeline.passes import Pass
from sdrt.pipeline.prompting import Prompts
from sdrt.sampling.noise import Array
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.named_files import NamedFile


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
    key_frames: KeyFrames | None
    crop: Box | None  # takes off the padding that a reference was given, from a result of its size
    controls: list[ControlPicture]
    image_prompt: Image.Image | None  # for the IP-Adapter
    portraits: list[Image.Image]  # for PhotoMaker
    detailing: Detailing | None
    add_ons: AddOns
    extras: Extras  # those of the add-ons that it uses
    preview_method: str  # empty if there are no previews
    prompt_embeds: PromptEmbeds | None
    negative_prompt_embeds: PromptEmbeds | None
    latents: Array | None  # the noise that each picture starts from, if it was given
    output_type: str
    recorded: dict[str, Any]  # the arguments that have a bearing on the picture, with names for paths
    notices: list[str]  # for the user, about what is not done quite as it was asked

    @property
    def files(self) -> list[Path]:
        """The LoRAs, textual inversions and add-ons that it uses."""
        add_ons = [file for path in self.extras.paths for file in self.add_ons.files_of(path)]
        prompts = [self.prompts, *(self.detailing.prompts if self.detailing else ())]
        return [file.path for each in prompts for file in each.files] + add_ons

    @property
    def loras(self) -> list[Lora]:
        """Those that the prompt names, and PhotoMaker's own."""
        if not (path := self.extras.photo_maker):
            return self.prompts.loras
        return [*self.prompts.loras, Lora(NamedFile(path.name, path), 1, 1, self.add_ons.photo_maker().lora_prefix)]

    @functools.cached_property
    def batch_size(self) -> int:
        """How many pictures are made at once."""
        if self.settings.cache_mode:  # each picture has its own steps to skip
            return 1
        return min(self.settings.batch_count, *(each.model.batch_limit(each.settings) for each in self.passes))

    @property
    def size(self) -> Size:
        """The size of its pictures, or a little more if they are cropped. It raises if that is over the limit."""
        last = self.passes[-1].settings
        size = (
            self.inputs.result_size
            if self.inputs and (self.inputs.canvas or last.ad_only)
            else (last.width, last.height)
        )
        path = self.extras.upscale_model
        return self.add_ons.upscaler(path).size_after(size, self.settings.upscale_repeats) if path else size

    @property
    def frames(self) -> int:
        """The length of each of its clips, or 0 if it is for pictures."""
        return self.settings.video_frames if self.model.makes_video else 0

    def still(self, latents: Array) -> Array:
        """Take what a preview shows of a batch: its first picture, or the middle of its first clip."""
        return latents[:1, :, latents.shape[2] // 2] if self.frames else latents[:1]

    def decode(self, latents: Array) -> Array:
        return self._tiny_decode(latents) if self.extras.taesd else self.model.decode(latents)

    def decode_preview(self, latents: Array) -> Array:
        return self._tiny_decode(latents) if self.preview_method == "tae" else self.model.decode(latents)

    def _tiny_decode(self, latents: Array) -> Array:
        return np.asarray(self.add_ons.tiny_decoder()(latents))
