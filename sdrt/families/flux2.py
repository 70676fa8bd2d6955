"""FLUX.2: dev, and klein 4B and 9B, distilled and base."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow, flux_files
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm import CHAT, LlmEncoder
from sdrt.encoders.llm_files import MISTRAL_VOCABULARY, QWEN3_VOCABULARY, LlmComponent
from sdrt.families.base import Family, register_family
from sdrt.nets.flux import Flux
from sdrt.nets.running import Compile
from sdrt.pictures.references import USUAL_AREA, Reference, ReferenceRule, cropped, shrunk
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import constant_shift, dynamic_shift
from sdrt.text.emphasis import Span
from sdrt.weights.catalogue import Match, match_card
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.names import Tensors
from sdrt.weights.parts import with_scheduler_keys

TEMPLATE = CHAT + "<think>\n\n</think>\n\n"
DEV_TEMPLATE = (
    "<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured responses focusing on "
    "object relationships, object\nattribution and actions without speculation.[/SYSTEM_PROMPT][INST]{}[/INST]"
)
_DISTILLED = {"steps": 4, "cfg_scale": 1}
_BASE = {"steps": 50, "cfg_scale": 4}
_WIDTH_9B = 4096
_PADDED_TOKENS = 512
_KV_NAME = re.compile(r"9b[-_. ]kv", re.IGNORECASE)
_CACHES_REFERENCES = "sdrt_caches_references"


def _sizes(tensors: Tensors) -> dict[str, Any]:
    sizes = flux_files.sizes(tensors)
    return sizes | {"version": 2, "axes_dims_rope": [sizes["head_size"] // 4] * 4, "rope_theta": 2000}


_TRANSFORMER = flow.TransformerComponent(
    network=Flux,
    layouts=flux_files.layouts(2),
    signatures=[{"double_stream_modulation_img.lin"}, {"double_stream_modulation_img.linear"}, {"shared_mod.img"}],
    sizes=_sizes,
    keys=flux_files.keys(),
)
_COMPONENTS = {
    "transformer": _TRANSFORMER,
    "vae": flow.FLUX2_VAE,
    "text_encoder": LlmComponent(),
    "scheduler": flow.SCHEDULER,
}


class Flux2(Family):
    """What dev and klein share. Only dev takes guidance as an input."""

    is_guided: ClassVar[bool]
    llm_kind: ClassVar[str]
    template: ClassVar[str]

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        recognised = flow.recognise(checkpoint, cls.components)
        return recognised if recognised and recognised.parts["transformer"].config["guided"] == cls.is_guided else None

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.llm = LlmEncoder(self.networks["text_encoder"], self.configs["tokenizer"], compile, self.template)
        self.encoders = [self.llm]
        self.prompt_widths = [self.transformer.config.text_width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self.reference_rule = ReferenceRule(self._fit_references)
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        return flow.llm_mismatches(self.networks, present, self.llm_kind, depths=3)

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip"} if self.is_guided else {"clip_skip", "guidance"}

    def depths(self, quarter: int) -> list[int]:
        """The states are read after each of the first three quarters of the layers. Some files lack the last."""
        layers = self.networks["text_encoder"].config.layers
        quarter = quarter if layers >= 3 * quarter else layers // 4
        return [quarter, 2 * quarter, 3 * quarter]

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return self.editor(settings, embeddings, [])

    def editor(self, settings: Settings, embeddings: Sequence[PromptEmbeds], references: Sequence[Array]) -> Denoiser:
        guidance = np.array([settings.guidance], np.float32) if self.is_guided else None
        branches = [(self.transformer.embed_text(prompt.states[0], None, guidance),) for prompt in embeddings]
        return self.transformer.denoiser(branches, self._shift(settings), references)

    def _fit_references(self, pictures: Sequence[Image.Image]) -> list[Reference]:
        return [Reference(cropped(shrunk(picture, USUAL_AREA), self.size_multiple)) for picture in pictures]

    def _shift(self, settings: Settings) -> float:
        if settings.flow_shift:
            return math.exp(settings.flow_shift)
        # Its makers fitted mu, the shift's logarithm, at 200 steps and at 10.
        tokens = settings.width * settings.height // self.size_multiple**2
        mu = mu_at_200 = 0.00016927 * tokens + 0.45666666
        if tokens <= 4300:
            mu_at_10 = 8.73809524e-5 * tokens + 1.89833333
            mu = mu_at_10 + (mu_at_200 - mu_at_10) * (settings.steps - 10) / 190
        config = self.configs["scheduler"]
        return constant_shift(config) or dynamic_shift(config, mu)


@register_family
class Flux2Dev(Flux2):
    name = "flux2-dev"
    components: ClassVar = _COMPONENTS | {"tokenizer": MISTRAL_VOCABULARY}
    is_guided = True
    llm_kind = "llama"
    template = DEV_TEMPLATE

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.defaults = flow.DEFAULTS | {"steps": 50, "cfg_scale": 1, "guidance": 4}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return PromptEmbeds(self.llm.encode_left_padded(spans, self.depths(quarter=10), _PADDED_TOKENS))


@register_family
class Klein(Flux2):
    name = "flux2-klein"
    components: ClassVar = _COMPONENTS | {"tokenizer": QWEN3_VOCABULARY}
    is_guided = False
    llm_kind = "qwen3"
    template = TEMPLATE

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        recognised = super().recognise(checkpoint)
        is_kv = checkpoint.index.get("_class_name") == "Flux2KleinKVPipeline" or _KV_NAME.search(checkpoint.name)
        return with_scheduler_keys(recognised, {_CACHES_REFERENCES: True}) if recognised and is_kv else recognised

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        """The base models' indexes leave is_distilled out."""
        if checkpoint.index.get("_class_name") != "Flux2KleinPipeline" or checkpoint.index.get("is_distilled"):
            return None
        size = "9b" if checkpoint.parts["transformer"].config["width"] == _WIDTH_9B else "4b"
        return match_card(f"flux2-klein-base-{size}", "its model_index.json")

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        scheduler = self.configs["scheduler"]
        self.defaults = flow.DEFAULTS | _DISTILLED
        self.stated_defaults = {**self.stated_defaults, **flow.defaults_of_version(scheduler, _DISTILLED, _BASE)}
        if scheduler.get(_CACHES_REFERENCES):
            self.reference_rule = None
            self.without_references = "sdrt lacks the attention that klein's KV version edits with. Use flux2-klein-9b"

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return PromptEmbeds(self.llm.encode(spans, self.depths(quarter=9), _PADDED_TOKENS))
