"""Stable Diffusion 3 Medium, and 3.5 Medium, Large and Large Turbo."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sdrt.codecs.vae import VaeCodec
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow, sd3_files
from sdrt.encoders import clip_files
from sdrt.encoders.base import Encoder, PromptEmbeds
from sdrt.encoders.clip import ClipEncoder, encode_side_by_side
from sdrt.encoders.clip_files import ClipComponent, ClipVocabulary
from sdrt.encoders.t5 import T5_VOCABULARY, T5Component, T5Encoder
from sdrt.errors import SettingError
from sdrt.families.base import Family, register_family
from sdrt.graph.weight import Weight
from sdrt.nets.running import Compile
from sdrt.sampling.denoiser import Denoiser
from sdrt.text.emphasis import Span
from sdrt.weights.checkpoint import Checkpoint, Part

_T5_TOKENS = 256
_CLIPS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}


@dataclass(frozen=True, kw_only=True)
class _ClipL(ClipComponent):
    """Its makers do not project the pooled vector, whatever a single file holds. diffusers' folders say how."""

    def recognise(self, name: str, checkpoint: Checkpoint) -> Part:
        clip = super().recognise(name, checkpoint)
        is_stated = "projection_dim" in checkpoint.part(name).config and "text_projection.weight" in clip.tensors
        if is_stated or "hidden_size" not in clip.config:
            return clip
        width = clip.config["hidden_size"]
        identity = {"text_projection.weight": Weight(np.eye(width), "text_projection.weight")}
        return Part(clip.config | {"projection_dim": width}, clip.tensors | identity)


_CLIP: Mapping[str, Any] = {"unused": clip_files.UNUSED, "normed": False, "projected": True}


@register_family
class Sd3Family(Family):
    name = "sd3"
    components: ClassVar = {
        "transformer": sd3_files.TRANSFORMER,
        "vae": replace(flow.VAE, latent_scale={"scaling_factor": 1.5305, "shift_factor": 0.0609}, space="sd3"),
        "text_encoder": _ClipL(prefixes=["text_encoders.clip_l.transformer."], **_CLIP),
        "text_encoder_2": ClipComponent(
            flag="clip_g", prefixes=["text_encoders.clip_g.transformer."], open_clip=True, **_CLIP
        ),
        "text_encoder_3": T5Component(optional=True),
        "tokenizer": ClipVocabulary(replaceable=False),
        "tokenizer_2": ClipVocabulary(replaceable=False, pad_token="!"),
        "tokenizer_3": T5_VOCABULARY,
        "scheduler": flow.SCHEDULER,
    }

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return flow.recognise(checkpoint, cls.components)

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.codec = VaeCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        self.clips = []
        for part, flag in _CLIPS.items():
            vocabulary = self.configs[part.replace("text_encoder", "tokenizer")]
            self.clips.append(ClipEncoder(flag, self.networks[part], vocabulary, compile))
        t5 = self.networks.get("text_encoder_3")
        self.t5 = T5Encoder(t5, self.configs["tokenizer_3"], compile) if t5 else None
        self.encoders = list[Encoder]([*self.clips, self.t5] if self.t5 else self.clips)
        if not self.t5:  # which it was trained to do without, too
            logging.getLogger("sdrt").warning("it has no T5, so it reads prompts less well; give one with --t5xxl")

        config = self.transformer.config
        self.prompt_widths = [config.text_width, config.pooled_width]
        self.size_multiple = self.codec.reduction * self.transformer.patch
        self.defaults = flow.DEFAULTS | {"steps": 28, "cfg_scale": 4.5, "clip_skip": 2, "scheduler": "sd3"}
        self.stated_defaults = flow.stated_defaults(self.configs["scheduler"])

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        yield from flow.vae_mismatches(self.networks, present)
        if "text_encoder_3" in present:
            yield from flow.text_mismatches(self.networks, self.networks["text_encoder_3"].config.d_model, "t5xxl")
        width = sum(self.networks[part].config.projection_dim for part in _CLIPS)
        needed = self.networks["transformer"].config.pooled_width
        if set(_CLIPS) <= set(present) and width != needed:
            yield f"its pooled text is {width} wide, but its transformer needs {needed}; check --clip_l and --clip_g"

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"guidance"}

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        """CLIP's tokens, widened with zeros, come before T5's."""
        width = self.transformer.config.text_width
        clip_states, pooled = encode_side_by_side(self.clips, spans, settings.clip_skip)
        clip_states = np.pad(clip_states, [(0, 0), (0, 0), (0, width - clip_states.shape[2])])
        t5_states = self.t5.encode(spans, _T5_TOKENS) if self.t5 else np.zeros((1, _T5_TOKENS, width), np.float32)
        return PromptEmbeds(np.concatenate([clip_states, t5_states], 1), np.concatenate(pooled, 1))

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        longest = self.transformer.config.table_side * self.size_multiple
        if max(settings.width, settings.height) > longest:
            raise SettingError(f"this model knows positions for sides of up to {longest} pixels. Ask for less.")
        shift = settings.flow_shift or flow.shift_for(settings, self.size_multiple, self.configs["scheduler"])
        return self.transformer.denoiser([self.transformer.branch(prompt) for prompt in embeddings], shift)
