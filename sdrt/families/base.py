"""What every family of models provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from sdrt.graph.module import Module
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.settings import Settings
from sdrt.weights.checkpoint import Checkpoint

# Makes a function of one network runnable on the pipeline's device, in the precision that suits that network's weights.
Compile: TypeAlias = Callable[[Module, Callable[..., Any]], Callable[..., Any]]


class Family(ABC):
    """A loaded model. Its constructor raises ModelError unless every part is there and fits."""

    name: ClassVar[str]
    defaults: dict[str, Any]  # at least width, height, steps and sampling_method
    size_multiple: int

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, compile: Compile) -> None: ...

    @staticmethod
    @abstractmethod
    def recognise(checkpoint: Checkpoint) -> Checkpoint | None:
        """The checkpoint with the names that our networks use, if it is of this family."""

    @staticmethod
    @abstractmethod
    def networks(checkpoint: Checkpoint) -> dict[str, Module]:
        """For each part with weights, its network, sized by the configuration and not yet loaded."""

    @abstractmethod
    def latent_shape(self, settings: Settings) -> tuple[int, ...]:
        """Of one picture."""

    def batch_limit(self, settings: Settings) -> int:
        """How many pictures are worth making at once."""
        return 1

    @abstractmethod
    def denoiser(self, settings: Settings) -> Denoiser: ...

    @abstractmethod
    def decode(self, latents: Array) -> Array:
        """To (batch, channels, height, width), from -1 for black to 1 for white."""
