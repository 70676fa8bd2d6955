"""Upscalers: ESRGAN's RRDBNet (Wang and others, 2018) and Real-ESRGAN's compact network. Pixels run from 0 to 1."""

from sdrt import nn, ops
from sdrt.graph.blocks import block
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import apply_layers, on_rows
from sdrt.nets.vae import pixel_shuffle, pixel_unshuffle


def _conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def _leaky_relu(x: Tensor) -> Tensor:
    return on_rows(lambda rows: ops.leaky_relu(rows, 0.2), x)


def _add_residual(x: Tensor, residual: Tensor) -> Tensor:
    return on_rows(lambda x, residual: x + 0.2 * residual, x, residual)


class DenseBlock(nn.Module):
    """Each convolution reads the input and all that those before it gave."""

    def __init__(self, width: int, growth: int) -> None:
        self.convs = [_conv(width + i * growth, growth if i < 4 else width) for i in range(5)]

    def __call__(self, x: Tensor) -> Tensor:
        seen = x
        for conv in self.convs[:-1]:
            seen = ops.concat([seen, _leaky_relu(conv(seen))], axis=1)
        return _add_residual(x, self.convs[-1](seen))


class RrdbNet(nn.Module):
    reach = 64  # pixels around one that have a say in it. Farther ones do too, but too little to show.

    def __init__(self, width: int, growth: int, depth: int, doublings: int, unshuffle: int) -> None:
        """`unshuffle` is the side of the squares of pixels that it first packs into channels."""
        self.width = width
        self.multiple = unshuffle
        self.scale = 2**doublings // unshuffle
        self.conv_first = _conv(3 * unshuffle**2, width)
        self.body = [[DenseBlock(width, growth) for _ in range(3)] for _ in range(depth)]
        self.conv_body = _conv(width, width)
        self.conv_up = [_conv(width, width) for _ in range(doublings)]
        self.conv_hr = _conv(width, width)
        self.conv_last = _conv(width, 3)

    def __call__(self, pixels: Tensor) -> Tensor:
        x = first = self.conv_first(pixel_unshuffle(pixels, self.multiple))
        for dense_blocks in self.body:
            with block("rrdb"):
                x = _add_residual(x, apply_layers(dense_blocks, x))
        x = self.conv_body(x) + first
        for conv in self.conv_up:
            x = _leaky_relu(conv(ops.upsample(x, 2)))
        return self.conv_last(_leaky_relu(self.conv_hr(x)))


class PRelu(nn.Module):
    def __init__(self, channels: int) -> None:
        self.weight = nn.placeholder(channels)

    def __call__(self, x: Tensor) -> Tensor:
        slopes = ops.broadcast_to(self.weight, (x.shape[-1], len(self.weight))).reshape(-1)
        return on_rows(lambda rows: ops.relu(rows) - ops.relu(-rows) * slopes, x)


class CompactNet(nn.Module):
    """SRVGGNetCompact: plain convolutions find what to add to the nearest pixel."""

    multiple = 1

    def __init__(self, width: int, depth: int, scale: int) -> None:
        self.width = width
        self.scale = scale
        self.reach = depth + 2
        self.body: list[nn.Conv2d | PRelu] = []
        for in_channels in [3] + [width] * depth:
            self.body += [_conv(in_channels, width), PRelu(width)]
        self.body.append(_conv(width, 3 * scale**2))

    def __call__(self, pixels: Tensor) -> Tensor:
        return pixel_shuffle(apply_layers(self.body, pixels), self.scale) + ops.upsample(pixels, self.scale)
