"""What a family provides so that pictures can steer it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from sdrt.graph.module import Module
from sdrt.nets.control_net import Control
from sdrt.sampling.denoiser import Denoiser
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Part


class Hint(NamedTuple):
    """A control picture at the size of a pass. Pixels are (3, height, width), from -1 to 1."""

    pixels: Array
    kind: str  # its control_type, or empty
    painted: Any = None  # (height, width); true where a mask paints, if there is one
    source: Array | None = None  # the picture that it paints on


class ImageTokens(NamedTuple):
    """What an IP-Adapter made of its picture."""

    adapter: Module
    by_branch: Sequence[Array]  # for the prompt, and for the negative prompt
    strength: float


class Steering(ABC):
    @abstractmethod
    def control_net(self, part: Part) -> Module:
        """Build and load a ControlNet, or raise ModelError if it is not for this model."""

    @abstractmethod
    def embed_hint(self, network: Any, hint: Hint) -> Any:
        """Do for a ControlNet what need not be done at each step."""

    @abstractmethod
    def steered(self, denoiser: Denoiser, controls: Sequence[Control], image: ImageTokens | None) -> Denoiser:
        """Add these to a denoiser that the family made."""
