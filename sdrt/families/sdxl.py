"""SDXL (Podell and others, 2023): two text encoders, and the picture's size as a further condition. Its refiner."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from sdrt.codecs.vae import VaeCodec, VaeComponent
from sdrt.declarations.settings import Settings
from sdrt.denoisers import unet, unet_files
from sdrt.encoders import clip_files
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.clip import ClipEncoder, encode_side_by_side
from sdrt.encoders.clip_files import ClipComponent, ClipVocabulary
from sdrt.families.base import Family, register_family
from sdrt.nets.running import Compile
from sdrt.sampling.denoiser import Denoiser
from sdrt.text.emphasis import Span
from sdrt.weights.checkpoint import Checkpoint

_CLIP_L = ClipComponent(
    # Merged files may have what is left of an SD 1 encoder too, so the conditioner's comes first.
    prefixes=("conditioner.embedders.0.transformer.", *unet_files.CLIP_PREFIXES),
    unused=rf"{clip_files.UNUSED}|text_projection\..*|final_layer_norm\.(weight|bias)",
    normed=False,
)
_CLIP_G = ClipComponent(
    flag="clip_g",
    prefixes=(
        *("conditioner.embedders.1.model.", "cond_stage_model.1.transformer.", "cond_stage_model.1.model."),
        *("text_encoders.clip_g.transformer.", "te.1."),
    ),
    unused=clip_files.UNUSED,
    open_clip=True,
    normed=False,
    projected=True,
)
_SHARED_COMPONENTS = {
    "unet": unet_files.UNetComponent(),
    "vae": VaeComponent(latent_scale={"scaling_factor": 0.13025}, space="sdxl"),
    "tokenizer_2": ClipVocabulary(pad_token="!"),
    "scheduler": unet_files.SCHEDULER,
    "other": unet_files.OTHER,
}


@register_family
class Sdxl(Family):
    name = "sdxl"
    latent_space = "sdxl"
    components: ClassVar = _SHARED_COMPONENTS | {
        "text_encoder": _CLIP_L,
        "text_encoder_2": _CLIP_G,
        "tokenizer": ClipVocabulary(),
    }
    clip_flags: ClassVar = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
    zeros_for_empty_negative = True

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return unet_files.recognise(checkpoint, cls.name, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        scheduler = self.configs["scheduler"]
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.unet = unet.UNetDenoiser(self.networks["unet"], scheduler, compile)
        self.clips = []
        for part, flag in self.clip_flags.items():
            vocabulary = self.configs[part.replace("text_encoder", "tokenizer")]
            self.clips.append(ClipEncoder(flag, self.networks[part], vocabulary, compile))
        self.encoders = self.clips
        pooled_width = self.networks["text_encoder_2"].config.projection_dim
        self.prompt_widths = [self.unet.config.cross_attention_dim, pooled_width]
        self.zeros_for_empty_negative = scheduler.get("force_zeros_for_empty_prompt", self.zeros_for_empty_negative)
        self.size_multiple = self.codec.reduction
        self.steering = self.unet.steering
        self.takes_masked_picture = self.unet.takes_masked_picture
        self.defaults = self.unet.defaults(self.codec.reduction) | {"steps": 25, "cfg_scale": 5, "clip_skip": 2}
        self.stated_defaults = self.unet.stated_defaults(self.configs["unet"], self.defaults)

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        yield from unet.mismatches(self.networks, present, self.clip_flags)
        config = self.networks["unet"].config
        sizes_width = len(self.sizes(Settings(), is_negative=False)) * (config.addition_time_embed_dim or 0)
        needed = (config.projection_class_embeddings_input_dim or 0) - sizes_width
        pooled_width = self.networks["text_encoder_2"].config.projection_dim
        if "text_encoder_2" in present and pooled_width != needed:
            yield f"its pooled text is {pooled_width} wide, but its unet needs {needed}; check --clip_g"

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return self.unet.idle_settings()

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        states, pooled = encode_side_by_side(self.clips, spans, settings.clip_skip)
        return PromptEmbeds(states, pooled[-1])

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        conditions = []
        for number, prompt in enumerate(embeddings):
            assert prompt.pooled is not None
            sizes = np.array([self.sizes(settings, is_negative=number > 0)], np.float32)
            conditions.append({"context": prompt.states, "pooled": prompt.pooled, "sizes": sizes})
        return self.unet.denoiser(settings, conditions)

    def sizes(self, settings: Settings, is_negative: bool) -> list[float]:
        """List the original's size, the crop's corner, and the target's size."""
        return [settings.height, settings.width, 0, 0, settings.height, settings.width]


@register_family
class SdxlRefiner(Sdxl):
    """It reads CLIP-G alone, and an aesthetic score in place of the target's size."""

    name = "sdxl-refiner"
    components: ClassVar = _SHARED_COMPONENTS | {
        "text_encoder_2": replace(_CLIP_G, prefixes=("conditioner.embedders.0.model.", *_CLIP_G.prefixes)),
    }
    clip_flags: ClassVar = {"text_encoder_2": "clip_g"}
    zeros_for_empty_negative = False

    def sizes(self, settings: Settings, is_negative: bool) -> list[float]:
        aesthetic_score = 2.5 if is_negative else 6
        return [settings.height, settings.width, 0, 0, aesthetic_score]
