"""Qwen-Image, and its Edit versions 2509 and 2511."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from sdrt.codecs.qwen_vae import QwenVaeComponent
from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow, flux_files
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.llm_files import QWEN3_VOCABULARY, LlmComponent
from sdrt.encoders.qwen_vl import AFTER_PREAMBLE, DESCRIBE_IMAGE, QwenVlEncoder
from sdrt.encoders.vision_files import VisionComponent, vision_mismatches
from sdrt.families.base import Family, register_family
from sdrt.nets.qwen_image import QwenImage, QwenImageConfig
from sdrt.nets.running import Compile
from sdrt.pictures.arrays import to_pixels
from sdrt.pictures.references import USUAL_AREA, Reference, ReferenceRule, scaled_to_area
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import terminal_sigma
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys
from sdrt.weights.catalogue import Match, match_card, noted_match
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.known_keys import OFF, fields_of
from sdrt.weights.layouts import Layouts, within
from sdrt.weights.names import Tensors, count
from sdrt.weights.vetting import Keys

EDIT_PREAMBLE = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n"
)
SEEN_AREA = 384 * 384  # of a reference, for the vision tower
_REFERENCE_MULTIPLE = 32
_EDIT_2509 = "qwen-image-edit-2509"
_EDIT_2511 = "qwen-image-edit-2511"
_TIME_ZERO_MARK = "__index_timestep_zero__"  # an empty tensor in some files of 2511
_KEYS = Keys(
    obeyed=f"{fields_of(QwenImageConfig)} in_channels out_channels num_attention_heads joint_attention_dim",
    harmless="pooled_projection_dim",
    only={"patch_size": (2,), **dict.fromkeys(["guidance_embeds", "use_additional_t_cond", "use_layer3d_rope"], OFF)},
    counted={"num_layers": "layers", "attention_head_dim": "head_size"},
    library=known_keys.DIFFUSERS,
)
_MLP = {"net.0.proj": "mlp.up", "net.2": "mlp.down"}
_IMAGE = {"img_mod.1": "mod", "attn.to_out.0": "attn.out", **flux_files.DIFFUSERS_IMAGE_ATTENTION}
_TEXT = {"txt_mod.1": "mod", "attn.to_add_out": "attn.out", **flux_files.DIFFUSERS_TEXT_ATTENTION}
_LAYOUTS = Layouts(
    {"norm_out.linear": "final_scale final_shift", "proj_out": "img_out"},
    within("time_text_embed.timestep_embedder.", "time_in.", {"linear_1": "linear_1", "linear_2": "linear_2"}),
    within("transformer_blocks.#.", "blocks.#.img.", _IMAGE | within("img_mlp.", "", _MLP)),
    within("transformer_blocks.#.", "blocks.#.txt.", _TEXT | within("txt_mlp.", "", _MLP)),
)


def _sizes(tensors: Tensors) -> dict[str, Any]:
    width, text_width = tensors["txt_in.weight"].shape
    head_size = len(tensors["blocks.0.img.attn.q_norm.weight"])
    return {
        "width": width,
        "inner": len(tensors["blocks.0.img.mlp.up.weight"]),
        "head_size": head_size,
        "layers": count(tensors, "blocks"),
        "text_width": text_width,
        "channels": len(tensors["img_out.weight"]),
        "zero_cond_t": _TIME_ZERO_MARK in tensors,
        "axes_dims_rope": [head_size * share // 16 for share in (2, 7, 7)],
    }


def _rescaled(guided: Array, positive: Array) -> Array:
    """Give each token of the guided velocity the length that it has in the prompt's."""

    def lengths(velocity: Array) -> Array:
        *batch, channels, height, width = velocity.shape
        tokens = velocity.reshape(*batch, channels, height // 2, 2, width // 2, 2)
        return np.sqrt(np.square(tokens).sum((-5, -3, -1)))

    ratios = lengths(positive) / lengths(guided).clip(1e-20)
    return guided * ratios.repeat(2, -1).repeat(2, -2)[..., None, :, :]


@register_family
class QwenImageFamily(Family):
    name = "qwen-image"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=QwenImage,
            layouts=_LAYOUTS,
            signatures=[{"txt_norm", "transformer_blocks.0.img_mod.1"}, {"txt_norm", "blocks.0.img.mod"}],
            sizes=_sizes,
            keys=_KEYS,
            unused=_TIME_ZERO_MARK,
        ),
        "vae": QwenVaeComponent(),
        "text_encoder": LlmComponent(normed=True),
        "vision": VisionComponent(),
        "tokenizer": QWEN3_VOCABULARY,
        "scheduler": flow.STRETCHED_SCHEDULER,
    }
    without_references = f"Use {_EDIT_2511} or 2509, whose single file must have 'edit' and that number in its name"

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        if checkpoint.parts["transformer"].config["zero_cond_t"]:
            return match_card(_EDIT_2511, "its references' time")
        is_edit = checkpoint.index.get("_class_name") == "QwenImageEditPlusPipeline"
        return match_card(_EDIT_2509, "its model_index.json") if is_edit else None

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        match = noted_match(self.configs["scheduler"])
        card = match and match.card.name
        edits = card in (_EDIT_2509, _EDIT_2511)
        self._tower = self.networks.get("vision") if edits else None
        if self._tower:
            self.reference_rule = ReferenceRule(self._fit_references, sets_size=-1, in_prompt=True)
        elif edits:
            self.without_references = VisionComponent.remedy

        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.references_at_time_zero = self.transformer.config.zero_cond_t or card == _EDIT_2511
        self.llm = QwenVlEncoder(
            self.networks["text_encoder"],
            self.configs["tokenizer"],
            compile,
            AFTER_PREAMBLE,
            EDIT_PREAMBLE if edits else DESCRIBE_IMAGE,
            weighted=False,  # since the transformer's first layer norms each token's state
            tower=self._tower,
            label=lambda number: f"Picture {number}: ",
        )
        self.encoders = [self.llm]
        self.prompt_widths = [self.llm.width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self._scheduler = flow.scheduler_or(self.configs["scheduler"], flow.QWEN_SCHEDULER)
        self._terminal = terminal_sigma(self._scheduler)
        self.defaults = flow.DEFAULTS | {"steps": 50, "cfg_scale": 4}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        yield from flow.llm_mismatches(self.networks, present, "qwen2_5_vl", depths=1)
        yield from vision_mismatches(self.networks, present)

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        return self.encode_edit(spans, settings, [])

    def encode_edit(self, spans: Sequence[Span], settings: Settings, references: Sequence[Reference]) -> PromptEmbeds:
        pictures = [to_pixels(reference.seen) for reference in references if reference.seen]
        return PromptEmbeds(self.llm.states(spans, [self.networks["text_encoder"].config.layers], pictures))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return self.editor(settings, embeddings, [])

    def editor(self, settings: Settings, embeddings: Sequence[PromptEmbeds], references: Sequence[Array]) -> Denoiser:
        at_time_zero = self.references_at_time_zero
        branches = [(self.transformer.embed_text(each.states[0], references, at_time_zero),) for each in embeddings]
        shift = settings.flow_shift or flow.shift_for(settings, self.size_multiple, self._scheduler, {})
        return replace(self.transformer.denoiser(branches, shift, terminal=self._terminal), rescale=_rescaled)

    def _fit_references(self, pictures: Sequence[Image.Image]) -> list[Reference]:
        """The tower gets a small copy, which is resized once more to whole tokens."""
        assert self._tower
        side = self._tower.config.token_side
        references = []
        for picture in pictures:
            small = scaled_to_area(picture, SEEN_AREA, _REFERENCE_MULTIPLE)
            width, height = (round(length / side) * side for length in small.size)
            seen = small.resize((width, height), Image.Resampling.BICUBIC)
            references.append(Reference(scaled_to_area(picture, USUAL_AREA, _REFERENCE_MULTIPLE), seen=seen))
        return references
