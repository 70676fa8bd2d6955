"""What every family of models provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from sdrt.codecs.strips import Coding
from sdrt.declarations.settings import Settings
from sdrt.errors import ModelError, SettingError
from sdrt.graph.module import Module
from sdrt.nets.running import Compile
from sdrt.nets.vae import Vae
from sdrt.sampling.defaults import Default
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.weights.catalogue import Match
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.embeddings import Embeddings
from sdrt.weights.vetting import Keys, check_tensors


class Family(ABC):
    """A loaded model. Its constructor raises ModelError, listing every part that is missing or does not fit."""

    name: ClassVar[str]
    flags: ClassVar[dict[str, str]] = {}  # for each part that can be given apart, its flag
    ignored: ClassVar[re.Pattern[str]] = re.compile("(?!)")  # `part.name` of the tensors that it has no use for
    config_keys: ClassVar[Mapping[str, Keys]] = {}  # for each part whose configuration is to be vetted
    defaults: dict[str, Any]  # the family's usual settings: at least width, height, steps and sampling_method
    stated_defaults: Mapping[str, Default] = {}  # settings that this model's own files call for
    size_multiple: int
    takes_masked_picture = False  # it was trained to inpaint

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        self.networks = self.build(checkpoint)
        self.present = {name for name, part in checkpoint.parts.items() if part.tensors}
        self.fetched: dict[str, Part] = {}  # parts that the checkpoint lacked, and the hub had
        problems = list(self.mismatches())
        for name, part in {**dict.fromkeys(self.networks, Part()), **checkpoint.parts}.items():
            problems += self._load(name, part)
        if problems:
            raise ModelError("".join(f"\n  {problem}" for problem in problems) if problems[1:] else problems[0])

    def _load(self, name: str, part: Part) -> list[str]:
        network, flag = self.networks.get(name), f"; give one with --{self.flags[name]}" if name in self.flags else ""
        try:
            used = network.load(part.tensors).named_weights() if network else {}
        except ModelError as error:
            return [f"in its {name}, {error}{flag}" if part.tensors else f"it has no {name}{flag}"]
        try:
            check_tensors(name, part.tensors, used, self.ignored)
        except ModelError as error:
            return [f"{error}{flag}"]
        return []

    @classmethod
    @abstractmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        """If it is of this family: the checkpoint in our parts and names, each part with its configuration."""

    @classmethod
    @abstractmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        """For each part with weights, its network, sized by the configuration and not yet loaded."""

    @classmethod
    def likely_card(cls, checkpoint: Checkpoint) -> Match | None:
        """The published model that its configuration suggests, for when its name suggests none."""
        return None

    def mismatches(self) -> Iterable[str]:
        """The ways in which the networks do not fit one another."""
        return ()

    def aliases(self, part: str, paths: Collection[str]) -> dict[str, list[str]]:
        """What else a LoRA may call these layers. One of its layers may be several of ours, stacked by rows."""
        return {}

    def idle_settings(self, settings: Settings) -> Collection[str]:
        """The names of the settings that have no effect on this model's picture."""
        return ()

    def check(self, settings: Settings, embeddings: Embeddings) -> None:  # noqa: B027
        """Raise what `denoiser` would raise for these settings, without running a network."""

    @abstractmethod
    def latent_shape(self, settings: Settings) -> tuple[int, ...]:
        """Of one picture."""

    def batch_limit(self, settings: Settings) -> int:
        """How many pictures are worth making at once."""
        return 1

    @abstractmethod
    def denoiser(self, settings: Settings, embeddings: Embeddings) -> Denoiser: ...

    def encode(self, pixels: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of the latents."""
        raise SettingError(f"{self.name} models take no input picture")

    @abstractmethod
    def decode(self, latents: Array) -> Array:
        """To (batch, channels, height, width), from -1 for black to 1 for white."""


class LatentFamily(Family):
    """It works on the latents of its part `vae`."""

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        super().__init__(checkpoint, compile)
        self._encode = Coding("VAE encoder", self.vae, self.vae.encoding(), compile)
        self._decode = Coding("VAE decoder", self.vae, self.vae.decoding(), compile)

    @property
    def vae(self) -> Vae:
        return cast(Vae, self.networks["vae"])

    def latent_shape(self, settings: Settings) -> tuple[int, ...]:
        c = self.vae.config
        return c.channels, settings.height // c.reduction, settings.width // c.reduction

    def encode(self, pixels: Array) -> tuple[Array, Array]:
        mean, deviation = self._encode(pixels)
        return np.asarray(mean), np.asarray(deviation)

    def decode(self, latents: Array) -> Array:
        return np.asarray(self._decode(latents))
