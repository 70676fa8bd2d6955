"""What the transformer families share: their parts, their VAE, and sampling by rectified flow."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders import files as encoder_files
from sdrt.encoders.llm import LlmEncoder
from sdrt.encoders.spans import TextEncoder, read_spans
from sdrt.errors import SettingError
from sdrt.families import parts
from sdrt.families.base import LatentFamily
from sdrt.graph.module import Module
from sdrt.nets.decoder import Decoder
from sdrt.nets.running import Compile
from sdrt.nets.vae import Vae
from sdrt.sampling.defaults import Default, preferred_sampler
from sdrt.sampling.levels import flow_levels
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.sampling.shifts import check_shifts
from sdrt.text.emphasis import Span
from sdrt.weights import hub, known_keys
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.layouts import Layouts
from sdrt.weights.names import Tensors, under
from sdrt.weights.vocabularies import embedded_vocabulary

_FLUX_VAE = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
_LLM_PREFIXES = ("text_encoders.llm.", *(f"text_encoders.qwen3_{size}b.transformer." for size in (4, 8)))


class FlowFamily(LatentFamily):
    """The transformer has `embed_text`, `patch`, and a configuration with `channels` and `text_width`."""

    transformer_type: ClassVar[Any]
    layouts: ClassVar[Layouts]
    signatures: ClassVar[list[set[str]]]  # layers that only this family has together, in each layout and in ours
    prefixes: ClassVar[dict[str, tuple[str, ...]]] = {}  # of its encoders, in a file that has every part
    encoder: ClassVar = "text_encoder"  # the one whose states the transformer reads
    vocabulary_source: ClassVar[tuple[str, str]]  # a repository and a file, for a model that comes without
    encoders: list[TextEncoder]
    stated_defaults: dict[str, Default]

    @classmethod
    @abstractmethod
    def sizes(cls, tensors: Tensors) -> dict[str, Any]:
        """The transformer's configuration, from its tensors in our names."""

    @classmethod
    @abstractmethod
    def encoder_parts(cls, found: Mapping[str, Part]) -> dict[str, Part]: ...

    @abstractmethod
    def conditions(self, spans: list[Span], settings: Settings) -> tuple[Array, ...]:
        """The arguments of the transformer's `embed_text`."""

    @abstractmethod
    def shift(self, settings: Settings, tokens: int) -> float: ...

    def negative_arguments(self) -> tuple[Any, ...]:
        return ()

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        prefixes = {"transformer": parts.DENOISER_PREFIXES, "vae": parts.VAE_PREFIXES, **cls.prefixes}
        found = parts.sorted_parts(checkpoint, "transformer", prefixes, cls.flags)
        given = found.get("transformer", Part())
        tensors = under(given.tensors, *parts.DENOISER_PREFIXES, "")
        if not any({f"{path}.weight" for path in each} <= tensors.keys() for each in cls.signatures):
            return None
        if checkpoint.prediction:
            raise SettingError(f"{checkpoint.name} is a flow model, which has no use for --prediction")
        tensors = cls.layouts.renamed(tensors)
        tokenizer = cls.encoder.replace("text_encoder", "tokenizer")
        vocabularies = (
            checkpoint.replacements.get("tokenizer", Part()).config
            or embedded_vocabulary(found.get(cls.encoder, Part()).metadata)
            or found.get(tokenizer, Part()).config
        )
        found |= cls.encoder_parts(found) | {
            "transformer": Part(_sized(cls.sizes(tensors), given.config), tensors),
            "vae": _vae_part(found.get("vae")),
            tokenizer: Part(vocabularies),
        }
        return replace(checkpoint, parts=found, replacements={})

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        found = checkpoint.parts
        return {"transformer": cls.transformer_type(found["transformer"].config), "vae": Vae(found["vae"].config)}

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        transformer, tokenizer = self.transformer, self.encoder.replace("text_encoder", "tokenizer")
        self._embed_text = compile("diffusion", transformer, transformer.embed_text, True, "denoiser's text layers")
        self._velocity = compile("diffusion", transformer, transformer, True)
        self.size_multiple = self.vae.config.reduction * transformer.patch
        self.defaults = {
            "width": 1024,
            "height": 1024,
            "sampling_method": "euler",
            "scheduler": "flow",
            "flow_shift": 0,
        }
        self.scheduler_config = checkpoint.parts.get("scheduler", Part()).config
        check_shifts(self.scheduler_config)
        self.stated_defaults = preferred_sampler(self.scheduler_config)
        self.vocabulary = checkpoint.parts[tokenizer].config
        if not self.vocabulary:
            self.vocabulary = hub.read_tokenizer(*self.vocabulary_source)
            self.fetched = {tokenizer: Part(self.vocabulary)}

    @property
    def transformer(self) -> Any:
        return self.networks["transformer"]

    def mismatches(self) -> Iterator[str]:
        needed, has = self.transformer.config.channels, self.vae.config.channels * self.transformer.patch**2
        if "vae" in self.present and has != needed:
            yield f"its vae gives {has} channels for each token and its transformer takes {needed}; check --vae"

    def text_mismatches(self, width: int) -> Iterator[str]:
        if self.encoder in self.present and width != (needed := self.transformer.config.text_width):
            flag = self.flags[self.encoder]
            yield f"its text is encoded {width} wide, but its transformer needs {needed}; check --{flag}"

    def aliases(self, part: str, paths: Collection[str]) -> dict[str, list[str]]:
        return self.layouts.aliases(paths) if part == "transformer" else {}

    def idle_settings(self, settings: Settings) -> Collection[str]:
        idle = {"clip_skip"}
        if "guidance" not in self.stated_defaults:
            idle.add("guidance")
        if settings.cfg_scale == 1:
            idle.add("negative_prompt")
        return idle

    def check(self, settings: Settings, embeddings: Embeddings) -> None:
        read_spans(settings.prompt, settings, embeddings, self.encoders)
        if settings.cfg_scale != 1:
            read_spans(settings.negative_prompt, settings, embeddings, self.encoders)

    def denoiser(self, settings: Settings, embeddings: Embeddings) -> Denoiser:
        def embedded(prompt: str) -> Any:
            spans = read_spans(prompt, settings, embeddings, self.encoders)
            return self._embed_text(*self.conditions(spans, settings))

        passes = [(embedded(settings.prompt),)]
        if settings.cfg_scale != 1:
            passes.append((embedded(settings.negative_prompt), *self.negative_arguments()))

        def network(x: Array, sigma: float) -> Array:
            velocities = []
            for latent in x:
                queued = [self._velocity(latent, np.array([sigma], np.float32), *given) for given in passes]
                positive, *negative = map(np.asarray, queued)
                velocities.append(negative[0] + settings.cfg_scale * (positive - negative[0]) if negative else positive)
            return np.stack(velocities) if velocities[1:] else velocities[0][None]

        tokens = settings.width * settings.height // self.size_multiple**2
        return Denoiser(network, flow_levels(self.shift(settings, tokens)), "flow")


class LlmFlowFamily(FlowFamily):
    """Its text encoder is a Qwen."""

    flags: ClassVar = {"vae": "vae", "text_encoder": "llm"}
    prefixes: ClassVar = {"text_encoder": _LLM_PREFIXES}
    ignored = parts.ignoring(
        vae=parts.VAE_EXTRAS, text_encoder=encoder_files.DECODER_EXTRAS, transformer=r"rope\.bands|norm_final\.weight"
    )
    config_keys: ClassVar = {
        "vae": known_keys.VAE,
        "text_encoder": known_keys.LANGUAGE_MODEL,
        "scheduler": known_keys.FLOW_SCHEDULER,
    }
    vocabulary_source = "Qwen/Qwen3-4B", "tokenizer.json"
    llm_kind: ClassVar = "qwen3"
    template: ClassVar[str]
    weights_have_effect: ClassVar = True

    @classmethod
    def encoder_parts(cls, found: Mapping[str, Part]) -> dict[str, Part]:
        return {"text_encoder": encoder_files.decoder_part(found.get("text_encoder", Part()))}

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        llm = Decoder(checkpoint.parts["text_encoder"].config, normed=cls.llm_kind == "qwen3_5")
        return {**super().build(checkpoint), "text_encoder": llm}

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self.encode_text = LlmEncoder(self.llm, self.vocabulary, compile, self.template, self.weights_have_effect)
        self.encoders = [self.encode_text]

    @property
    def llm(self) -> Decoder:
        return cast(Decoder, self.networks["text_encoder"])

    @abstractmethod
    def depths(self) -> list[int]:
        """After how many of the encoder's layers its states are read."""

    def conditions(self, spans: list[Span], settings: Settings) -> tuple[Array, ...]:
        return (self.encode_text(spans, self.depths()),)

    def mismatches(self) -> Iterator[str]:
        yield from super().mismatches()
        if "text_encoder" in self.present and self.llm.config.kind != self.llm_kind:
            yield f"its text encoder is a {self.llm.config.kind}, but it needs a {self.llm_kind}; check --llm"
        yield from self.text_mismatches(self.llm.config.width * len(self.depths()))

    def aliases(self, part: str, paths: Collection[str]) -> dict[str, list[str]]:
        if part != "text_encoder":
            return super().aliases(part, paths)
        reordered = self.llm.config.llama_cpp_order  # a LoRA's rows would not line up with those of linear attention
        known = {
            x: y for x, y in encoder_files.DECODER_LAYOUTS.aliases(paths).items() if not (reordered and "linear" in x)
        }
        return {start + x: y for x, y in known.items() for start in ("", "model.", "model.language_model.")}


def _sized(sizes: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Sizes come from the tensors. A configuration knows better only about positions and norms."""
    stated = ("axes_dims_rope", "axes_dims", "rope_theta", "norm_eps")
    return {**sizes, **{key: config[key] for key in stated if key in config}}


def _vae_part(part: Part | None) -> Part:
    vae = parts.vae_part(part, _FLUX_VAE)
    if not vae.tensors:
        return vae
    has = {f"use_{name}": f"{name}.weight" in vae.tensors for name in ("quant_conv", "post_quant_conv")}
    return replace(vae, config=vae.config | has)
