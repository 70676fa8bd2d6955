"""The decoder of Ollin Boer Bohan's tiny autoencoders: TAESD, TAESDXL, TAESD3, TAEF1 and TAEF2."""

from collections.abc import Collection, Sequence

from sdrt import nn, ops
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import Layer, Upsample, on_rows
from sdrt.nets.vae import pixel_shuffle


def _relu(x: Tensor) -> Tensor:
    return on_rows(ops.relu, x)


class Block(nn.Module):
    def __init__(self, width: int, pooled: bool) -> None:
        self.conv = {name: nn.Conv2d(width, width, 3, padding=1) for name in "024"}
        self.pool: dict[str, Layer] = {}
        if pooled:  # TAEF2's, by which it sees the whole picture
            self.pool["0"] = nn.Conv2d(width, 4 * width, 1, bias=False)
            self.pool["1"] = nn.GroupNorm(4, 4 * width)
            self.pool["3"] = nn.Conv2d(4 * width, width, 1, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        if self.pool:
            x = x + self.pool["3"](_relu(self.pool["1"](self.pool["0"](x))))
        h = _relu(self.conv["0"](x))
        h = _relu(self.conv["2"](h))
        return _relu(self.conv["4"](h) + x)


class TinyDecoder(nn.Module):
    """Its layers have the numbers of the original files. 0, 2 and those before an upsampler's have no weights."""

    def __init__(self, channels: int, width: int, depths: Sequence[int], pooled: Collection[int], packing: int) -> None:
        """`depths` are the blocks at each size, and `pooled` the numbers of those that have a `pool`."""
        self.packing = packing
        self.layers: dict[int, Layer] = {1: nn.Conv2d(channels, width, 3, padding=1), 2: _relu}
        for level, depth in enumerate(depths):
            if level:
                self.layers[max(self.layers) + 2] = upsample = Upsample(width)
                upsample.conv.bias = None
            first = max(self.layers) + 1
            self.layers |= {number: Block(width, number in pooled) for number in range(first, first + depth)}
        self.layers[max(self.layers) + 1] = nn.Conv2d(width, 3, 3, padding=1)

    def decoding(self) -> list[Layer]:
        """List the layers from a latent, as the denoiser has it, to pixels from -1 to 1."""
        return [self._limited, *self.layers.values(), lambda x: 2 * x - 1]

    def _limited(self, latents: Tensor) -> Tensor:
        return 3 * ops.tanh(pixel_shuffle(latents, self.packing) / 3)
