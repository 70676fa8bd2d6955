"""What every family of models provides."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Protocol

from sdrt.errors import ModelError, SettingError
from sdrt.graph.module import Module
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.settings import Settings
from sdrt.weights.checkpoint import Checkpoint, Part
from sdrt.weights.named_files import Embeddings


class Compile(Protocol):
    def __call__(
        self, role: str, network: Module, function: Callable[..., Any], wide: bool = False
    ) -> Callable[..., Any]:
        """Make a function of one network runnable. `role` is diffusion, te or vae; `wide` says that F16 overflows."""


class Family(ABC):
    """A loaded model. Its constructor raises ModelError, listing every part that is missing or does not fit."""

    name: ClassVar[str]
    flags: ClassVar[dict[str, str]] = {}  # for each part that can be given apart, its flag
    ignored: ClassVar[re.Pattern[str]] = re.compile("(?!)")  # `part.name` of the tensors that it has no use for
    defaults: dict[str, Any]  # at least width, height, steps and sampling_method
    size_multiple: int
    takes_masked_picture = False  # it was trained to inpaint

    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None:
        self.networks = self.build(checkpoint)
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
        if strays := [key for key in part.tensors if key not in used and not self.ignored.fullmatch(f"{name}.{key}")]:
            if name == "unet":  # a relative with more layers would give wrong pictures
                return [f"its {name} has {len(strays)} tensors that this family lacks, such as {strays[0]!r}"]
            logging.getLogger("sdrt").warning("%d tensors are not used, such as %r", len(strays), strays[0])
        return []

    @classmethod
    @abstractmethod
    def recognise(cls, checkpoint: Checkpoint) -> Checkpoint | None:
        """If it is of this family: the checkpoint in our parts and names, each part with its configuration."""

    @classmethod
    @abstractmethod
    def build(cls, checkpoint: Checkpoint) -> dict[str, Module]:
        """For each part with weights, its network, sized by the configuration and not yet loaded."""

    def mismatches(self) -> Iterable[str]:
        """The ways in which the networks do not fit one another."""
        return ()

    def other_paths(self, part: str, path: str) -> Iterable[str]:
        """What else a LoRA may call a layer."""
        return ()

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
