"""Wan 2.1 and 2.2, which make video from text, and some of them from a first and a last frame."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from sdrt.codecs.wan_vae import WanCodec, WanVaeComponent
from sdrt.declarations.settings import Settings
from sdrt.denoisers import flow, wan_files
from sdrt.encoders.base import PromptEmbeds
from sdrt.encoders.umt5 import UMT5_VOCABULARY, Umt5Component, Umt5Encoder
from sdrt.errors import ModelError, SettingError
from sdrt.families.base import Family, register_family
from sdrt.lora.matching import HIGH_NOISE_NAME, HIGH_NOISE_PART
from sdrt.nets.running import Compile
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Denoiser, Kept
from sdrt.sampling.levels import WholeTimestepLevels
from sdrt.sampling.noise import Array
from sdrt.sampling.shifts import constant_shift
from sdrt.text.emphasis import Span
from sdrt.weights.catalogue import Match, match_card, noted_match
from sdrt.weights.checkpoint import Checkpoint

_TEXT_TOKENS = 512  # to which the states are padded with zeros
_MAX_VALUES = 2**31 - 1  # of the tokens, which GPU kernels index in 32 bits
_EXPERTS_SETTINGS = ("high_noise_steps", "high_noise_cfg_scale", "moe_boundary")


@register_family
class WanFamily(Family):
    name = "wan"
    components: ClassVar = {
        "transformer": wan_files.TRANSFORMER,  # of two experts, that for low noise
        HIGH_NOISE_PART: wan_files.HIGH_NOISE_TRANSFORMER,
        "vae": WanVaeComponent(),
        "text_encoder": Umt5Component(),
        "tokenizer": UMT5_VOCABULARY,
        "scheduler": wan_files.SCHEDULER,
    }
    index_keys = ("boundary_ratio", "expand_timesteps", "transformer_2", "image_processor")
    without_references = "Use a picture model that edits, such as flux2-klein-4b"

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        parts = dict(checkpoint.parts)
        if "transformer" in parts and (low_noise := parts.pop("transformer_2", None)):  # diffusers names them by turn
            parts |= {HIGH_NOISE_PART: parts["transformer"], "transformer": low_noise}
        return flow.recognise(replace(checkpoint, parts=parts), cls.components)

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        config = checkpoint.parts["transformer"].config
        if config["extra_channels"]:
            return match_card("wan2.2-i2v-a14b", "its channels")
        if checkpoint.part(HIGH_NOISE_PART).tensors:
            return match_card("wan2.2-t2v-a14b", "its two experts")
        if config["channels"] > 64:
            return match_card("wan2.2-ti2v-5b", "its channels")
        return match_card("wan2.1-t2v-14b" if config["width"] > 2048 else "wan2.1-t2v-1.3b", "its width")

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        if HIGH_NOISE_PART in self.networks and re.search(HIGH_NOISE_NAME, checkpoint.name):
            raise ModelError("that is the high-noise expert; give the low-noise one with --diffusion-model")
        self.codec = WanCodec(self.networks["vae"], compile)
        self.transformer = flow.FlowTransformer(self.networks["transformer"], compile)
        expert = self.networks.get(HIGH_NOISE_PART)
        self.high_noise = expert and flow.FlowTransformer(expert, compile, "high-noise denoiser")
        self.umt5 = Umt5Encoder(self.networks["text_encoder"], self.configs["tokenizer"], compile)
        self.encoders = [self.umt5]
        self.prompt_widths = [self.umt5.width]
        self.size_multiple = self.codec.reduction * self.transformer.patch

        self.needs_key_frame = bool(self.transformer.config.extra_channels)
        if self.needs_key_frame:
            self.key_frames = ("init_img", "end_img")
        elif self.networks["vae"].config.patch_size > 1:  # the TI2V model's VAE
            self.key_frames = ("init_img",)
        self.defaults = {"width": 832, "height": 480, "video_frames": 81, "fps": 16, "steps": 50, "cfg_scale": 5}
        self.defaults |= {"sampling_method": "unipc", "scheduler": "sgm_uniform", "flow_shift": 5}
        self.defaults |= {"moe_boundary": 0.875} if expert else {}
        self.stated_defaults = _stated_defaults(self.configs["scheduler"])

    def mismatches(self, present: Collection[str]) -> Iterator[str]:
        yield from flow.vae_mismatches(self.networks, present)
        if "text_encoder" in present:
            yield from flow.text_mismatches(self.networks, self.networks["text_encoder"].config.d_model, "t5xxl")
        config = self.networks["transformer"].config
        if config.extra_channels not in (0, config.channels + 16):  # with four of mask, for each cell of a patch
            yield f"it takes {config.extra_channels // 4} further channels, and so is a variant that sdrt does not run"
        match = noted_match(self.configs["scheduler"])
        if HIGH_NOISE_PART in self.networks:
            if self.networks[HIGH_NOISE_PART].config != config:
                yield "its two experts are of different models; check --high-noise-diffusion-model"
        elif match and "moe_boundary" in match.card.defaults:
            yield f"it is one of two experts, going by {match.reason}; give the other with --high-noise-diffusion-model"

    def idle_settings(self, settings: Settings) -> Collection[str]:
        return {"clip_skip", "guidance", "strength", *(() if self.high_noise else _EXPERTS_SETTINGS)}

    def check(self, settings: Settings) -> None:
        _, frames, height, width = self.latent_shape(settings)
        most = _MAX_VALUES // (height * width // self.transformer.patch**2 * self.transformer.config.width)
        if frames > most:
            raise SettingError(
                f"at {settings.width}x{settings.height}, this model's clips have up to "
                f"{(most - 1) * self.codec.time_reduction + 1:,} frames. Ask for fewer, or for a smaller size."
            )

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        states = self.umt5.encode_masked(spans, padding=0)
        return PromptEmbeds(np.pad(states, [(0, 0), (0, -states.shape[1] % _TEXT_TOKENS), (0, 0)]))

    def encode_key_frames(self, settings: Settings, first: Array, last: Array | None) -> Array:
        """The I2V model takes a mask of the known frames, and the latent of a clip that is grey but for them."""
        if not self.needs_key_frame:
            return self.codec.encode_clip([first])
        frames = [first] + [np.zeros_like(first)] * (settings.video_frames - 1)
        per_latent = self.codec.time_reduction
        is_known = np.zeros(per_latent - 1 + len(frames), np.float32)
        is_known[:per_latent] = 1  # the first frame has a latent frame to itself
        if last is not None:
            frames[-1] = last
            is_known[-1] = 1
        latent = self.codec.encode_clip(frames)
        mask = is_known.reshape(-1, per_latent).T[..., None, None]
        return np.concatenate([np.broadcast_to(mask, (per_latent, *latent.shape[1:])), latent])

    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        return self.editor(settings, embeddings, [])

    def editor(self, settings: Settings, embeddings: Sequence[PromptEmbeds], references: Sequence[Array]) -> Denoiser:
        def of(expert: flow.FlowTransformer) -> Denoiser:
            denoiser = expert.denoiser([expert.branch(each) for each in embeddings], settings.flow_shift, references)
            if settings.sampling_method == "unipc":
                denoiser = replace(denoiser, levels=WholeTimestepLevels(**vars(denoiser.levels)))
            if references and not self.needs_key_frame:
                is_later = np.arange(self.latent_shape(settings)[1])[:, None, None] > 0
                denoiser = replace(denoiser, kept=Kept(references[0], is_later.astype(np.float32)))
            return denoiser

        return replace(of(self.transformer), high_noise=of(self.high_noise) if self.high_noise else None)


def _stated_defaults(scheduler: Mapping[str, Any]) -> dict[str, Default]:
    stated = flow.stated_defaults(scheduler)
    if scheduler.get("_class_name") == wan_files.UNIPC:
        scheduler = {**scheduler, "shift": scheduler.get("flow_shift", 1)}
    elif stated:
        stated.setdefault("scheduler", Default("sd3", "from its scheduler"))
    if shift := constant_shift(scheduler):
        stated["flow_shift"] = Default(shift, "from its scheduler")
    if boundary := scheduler.get("sdrt_boundary_ratio"):
        stated["moe_boundary"] = Default(boundary, "from its model_index.json")
    return stated
