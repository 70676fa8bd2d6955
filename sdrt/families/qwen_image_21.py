"""Qwen-Image 2.1 and its Turbo, which draw and edit, with transparency."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

from PIL import Image

from sdrt.codecs.qwen_vae import QwenVaeComponent
from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm import CHAT
from sdrt.encoders.llm_files import QWEN3_VOCABULARY, LlmComponent
from sdrt.encoders.qwen_vl import QwenVlEncoder
from sdrt.encoders.vision_files import VisionComponent, vision_mismatches
from sdrt.families.base import Family, register_family
from sdrt.nets.qwen_image_21 import QwenImage21, QwenImage21Config, position_after
from sdrt.nets.running import Compile
from sdrt.pictures.arrays import to_pixels
from sdrt.pictures.reading import opaque
from sdrt.pictures.references import USUAL_AREA, Reference, ReferenceRule, scaled_to_area
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Branch, Denoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import shift_by_size, stated_times, terminal_sigma
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys
from sdrt.weights.catalogue import noted_match
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.vetting import Keys

SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
_KEYS = Keys(
    obeyed=f"{fields_of(QwenImage21Config)} in_channels out_channels num_attention_heads context_in_dim mlp_ratio",
    only={"patch_size": (1,), "eps": (1e-6,), "causal_condition": (True,)},
    counted={"num_layers": "layers", "attention_head_dim": "head_size"},
    library=known_keys.DIFFUSERS,
)
_MLP = {"gate_layer": "gate", "proj": "up", "gate_up": "gate up", "out": "down"}
_LAYOUTS = Layouts(
    {"txt_in.text_norm": "txt_norm", "txt_in.in_layer": "txt_up", "txt_in.out_layer": "txt_down"},
    {"modulation.1": "mod", "norm_out.linear": "final_scale", "proj_out": "img_out"},
    within("time_text_embed.timestep_embedder.", "time_in.", {"linear_1": "linear_1", "linear_2": "linear_2"}),
    within("transformer_blocks.#.attn.", "blocks.#.attn.", flow.DIFFUSERS_ATTENTION),
    within("transformer_blocks.#.img_mlp.", "blocks.#.mlp.", _MLP),
)


def _sizes(tensors: Tensors) -> dict[str, Any]:
    width, text_width = tensors["txt_up.weight"].shape
    head_size = len(tensors["blocks.0.attn.q_norm.weight"])
    return {
        "width": width,
        "inner": len(tensors["blocks.0.mlp.up.weight"]),
        "head_size": head_size,
        "layers": count(tensors, "blocks"),
        "text_width": text_width,
        "channels": len(tensors["img_out.weight"]),
        "axes_dims_rope": [head_size * share // 16 for share in (2, 7, 7)],
    }


@register_family
class QwenImage21Family(Family):
    name = "qwen-image-2.1"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=QwenImage21,
            layouts=_LAYOUTS,
            signatures=[{"txt_in.text_norm", "modulation.1"}, {"txt_norm", "txt_up", "mod"}],
            sizes=_sizes,
            keys=_KEYS,
            stored_less_one=r"txt_in\.text_norm\.weight",
        ),
        "vae": QwenVaeComponent(),
        "text_encoder": LlmComponent(sees=True),
        "vision": VisionComponent(),
        "tokenizer": QWEN3_VOCABULARY,
        "scheduler": flow.STRETCHED_SCHEDULER,
    }
    index_keys = ("sample_sigmas",)
    without_references = VisionComponent.remedy

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        tower = self.networks.get("vision")
        self.llm = QwenVlEncoder(
            self.networks["text_encoder"],
            self.configs["tokenizer"],
            compile,
            CHAT,
            SYSTEM,
            weighted=False,  # since the transformer's first layer norms each token's state
            tower=tower,
            label=lambda number: f"{' ' * (number > 1)}<image{number}>",
        )
        self.encoders = [self.llm]
        self.prompt_widths = [self.llm.width]
        self.size_multiple = 2 * self.codec.reduction
        if tower:
            self.reference_rule = ReferenceRule(self._fit_references, sets_size=-1, keeps_alpha=True, in_prompt=True)

        match = noted_match(self.configs["scheduler"])
        published = match.card.parts.get("scheduler", {}) if match else {}
        self._scheduler = flow.scheduler_or(self.configs["scheduler"], flow.QWEN_SCHEDULER | published)
        self._terminal = terminal_sigma(self._scheduler)
        self._times = stated_times(self._scheduler.get("sdrt_sample_sigmas"))
        self.defaults = flow.DEFAULTS | {"steps": 40, "cfg_scale": 1}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])
        if self._times:
            self.stated_defaults |= {"steps": Default(len(self._times), "one for each sigma that it was distilled for")}

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        yield from flow.llm_mismatches(self.networks, present, "qwen3_vl", depths=1)
        yield from vision_mismatches(self.networks, present)

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return self.encode_edit(spans, settings, [])

    def encode_edit(self, spans: Sequence[Span], settings: Settings, references: Sequence[Reference]) -> PromptEmbeds:
        """Read the last states, before the final norm. An empty prompt is a space."""
        spans = spans if any(span.text for span in spans) else [Span(" ")]
        pictures = [to_pixels(opaque(reference.picture, "white")) for reference in references]
        return PromptEmbeds(self.llm.states(spans, [self.networks["text_encoder"].config.layers], pictures))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return self.editor(settings, embeddings, [])

    def editor(self, settings: Settings, embeddings: Sequence[PromptEmbeds], references: Sequence[Array]) -> Denoiser:
        branches = [self._branch(prompt.states[0], references) for prompt in embeddings]
        shift = settings.flow_shift or shift_by_size(self._scheduler, math.prod(self.latent_shape(settings)[1:]))
        return self.transformer.denoiser(branches, shift, terminal=self._terminal, times=self._times)

    def _branch(self, states: Array, references: Sequence[Array]) -> Branch:
        """Put each reference's latent in place of the states that stand for it, and compute that prefix."""
        slots = self.llm.slots([(latent.shape[1] // 2, latent.shape[2] // 2) for latent in references])
        inputs = []
        start = 0
        for slot, latent in zip(slots, references, strict=True):
            inputs += [states[start : slot.start], latent]
            start = slot.stop
        inputs.append(states[start:])
        pieces = [each.shape[1:] if each.ndim == 3 else each.shape[:1] for each in inputs]
        return self.transformer.embed_text(*inputs), position_after(pieces)

    def _fit_references(self, pictures: Sequence[Image.Image]) -> list[Reference]:
        return [Reference(scaled_to_area(picture, USUAL_AREA, self.size_multiple)) for picture in pictures]
