"""Stable Diffusion 1 and 2, with their Turbo, LCM and inpainting versions."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from sdrt.families import sd_files
from sdrt.families.base import Compile, LatentFamily
from sdrt.families.clip_prompts import PromptEncoder
from sdrt.graph.module import Module
from sdrt.nets.clip import Clip
from sdrt.nets.text_unet import TextUNet
from sdrt.nets.vae import Vae
from sdrt.sampling.defaults import sampler_defaults
from sdrt.sampling.levels import trained_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser, clip_limit, prediction_type
from sdrt.settings import Settings
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.named_files import Embeddings
from sdrt.weights.names import renamed, unet_table

Conditions = dict[str, Array]


class Sd1(LatentFamily):
    name = "sd1"
    flags: ClassVar = {"vae": "vae", "text_encoder": "clip_l"}
    ignored = sd_files.IGNORED
    own_defaults: ClassVar[dict[str, Any]] = {"steps": 20, "cfg_scale": 7, "clip_skip": 1}

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        return (
            sd_files.as_parts(checkpoint, cls.name, cls.flags) if sd_files.variant_of(checkpoint) == cls.name else None
        )

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        parts = checkpoint.parts
        return {"unet": TextUNet(parts["unet"].config), "vae": Vae(parts["vae"].config), **cls.clips(checkpoint)}

    @staticmethod
    def clips(checkpoint: Checkpoint) -> dict[str, Clip]:
        return {"text_encoder": Clip(checkpoint.parts["text_encoder"].config)}

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        unet, vae, schedule = self.unet, self.vae, checkpoint.parts["scheduler"].config
        self._unet = compile("diffusion", unet, unet)
        self.encoders = [
            PromptEncoder(
                self.flags[name], clip, checkpoint.parts[name.replace("text_encoder", "tokenizer")].config, compile
            )
            for name, clip in self.networks.items()
            if isinstance(clip, Clip)
        ]
        self._meaning = trained_levels(schedule), prediction_type(schedule), clip_limit(schedule, by_default=False)
        self.size_multiple, self.takes_masked_picture = (
            vae.config.reduction,
            unet.config.in_channels > unet.config.out_channels,
        )
        height, width = (np.broadcast_to(unet.config.sample_size or 64, 2) * self.size_multiple).tolist()
        self.defaults = {"width": width, "height": height, **self.own_defaults, **sampler_defaults(schedule)}
        if unet.config.time_cond_proj_dim:
            self.defaults |= {"sampling_method": "lcm", "steps": 4}

    @property
    def unet(self) -> TextUNet:
        return cast(TextUNet, self.networks["unet"])

    def mismatches(self) -> Iterator[str]:
        unet, latent = self.unet.config, self.vae.config.channels
        clips = {name: x.config for name, x in self.networks.items() if isinstance(x, Clip)}
        if unet.in_channels not in (unet.out_channels, 2 * unet.out_channels + 1):
            yield f"its unet takes {unet.in_channels} channels, as for editing or depth, which sdrt does not run"
        if "vae" in self.present and latent != unet.out_channels:
            yield f"its vae has {latent} latent channels and its unet {unet.out_channels}; give another with --vae"
        if (
            self.present >= clips.keys()
            and (width := sum(x.hidden_size for x in clips.values())) != unet.cross_attention_dim
        ):
            flags = " and ".join(f"--{self.flags[name]}" for name in clips)
            yield f"its text is encoded {width} wide, but its unet needs {unet.cross_attention_dim}; check {flags}"

    def aliases(self, part: str, paths: Collection[str]) -> dict[str, list[str]]:
        if part != "unet":
            return {f"text_model.{path}": [path] for path in paths}
        c = self.unet.config
        attending = [i for i, kind in enumerate(c.up_block_types) if "Attn" in kind]
        table = {new: old for old, new in unet_table(len(c.block_out_channels), c.layers_per_block, attending).items()}
        return {renamed(path, table): [path] for path in paths}

    def conditions(self, prompt: str, settings: Settings, embeddings: Embeddings) -> Conditions:
        return {"context": self.encoders[0](prompt, settings.clip_skip, embeddings)[0]}

    def negative_conditions(self, positive: Conditions, settings: Settings, embeddings: Embeddings) -> Conditions:
        return self.conditions(settings.negative_prompt, settings, embeddings)

    def denoiser(self, settings: Settings, embeddings: Embeddings) -> Denoiser:
        passes = [self.conditions(settings.prompt, settings, embeddings)]
        if self.unet.config.time_cond_proj_dim:  # guidance was distilled into it
            passes[0]["guidance"] = np.array([settings.cfg_scale - 1], np.float32)
        elif settings.cfg_scale != 1:
            passes.append(self.negative_conditions(passes[0], settings, embeddings))

        def network(x: Array, timestep: float) -> Array:
            together = len({each["context"].shape for each in passes}) == 1  # a longer prompt has more rows
            groups = [passes] if together else [[each] for each in passes]
            positive, *negative = (out for group in groups for out in self._predict(x, timestep, group))
            return negative[0] + settings.cfg_scale * (positive - negative[0]) if negative else positive

        return Denoiser(network, *self._meaning)

    def _predict(self, x: Array, timestep: float, passes: Sequence[Mapping[str, Array]]) -> list[Array]:
        given = {key: np.concatenate([each[key] for each in passes]).repeat(len(x), 0) for key in passes[0]}
        out = self._unet(np.concatenate([x] * len(passes)), np.array([timestep], np.float32), given)
        return np.split(np.asarray(out), len(passes))


class Sd2(Sd1):
    name = "sd2"
    own_defaults: ClassVar = {**Sd1.own_defaults, "clip_skip": 2}
