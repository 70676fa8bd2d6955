"""The interface of a family of models, and the register of families. docs/extending.md describes the members."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from sdrt.codecs.base import Codec, latent_mask
from sdrt.codecs.vae import VaeComponent
from sdrt.declarations.settings import Settings
from sdrt.denoisers.steering import Steering
from sdrt.encoders.base import Encoder, PromptEmbeds
from sdrt.errors import ModelError
from sdrt.graph.module import Module
from sdrt.nets.running import Compile
from sdrt.pictures.references import Reference, ReferenceRule
from sdrt.sampling.defaults import Default
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span
from sdrt.weights.catalogue import Match, nearest_card
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.parts import Component
from sdrt.weights.vetting import check_tensors


class Family(ABC):
    """A loaded model. Its constructor raises ModelError, listing every part that is missing or does not fit."""

    name: ClassVar[str]
    components: ClassVar[Mapping[str, Component]] = {}  # by the name of their part
    index_keys: ClassVar[Sequence[str]] = ()  # of model_index.json; each reaches configs["scheduler"] as sdrt_KEY
    latent_space: ClassVar[str] = ""  # models with the same can refine one another's pictures

    defaults: dict[str, Any]  # the family's usual settings: at least width, height, steps and sampling_method
    size_multiple: int
    stated_defaults: Mapping[str, Default] = {}  # settings that this model's own files call for
    codec = Codec()
    encoders: Sequence[Encoder] = ()
    prompt_widths: Sequence[int] = ()  # of a token's state, and of the pooled vector if there is one
    zeros_for_empty_negative = False  # an empty negative prompt is not encoded, but stands for zeros
    takes_masked_picture = False  # it was trained to inpaint
    reference_rule: ReferenceRule | None = None  # for a model that takes reference pictures
    steering: Steering | None = None  # for a model that has ControlNets
    without_references = "Use a model that edits, such as flux2-klein-4b"  # the remedy, if it is given one
    key_frames: Collection[str] = ()  # those of init_img and end_img that a video model takes
    needs_key_frame = False

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        problems = self._assemble(checkpoint)
        if len(problems) == 1:
            raise ModelError(problems[0])
        if problems:
            raise ModelError("".join(f"\n  {problem}" for problem in problems))

        for name, component in self.components.items():
            encoder = name.replace("tokenizer", "text_encoder")
            if encoder in self.networks or encoder not in self.components or encoder == name:  # else nothing reads it
                self.configs[name] = self.configs[name] or component.fetch()

    @classmethod
    def problems(cls, checkpoint: Checkpoint) -> list[str]:
        """List all that the constructor would raise for, without compiling or downloading anything."""
        return cls.__new__(cls)._assemble(checkpoint)

    def _assemble(self, checkpoint: Checkpoint) -> list[str]:
        """Build and load the networks, and return what is wrong with them."""
        self.networks: dict[str, Any] = self.build(checkpoint)
        self.configs = {name: checkpoint.part(name).config for name in [*checkpoint.parts, *self.components]}
        problems = list(self.mismatches({name for name, part in checkpoint.parts.items() if part.tensors}))
        for name in dict.fromkeys([*self.networks, *checkpoint.parts]):
            problems += self._load(name, checkpoint.part(name))
        return problems

    def _load(self, name: str, part: Part) -> list[str]:
        """Load a part into its network, and return what is wrong with it."""
        flag = part_flags(type(self)).get(name)
        remedy = f"; give one with --{flag}" if flag else ""
        used = {}
        try:
            if name in self.networks:
                used = self.networks[name].load(part.tensors).named_weights()
        except ModelError as error:
            if part.tensors:
                return [f"in its {name}, {error}{remedy}"]
            return [f"it has no {name}{remedy}{self._where_to_get(name) if flag else ''}"]
        try:
            check_tensors(name, part.tensors, used, harmless_tensors(type(self)))
        except ModelError as error:
            return [f"{error}{remedy}"]
        return []

    def _where_to_get(self, name: str) -> str:
        card = nearest_card(self.name, self.configs)
        return f", such as the folder that `hf download {card.repository} --include '{name}/*'` gets" if card else ""

    # Files

    @classmethod
    @abstractmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        """If the checkpoint is of this family, return it in our parts and names, each part with its configuration."""

    @classmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        """Make a network for each part with weights, sized by its configuration and not yet loaded."""
        built = {name: component.build(checkpoint.part(name).config) for name, component in cls.components.items()}
        return {name: network for name, network in built.items() if network}

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        """Find the published model that its configuration suggests, for when its name suggests none."""
        return None

    def mismatches(self, present: Collection[str]) -> Iterable[str]:
        """List the ways in which the networks do not fit one another. `present` are the parts that have weights."""
        return ()

    # Generating

    @property
    def makes_video(self) -> bool:
        return self.codec.time_reduction > 0

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Raise SettingError for settings that this model cannot obey."""

    def idle_settings(self, settings: Settings) -> Collection[str]:
        """Name the settings that have no effect on this model's picture."""
        return ()

    def batch_limit(self, settings: Settings) -> int:
        """Say how many pictures are worth making at once."""
        return 1

    def encode_prompt(self, spans: Sequence[Span], settings: Settings) -> PromptEmbeds:
        """Run the `encoders` on a prompt."""
        raise NotImplementedError(f"{self.name} has encoders, and so needs encode_prompt")

    @abstractmethod
    def denoiser(self, settings: Settings, embeddings: Sequence[PromptEmbeds]) -> Denoiser:
        """Condition the network. `embeddings` has the prompt's, and for guidance the negative prompt's."""

    def encode_edit(self, spans: Sequence[Span], settings: Settings, references: Sequence[Reference]) -> PromptEmbeds:
        """Encode a prompt that comes with references, which some encoders look at."""
        return self.encode_prompt(spans, settings)

    def editor(self, settings: Settings, embeddings: Sequence[PromptEmbeds], references: Sequence[Array]) -> Denoiser:
        """Do as `denoiser` does, with the latents of some references."""
        raise NotImplementedError(f"{self.name} has a reference_rule, and so needs editor")

    def encode_key_frames(self, settings: Settings, first: Array, last: Array | None) -> Array:
        """Turn the pixels of a clip's first frame, and of any last one, into the reference that `editor` gets."""
        raise NotImplementedError(f"{self.name} has key_frames, and so needs encode_key_frames")

    def inpainting_channels(self, painted: Array, masked_latents: Array) -> Array:
        """Make what an inpainting model takes after the sample. `painted` is 1 at the pixels to paint."""
        masks = latent_mask(painted, *masked_latents.shape[-2:]).repeat(len(masked_latents), 0)
        return np.concatenate([masks, masked_latents], 1)

    def latent_shape(self, settings: Settings) -> tuple[int, ...]:
        """Return the shape of one picture's latent, or one clip's."""
        codec = self.codec
        frames = [codec.latent_frames(settings.video_frames)] if self.makes_video else []
        return codec.channels, *frames, settings.height // codec.reduction, settings.width // codec.reduction

    def encode(self, pixels: Array) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of the latents."""
        return self.codec.encode(pixels)

    def decode(self, latents: Array) -> Array:
        """Return pixels as (batch, channels, height, width), from -1 for black to 1 for white."""
        return self.codec.decode(latents)


FAMILIES: dict[str, type[Family]] = {}
F = TypeVar("F", bound=type[Family])


def register_family(family: F) -> F:
    """Register a family, as a class decorator. Others' families are asked before sdrt's own about a checkpoint."""
    if FAMILIES.setdefault(family.name, family) is not family:
        raise ModelError(f"a family named {family.name} exists already; choose another name")
    return family


def part_flags(family: type[Family]) -> dict[str, str]:
    """Return the flag of each part that can be given apart."""
    return {name: component.flag for name, component in family.components.items() if component.flag}


def harmless_tensors(family: type[Family]) -> re.Pattern[str]:
    """Make a pattern for `part.tensor`, of the tensors that the family has no use for."""
    patterns = [rf"{name}\.({component.unused})" for name, component in family.components.items()]
    return re.compile("|".join(patterns) or "(?!)")


def latent_space_of(family: type[Family]) -> str:
    """Name the space of a family's latents, if it is one of `LATENT_SPACES`."""
    vae = family.components.get("vae")
    return vae.space if isinstance(vae, VaeComponent) else ""


def can_encode(model: Family) -> bool:
    """Whether the model can start from a picture."""
    return model.codec.can_encode or type(model).encode is not Family.encode
