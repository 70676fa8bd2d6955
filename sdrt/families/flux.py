"""FLUX.1, dev and schnell; Kontext, which edits; and Fill, which inpaints."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow, flux_files
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.clip import ClipEncoder
from sdrt.encoders.clip_files import ClipComponent, ClipVocabulary
from sdrt.encoders.t5 import T5_VOCABULARY, T5Component, T5Encoder
from sdrt.errors import ModelError
from sdrt.families.base import Family, register_family
from sdrt.nets.flux import Flux
from sdrt.nets.running import Compile
from sdrt.pictures.references import Reference, ReferenceRule, resized
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import constant_shift, dynamic_shift, mu_by_size
from sdrt.text.emphasis import Span
from sdrt.weights.catalogue import Match, match_card, noted_match
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.names import Tensors

_DEV_TOKENS = 512
_SCHNELL_TOKENS = 256
_FILL_MASK_CHANNELS = 16 * 16  # one for each pixel of a token
_KONTEXT = "flux1-kontext-dev"
# The sizes that Kontext was trained on, each also turned on its side.
_KONTEXT_WIDTHS = (672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568)
KONTEXT_SIZES = list(zip(_KONTEXT_WIDTHS, reversed(_KONTEXT_WIDTHS), strict=True))


def _sizes(tensors: Tensors) -> dict[str, Any]:
    sizes = flux_files.sizes(tensors)
    input_channels = tensors["img_in.weight"].shape[1]
    if input_channels == 2 * sizes["channels"] + _FILL_MASK_CHANNELS:
        sizes["extra_channels"] = input_channels - sizes["channels"]
    elif input_channels != sizes["channels"]:
        raise ModelError(f"it takes {input_channels} channels, as FLUX.1 Canny and Depth do, which sdrt does not run")
    sizes["pooled_width"] = tensors["vector_in.linear_1.weight"].shape[1]
    return sizes


def _fit_for_kontext(pictures: Sequence[Image.Image]) -> list[Reference]:
    """Resize each to the size whose shape is nearest to its own."""
    fitted = []
    for picture in pictures:
        shape = picture.width / picture.height
        _, size = min((abs(shape - width / height), (width, height)) for width, height in KONTEXT_SIZES)
        fitted.append(Reference(resized(picture, size)))
    return fitted


@register_family
class Flux1(Family):
    name = "flux1"
    without_references = f"Use {_KONTEXT}, whose single file must have 'kontext' in its name"
    components: ClassVar = {
        "transformer": flow.TransformerComponent(
            network=Flux,
            layouts=flux_files.layouts(1),
            signatures=[
                {"double_blocks.0.img_mod.lin", "vector_in.in_layer"},
                {"single_transformer_blocks.0.proj_mlp", "time_text_embed.text_embedder.linear_1"},
                {"double_blocks.0.img.mod"},
            ],
            sizes=_sizes,
            keys=flux_files.keys(),
        ),
        "vae": flow.VAE,
        "text_encoder": ClipComponent(prefixes=["text_encoders.clip_l.transformer."]),
        "text_encoder_2": T5Component(),
        "tokenizer": ClipVocabulary(replaceable=False),
        "tokenizer_2": T5_VOCABULARY,
        "scheduler": flow.SCHEDULER,
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        is_kontext = "Kontext" in str(checkpoint.index.get("_class_name"))
        return match_card(_KONTEXT, "its model_index.json") if is_kontext else None

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.clip = ClipEncoder("clip_l", self.networks["text_encoder"], self.configs["tokenizer"], compile)
        self.t5 = T5Encoder(self.networks["text_encoder_2"], self.configs["tokenizer_2"], compile)
        self.encoders = [self.clip, self.t5]
        self.prompt_widths = [self.t5.width, self.clip.width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self.defaults = flow.DEFAULTS | {"cfg_scale": 1}

        self._is_dev = self.transformer.config.guided
        self.takes_masked_picture = self.transformer.config.extra_channels > 0
        match = noted_match(self.configs["scheduler"])
        by_version = {}
        if self.takes_masked_picture:
            source = "since it takes a mask, as Fill does"
            by_version = {"steps": Default(50, source), "guidance": Default(30, source), "strength": Default(1, source)}
        elif match and match.card.name == _KONTEXT:  # its shapes are dev's, so its card has its defaults
            self.reference_rule = ReferenceRule(_fit_for_kontext)
        elif self._is_dev:
            source = "since it takes guidance, as dev does"
            by_version = {"steps": Default(28, source), "guidance": Default(3.5, source)}
        else:
            source = "since it takes no guidance, like schnell"
            by_version = {"steps": Default(4, source), "t5_tokens": Default(_SCHNELL_TOKENS, source)}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"]) | by_version

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        yield from flow.vae_mismatches(self.networks, present)
        if "text_encoder_2" in present:
            yield from flow.text_mismatches(self.networks, self.networks["text_encoder_2"].config.d_model, "t5xxl")
        width = self.networks["text_encoder"].config.hidden_size
        needed = self.networks["transformer"].config.pooled_width
        if "text_encoder" in present and width != needed:
            yield f"its pooled text is {width} wide, but its transformer needs {needed}; check --clip_l"

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip"} if self._is_dev else {"clip_skip", "guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        pooled = self.clip.pooled(spans)
        states = self.t5.encode(spans, _DEV_TOKENS if self._is_dev else _SCHNELL_TOKENS)
        return PromptEmbeds(states, pooled)

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return self.editor(settings, embeddings, [])

    def editor(self, settings: Settings, embeddings: Sequence[PromptEmbeds], references: Sequence[Array]) -> Denoiser:
        guidance = np.array([settings.guidance], np.float32)
        branches = [self.transformer.branch(prompt, guidance) for prompt in embeddings]
        return self.transformer.denoiser(branches, self._shift(settings), references)

    def inpainting_channels(self, painted: Array, masked_latents: Array) -> Array:
        """Fill takes the mask whole, with the pixels of each latent cell as channels."""
        batch, _, rows, columns = masked_latents.shape
        side = self.codec.reduction
        cells = painted.reshape(rows, side, columns, side).transpose(1, 3, 0, 2)
        masks = cells.reshape(1, -1, rows, columns).repeat(batch, 0)
        return np.concatenate([masked_latents, masks], 1)

    def _shift(self, settings: Settings) -> float:
        if settings.flow_shift:
            return math.exp(settings.flow_shift)  # as in stable-diffusion.cpp, FLUX's setting is the logarithm
        config = self.configs["scheduler"]
        if config.get("use_dynamic_shifting") or (self._is_dev and not constant_shift(config)):
            tokens = settings.width * settings.height // self.size_multiple**2
            return dynamic_shift(config, mu_by_size(config, tokens))
        return constant_shift(config) or 1
