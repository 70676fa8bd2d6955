"""Stable Diffusion 1 and 2, with their Turbo, LCM and inpainting versions."""

from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from sdrt.codecs.vae import VaeCodec, VaeComponent
from sdrt.declarations.settings import Settings
from sdrt.denoisers import unet, unet_files
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.clip import ClipEncoder
from sdrt.encoders.clip_files import ClipComponent, ClipVocabulary
from sdrt.families.base import Family, register_family
from sdrt.nets.running import Compile
from sdrt.sampling.denoiser import Denoiser
from sdrt.text.emphasis import Span
from sdrt.weights.checkpoint import Checkpoint


@register_family
class Sd1(Family):
    name = "sd1"
    latent_space = "sd"
    components: ClassVar = {
        "unet": unet_files.UNetComponent(),
        "vae": VaeComponent(latent_scale={"scaling_factor": 0.18215}, space="sd"),
        "text_encoder": ClipComponent(prefixes=unet_files.CLIP_PREFIXES),
        "tokenizer": ClipVocabulary(),
        "scheduler": unet_files.SCHEDULER,
        "other": unet_files.OTHER,
    }
    usual_settings: ClassVar = {"steps": 20, "cfg_scale": 7, "clip_skip": 1}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return unet_files.recognise(checkpoint, cls.name, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.unet = unet.UNetDenoiser(self.networks["unet"], self.configs["scheduler"], compile)
        self.clip = ClipEncoder("clip_l", self.networks["text_encoder"], self.configs["tokenizer"], compile)
        self.encoders = [self.clip]
        self.prompt_widths = [self.clip.width]
        self.size_multiple = self.codec.reduction
        self.steering = self.unet.steering
        self.takes_masked_picture = self.unet.takes_masked_picture
        self.defaults = self.unet.defaults(self.codec.reduction) | self.usual_settings
        self.stated_defaults = self.unet.stated_defaults(self.configs["unet"], self.defaults)

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        return unet.mismatches(self.networks, present, {"text_encoder": "clip_l"})

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return self.unet.idle_settings()

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return PromptEmbeds(self.clip.encode(spans, settings.clip_skip).states)

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return self.unet.denoiser(settings, [{"context": prompt.states} for prompt in embeddings])


@register_family
class Sd2(Sd1):
    """The same but for its text encoder, which is OpenCLIP's."""

    name = "sd2"
    components: ClassVar = Sd1.components | {
        "text_encoder": ClipComponent(prefixes=unet_files.CLIP_PREFIXES, open_clip=True, drops_last_layer=True),
        "tokenizer": ClipVocabulary(pad_token="!"),
    }
    usual_settings: ClassVar = Sd1.usual_settings | {"clip_skip": 2}
