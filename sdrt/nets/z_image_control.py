"""Z-Image's ControlNet (Alibaba PAI's Fun Union): blocks of its own run beside the model's, and add to them."""

from collections.abc import Sequence
from typing import NamedTuple

from sdrt import nn
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.positions import Rope
from sdrt.nets.z_image import Block, ZImageConfig


class ControlBlock(Block):
    def __init__(self, config: ZImageConfig, is_first: bool) -> None:
        super().__init__(config, modulated=True)
        self.before_proj = nn.Linear(config.width, config.width) if is_first else None
        self.after_proj = nn.Linear(config.width, config.width)

    def advance(self, stream: Tensor, x: Tensor, rope: Rope, time: Tensor) -> tuple[Tensor, Tensor]:
        """Return the control's stream after this block, and what to add to the model's. The first block reads `x`."""
        with block("control"):
            if self.before_proj:
                stream = self.before_proj(stream) + x
            stream = self(stream, rope, time)
            return stream, self.after_proj(stream)


class ControlSizes(NamedTuple):
    channels: int  # of a patch of its hint
    places: Sequence[int]  # the model's layers that it adds to
    refiner: str  # what refines the hint: "plain" blocks (version 1), its "layers" (2.0) or "own" ones (2.1)


class ZImageControlNet(nn.Module):
    type_count = 0

    def __init__(self, config: ZImageConfig, sizes: ControlSizes) -> None:
        self.sizes = sizes
        self.image_in = nn.Linear(sizes.channels, config.width)
        self.layers = [ControlBlock(config, i == 0) for i in range(len(sizes.places))]
        refiner_layers = range(0 if sizes.refiner == "layers" else config.refiner_layers)
        self.noise_refiner = [
            ControlBlock(config, i == 0) if sizes.refiner == "own" else Block(config, modulated=True)
            for i in refiner_layers
        ]

    def refine(self, stream: Tensor, image: Tensor, rope: Rope, time: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the refined hint, and what to add after each of the model's own refiner layers."""
        additions = []
        for layer in self.noise_refiner or self.layers:
            if isinstance(layer, ControlBlock):
                stream, addition = layer.advance(stream, image, rope, time)
                additions.append(addition)
            else:
                stream = layer(stream, rope, time)
        return stream, additions
