"""Stable Diffusion 1 and 2, with their Turbo, LCM and inpainting versions."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders.clip import PromptEncoder
from sdrt.encoders.spans import read_spans
from sdrt.families import sd_files
from sdrt.families.base import LatentFamily
from sdrt.families.sd_schedulers import PREDICTION_SOURCE
from sdrt.graph.module import Module
from sdrt.nets.clip import Clip
from sdrt.nets.running import Compile
from sdrt.nets.text_unet import TextUNet
from sdrt.nets.vae import Vae
from sdrt.sampling.defaults import Default, preferred_sampler
from sdrt.sampling.levels import trained_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser, clip_limit, prediction_type
from sdrt.weights import known_keys
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.names import renamed, unet_table

Conditions = dict[str, Array]


class Sd1(LatentFamily):
    name = "sd1"
    flags: ClassVar = {"vae": "vae", "text_encoder": "clip_l"}
    ignored = sd_files.IGNORED
    stated_defaults: dict[str, Default]
    config_keys: ClassVar = {
        "unet": known_keys.TEXT_UNET,
        "vae": known_keys.VAE,
        "text_encoder": known_keys.CLIP,
        "text_encoder_2": known_keys.CLIP,
        "scheduler": known_keys.DIFFUSION_SCHEDULER,
    }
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
        self.scheduler_config = schedule
        self._meaning = trained_levels(schedule), prediction_type(schedule), clip_limit(schedule, by_default=False)
        self.size_multiple, self.takes_masked_picture = (
            vae.config.reduction,
            unet.config.in_channels > unet.config.out_channels,
        )
        height, width = (np.broadcast_to(unet.config.sample_size or 64, 2) * self.size_multiple).tolist()
        self.defaults = {
            "width": width,
            "height": height,
            **self.own_defaults,
            "prompt_syntax": "a1111",
            "sampling_method": "euler_a",
        }
        self.stated_defaults = self._sampler_defaults(schedule)
        if source := schedule.get(PREDICTION_SOURCE):
            self.stated_defaults["prediction"] = Default(schedule["prediction_type"], source)
        if "_diffusers_version" in checkpoint.parts["unet"].config:  # otherwise sdrt filled the size in
            self.stated_defaults |= {
                name: Default(self.defaults[name], "from its unet") for name in ("width", "height")
            }

    def _sampler_defaults(self, schedule: Mapping[str, Any]) -> dict[str, Default]:
        if self.unet.config.time_cond_proj_dim:
            source = "since its unet is a latent consistency model"
            return {"sampling_method": Default("lcm", source), "steps": Default(4, source)}
        sampler = preferred_sampler(schedule)
        if sampler and sampler["sampling_method"].value == "lcm":
            source = sampler["sampling_method"].source
            return sampler | {"steps": Default(4, source), "cfg_scale": Default(1, source)}
        return sampler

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

    def idle_settings(self, settings: Settings) -> Collection[str]:
        idle = {"guidance", "flow_shift"}
        if settings.cfg_scale == 1 or self.unet.config.time_cond_proj_dim:
            idle.add("negative_prompt")
        return idle

    def check(self, settings: Settings, embeddings: Embeddings) -> None:
        for prompt in (settings.prompt, settings.negative_prompt):
            read_spans(prompt, settings, embeddings, self.encoders)

    def conditions(self, prompt: str, settings: Settings, embeddings: Embeddings) -> Conditions:
        spans = read_spans(prompt, settings, embeddings, self.encoders)
        return {"context": self.encoders[0](spans, settings.clip_skip)[0]}

    def negative_conditions(self, positive: Conditions, settings: Settings, embeddings: Embeddings) -> Conditions:
        return self.conditions(settings.negative_prompt, settings, embeddings)

    def denoiser(self, settings: Settings, embeddings: Embeddings) -> Denoiser:
        passes = [self.conditions(settings.prompt, settings, embeddings)]
        if self.unet.config.time_cond_proj_dim:  # guidance was distilled into it
            passes[0]["guidance"] = np.array([settings.cfg_scale - 1], np.float32)
        elif settings.cfg_scale != 1:
            passes.append(self.negative_conditions(passes[0], settings, embeddings))

        @functools.cache
        def groups(shape: tuple[int, ...]) -> list[list[Conditions]]:
            """The passes run as one batch, unless one at a time spares streaming or is all that fits."""
            apart = [[each] for each in passes]
            if len({each["context"].shape for each in passes}) > 1:  # a longer prompt has more rows
                return apart
            both, one = (self._arguments(np.zeros(shape, np.float32), 0, group) for group in (passes, passes[:1]))
            fits = self._unet.fits
            return [passes] if fits(*both) or (not fits(*one) and fits(*both, streamed=True)) else apart

        def network(x: Array, timestep: float) -> Array:
            outs = (np.asarray(self._unet(*self._arguments(x, timestep, group))) for group in groups(x.shape))
            positive, *negative = (each for out in outs for each in np.split(out, len(out) // len(x)))
            return negative[0] + settings.cfg_scale * (positive - negative[0]) if negative else positive

        return Denoiser(network, *self._meaning)

    def _arguments(self, x: Array, timestep: float, passes: Sequence[Mapping[str, Array]]) -> tuple[Any, ...]:
        given = {key: np.concatenate([each[key] for each in passes]).repeat(len(x), 0) for key in passes[0]}
        return np.concatenate([x] * len(passes)), np.array([timestep], np.float32), given


class Sd2(Sd1):
    name = "sd2"
    own_defaults: ClassVar = {**Sd1.own_defaults, "clip_skip": 2}
