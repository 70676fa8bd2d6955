"""Chroma."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow, flux_files
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.t5 import T5_VOCABULARY, T5Component, T5Encoder
from sdrt.families.base import Family, register_family
from sdrt.nets.chroma import Chroma, ChromaConfig
from sdrt.nets.running import Compile
from sdrt.sampling.denoiser import Denoiser
from sdrt.text.emphasis import Span
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import fields_of
from sdrt.weights.layouts import within
from sdrt.weights.names import Tensors, count

_APPROXIMATOR = {
    **{name: name for name in ("in_proj", "out_proj", "layers.#.linear_1", "layers.#.linear_2")},
    **{"layers.#.in_layer": "layers.#.linear_1", "layers.#.out_layer": "layers.#.linear_2"},
    **dict.fromkeys(["norms.#.weight", "norms.#.scale"], "norms.#.weight"),
}
_APPROXIMATOR_KEYS = "approximator_num_channels approximator_hidden_dim"


def _sizes(tensors: Tensors) -> dict[str, Any]:
    width, frequencies = tensors["approximator.in_proj.weight"].shape
    sizes = {"approximator_width": width, "approximator_layers": count(tensors, "approximator.layers")}
    return flux_files.block_sizes(tensors) | sizes | {"frequencies": frequencies, "guided": False}


@register_family
class ChromaFamily(Family):
    name = "chroma"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=Chroma,
            layouts=flux_files.layouts(1, within("distilled_guidance_layer.", "approximator.", _APPROXIMATOR)),
            signatures=[
                {"distilled_guidance_layer.in_proj", "distilled_guidance_layer.out_proj"},
                {"approximator.in_proj"},
            ],
            sizes=_sizes,
            keys=flux_files.keys(f"{fields_of(ChromaConfig)} {_APPROXIMATOR_KEYS}"),
        ),
        "vae": flow.VAE,
        "text_encoder": T5Component(),
        "tokenizer": T5_VOCABULARY,
        "scheduler": flow.SCHEDULER,
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.t5 = T5Encoder(self.networks["text_encoder"], self.configs["tokenizer"], compile)
        self.encoders = [self.t5]
        self.prompt_widths = [self.t5.width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self.defaults = flow.DEFAULTS | {"steps": 35, "cfg_scale": 5}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        yield from flow.vae_mismatches(self.networks, present)
        if "text_encoder" in present:
            yield from flow.text_mismatches(self.networks, self.networks["text_encoder"].config.d_model, "t5xxl")

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        """It was trained to see one token of padding."""
        return PromptEmbeds(self.t5.encode_masked(spans, padding=1))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        shift = flow.shift_for(settings, self.size_multiple, self.configs["scheduler"])
        if settings.flow_shift:
            shift = math.exp(settings.flow_shift)  # as for FLUX
        return self.transformer.denoiser([self.transformer.branch(prompt) for prompt in embeddings], shift)
