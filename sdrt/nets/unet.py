"""What all UNets share: the way down through the resolutions, and up with skip connections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sdrt import nn, ops
from sdrt.errors import ModelError
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import AttentionLayer, Downsample, Resnet, ResnetStack, TimeEmbedding, Upsample
from sdrt.nets.staged import StagedNetwork


@dataclass(frozen=True)
class UNetConfig:
    sample_size: int | Sequence[int] | None = None
    in_channels: int = 3
    out_channels: int = 3
    block_out_channels: Sequence[int] = ()
    down_block_types: Sequence[str] = ()
    up_block_types: Sequence[str] = ()
    layers_per_block: int = 2
    norm_num_groups: int = 32
    norm_eps: float = 1e-5
    downsample_padding: int = 1
    center_input_sample: bool = False
    time_embedding_dim: int | None = None
    time_cond_proj_dim: int | None = None
    flip_sin_to_cos: bool = True
    freq_shift: float = 0

    @property
    def time_width(self) -> int:
        return self.time_embedding_dim or 4 * self.block_out_channels[0]

    def check_blocks(self, prefix: str) -> None:
        """Refuse block types other than the plain ones and those with `prefix`, such as "Attn"."""
        for block_type in (*self.down_block_types, *self.up_block_types):
            if block_type.removeprefix(prefix) not in ("DownBlock2D", "UpBlock2D"):
                raise ModelError(f"the UNet has a block of type {block_type}; sdrt runs plain and {prefix} blocks")

    def resnet(self, in_channels: int, out_channels: int) -> Resnet:
        return Resnet(in_channels, out_channels, self.time_width, self.norm_num_groups, self.norm_eps)

    def sinusoids(self, values: Tensor, size: int) -> Tensor:
        """Encode each value as `size` sines and cosines: diffusers' Timesteps."""
        return ops.timestep_embedding(values, size, shift=self.freq_shift, cos_first=self.flip_sin_to_cos)


class UNetState(NamedTuple):
    x: Tensor  # (batch, channels, height, width)
    time: Tensor  # the time embedding, after its SiLU
    context: Any  # what cross-attention reads, if there is any
    skips: tuple[Tensor, ...] = ()  # between `run_down` and `run_up`; the finest comes first


MakeAttention = Callable[[int], AttentionLayer]  # for a level, the finest being 0


class UNetEncoder(nn.Module):
    """The way down and the middle: the half of a UNet that a ControlNet repeats."""

    def __init__(
        self,
        config: UNetConfig,
        make_attention: MakeAttention,
        mid_attentions: Sequence[AttentionLayer],
    ) -> None:
        widths = config.block_out_channels
        self.center_input = config.center_input_sample
        self.time_embedding = TimeEmbedding(widths[0], config.time_width, config.time_cond_proj_dim)
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)

        channels = widths[0]  # of the residual stream, at this point of the network
        self.skip_channels = [channels]
        self.down_blocks: list[ResnetStack] = []
        for level, (width, block_type) in enumerate(zip(widths, config.down_block_types, strict=True)):
            resnets = []
            for _ in range(config.layers_per_block):
                resnets.append(config.resnet(channels, width))
                channels = width
                self.skip_channels.append(channels)
            down_block = _stack(resnets, block_type, make_attention, level)
            if level != len(widths) - 1:
                down_block.downsamplers = [Downsample(channels, config.downsample_padding)]
                self.skip_channels.append(channels)
            self.down_blocks.append(down_block)

        self.mid_block = ResnetStack([config.resnet(channels, channels) for _ in range(2)], mid_attentions)

    def embed_sample(self, sample: Tensor, time_embedding: Tensor, context: Any = None) -> UNetState:
        """Run the first convolution, and gather what the blocks will read."""
        time = ops.silu(time_embedding)
        if self.center_input:
            sample = 2 * sample - 1
        return UNetState(self.conv_in(sample), time, context)

    def run_down(self, state: UNetState) -> UNetState:
        """Run the down blocks and the mid block, and keep the skip connections in the state."""
        x = state.x
        skips = [x]
        for down_block in self.down_blocks:
            for layer in down_block.layers(state.time, state.context):
                x = layer(x)
                skips.append(x)
        x = self.mid_block(x, state.time, state.context)
        return state._replace(x=x, skips=tuple(skips))


def _stack(resnets: list[Resnet], block_type: str, make_attention: MakeAttention, level: int) -> ResnetStack:
    return ResnetStack(resnets, [make_attention(level) for _ in resnets] if "Attn" in block_type else [])


class UNet(UNetEncoder, StagedNetwork[UNetState]):
    """A subclass supplies the attention layers, and an `embed` that ends in `embed_sample`."""

    def __init__(
        self,
        config: UNetConfig,
        make_attention: MakeAttention,
        mid_attentions: Sequence[AttentionLayer],
    ) -> None:
        super().__init__(config, make_attention, mid_attentions)
        widths = config.block_out_channels
        channels = widths[-1]
        skip_channels = list(self.skip_channels)
        self.up_blocks: list[ResnetStack] = []
        for level, block_type in zip(reversed(range(len(widths))), config.up_block_types, strict=True):
            resnets = []
            for _ in range(config.layers_per_block + 1):
                resnets.append(config.resnet(channels + skip_channels.pop(), widths[level]))
                channels = widths[level]
            up_block = _stack(resnets, block_type, make_attention, level)
            if level != 0:
                up_block.upsamplers = [Upsample(channels)]
            self.up_blocks.append(up_block)

        self.conv_norm_out = nn.GroupNorm(config.norm_num_groups, channels, config.norm_eps)
        self.conv_out = nn.Conv2d(channels, config.out_channels, 3, padding=1)

    def run_blocks(self, state: UNetState) -> UNetState:
        return self.run_up(self.run_down(state))

    def run_up(self, state: UNetState) -> UNetState:
        """Run the up blocks, each of whose resnets takes one skip connection."""
        x = state.x
        skips = list(state.skips)
        for up_block in self.up_blocks:
            for i in range(len(up_block.resnets)):
                x = ops.concat([x, skips.pop()], axis=1)
                x = up_block.run_layer(i, x, state.time, state.context)
            for upsample in up_block.upsamplers:
                x = upsample(x, skips[-1].shape[2:])  # an odd side was rounded up on the way down
        return state._replace(x=x, skips=())

    def finish(self, state: UNetState) -> Tensor:
        return self.conv_out(ops.silu(self.conv_norm_out(state.x)))
