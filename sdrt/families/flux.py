"""FLUX.1, dev and schnell."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders import files as encoder_files
from sdrt.encoders.clip import PromptEncoder
from sdrt.encoders.llm import T5Encoder
from sdrt.errors import ModelError
from sdrt.families import flux_files, parts
from sdrt.families.flow import FlowFamily
from sdrt.graph.module import Module
from sdrt.nets.clip import Clip
from sdrt.nets.flux import Flux
from sdrt.nets.running import Compile
from sdrt.nets.t5 import T5
from sdrt.sampling.defaults import Default
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import constant_shift, dynamic_shift, mu_by_size
from sdrt.text.emphasis import Span
from sdrt.weights import known_keys, names
from sdrt.weights.checkpoint import Checkpoint, Part

_DEV_TOKENS = 512
_SCHNELL_TOKENS = 256


class Flux1(FlowFamily):
    name = "flux1"
    transformer_type, layouts, encoder = Flux, flux_files.layouts(1), "text_encoder_2"
    flags: ClassVar = {"vae": "vae", "text_encoder": "clip_l", "text_encoder_2": "t5xxl"}
    prefixes: ClassVar = {
        part: (f"text_encoders.{flag}.transformer.",) for part, flag in flags.items() if part != "vae"
    }
    signatures: ClassVar = [
        {"double_blocks.0.img_mod.lin", "vector_in.in_layer"},
        {"single_transformer_blocks.0.proj_mlp", "time_text_embed.text_embedder.linear_1"},
        {"double_blocks.0.img.mod"},
    ]
    ignored = parts.ignoring(
        vae=parts.VAE_EXTRAS,
        text_encoder=rf"{parts.CLIP_EXTRAS}|text_projection\..*",
        text_encoder_2=encoder_files.T5_EXTRAS,
    )
    config_keys: ClassVar = {
        "transformer": known_keys.FLUX,
        "vae": known_keys.VAE,
        "text_encoder": known_keys.CLIP,
        "text_encoder_2": known_keys.T5,
        "scheduler": known_keys.FLOW_SCHEDULER,
    }
    vocabulary_source = "google/flan-t5-small", "tokenizer.json"  # every T5 has the same

    @classmethod
    def sizes(cls, tensors: names.Tensors) -> dict[str, Any]:
        found, taken = flux_files.sizes(tensors), tensors["img_in.weight"].shape[1]
        if taken != found["channels"]:
            raise ModelError(f"it takes {taken} channels, as FLUX.1 Fill, Canny and Depth do, which sdrt does not run")
        axes = [found["head_size"] * share // 16 for share in (2, 7, 7)]
        return found | {"pooled_width": tensors["vector_in.linear_1.weight"].shape[1], "axes_dims_rope": axes}

    @classmethod
    def encoder_parts(cls, found: Mapping[str, Part]) -> dict[str, Part]:
        return {
            "text_encoder": parts.clip_part(found.get("text_encoder")),
            "tokenizer": parts.clip_tokenizer(found.get("tokenizer"), None),
            "text_encoder_2": encoder_files.t5_part(found.get("text_encoder_2", Part())),
        }

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        clip, t5 = (checkpoint.parts[name].config for name in ("text_encoder", "text_encoder_2"))
        return {**super().build(checkpoint), "text_encoder": Clip(clip), "text_encoder_2": T5(t5)}

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self._encode_clip = PromptEncoder("clip_l", self.clip, checkpoint.parts["tokenizer"].config, compile)
        self._encode_t5 = T5Encoder(self.t5, self.vocabulary, compile)
        self.encoders = [self._encode_clip, self._encode_t5]
        self.defaults |= {"cfg_scale": 1}
        if self.transformer.config.guided:
            self._t5_tokens = _DEV_TOKENS
            source = "since it takes guidance, as dev does"
            self.stated_defaults |= {"steps": Default(28, source), "guidance": Default(3.5, source)}
        else:
            self._t5_tokens = _SCHNELL_TOKENS
            source = "since it takes no guidance, like schnell"
            self.stated_defaults |= {"steps": Default(4, source), "t5_tokens": Default(_SCHNELL_TOKENS, source)}

    @property
    def clip(self) -> Clip:
        return cast(Clip, self.networks["text_encoder"])

    @property
    def t5(self) -> T5:
        return cast(T5, self.networks["text_encoder_2"])

    def mismatches(self) -> Iterator[str]:
        yield from super().mismatches()
        yield from self.text_mismatches(self.t5.config.d_model)
        width, needed = self.clip.config.hidden_size, self.transformer.config.pooled_width
        if "text_encoder" in self.present and width != needed:
            yield f"its pooled text is {width} wide, but its transformer needs {needed}; check --clip_l"

    def aliases(self, part: str, paths: Collection[str]) -> dict[str, list[str]]:
        if part == "text_encoder":
            return {f"text_model.{path}": [path] for path in paths}
        return encoder_files.T5_LAYOUTS.aliases(paths) if part == "text_encoder_2" else super().aliases(part, paths)

    def conditions(self, spans: list[Span], settings: Settings) -> tuple[Array, ...]:
        pooled = self._encode_clip.pooled(spans)
        return self._encode_t5(spans, self._t5_tokens), pooled, np.array([settings.guidance], np.float32)

    def shift(self, settings: Settings, tokens: int) -> float:
        """As in stable-diffusion.cpp, FLUX's setting is the shift's logarithm."""
        config = self.scheduler_config
        if settings.flow_shift:
            return math.exp(settings.flow_shift)
        if config.get("use_dynamic_shifting") or (self.transformer.config.guided and not constant_shift(config)):
            return dynamic_shift(config, mu_by_size(config, tokens))
        return constant_shift(config) or 1
