"""The body that UNets share: down through the resolutions, and up again with what was kept on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sdrt import nn, ops
from sdrt.errors import ModelError
from sdrt.graph.tensor import Tensor
from sdrt.nets.layers import Downsample, Resnet, Stage, TimeEmbedding, Upsample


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

    def check_blocks(self, attending: str) -> None:
        for kind in (*self.down_block_types, *self.up_block_types):
            if kind.removeprefix(attending) not in ("DownBlock2D", "UpBlock2D"):
                raise ModelError(f"the UNet has a block of type {kind}; sdrt runs plain and {attending} blocks")

    def waves(self, values: Tensor, size: int) -> Tensor:
        return ops.timestep_embedding(values, size, shift=self.freq_shift, cos_first=self.flip_sin_to_cos)


Attention = Callable[..., Tensor]


class UNet(nn.Module):
    def __init__(self, c: UNetConfig, attention: Callable[[int], Attention], middle: Sequence[Attention]) -> None:
        """`attention` makes one for a level, the finest being 0."""
        widths, depth = c.block_out_channels, c.layers_per_block

        def stage(level: int, inputs: Sequence[int], kind: str) -> Stage:
            resnets = [Resnet(each, widths[level], c.time_width, c.norm_num_groups, c.norm_eps) for each in inputs]
            return Stage(resnets, (attention(level) for _ in inputs if "Attn" in kind))

        self.centred = c.center_input_sample
        self.time_embedding = TimeEmbedding(widths[0], c.time_width, c.time_cond_proj_dim)
        self.conv_in = nn.Conv2d(c.in_channels, widths[0], 3, padding=1)

        skips = [widths[0]]  # the widths of what the way down keeps for the way up
        self.down_blocks: list[Stage] = []
        for level, (width, kind) in enumerate(zip(widths, c.down_block_types, strict=True)):
            self.down_blocks.append(stage(level, [skips[-1], *[width] * (depth - 1)], kind))
            skips += [width] * depth
            if level + 1 < len(widths):
                self.down_blocks[-1].downsamplers = [Downsample(width, c.downsample_padding)]
                skips.append(width)

        below = widths[-1]
        self.mid_block = Stage(stage(-1, [below] * 2, "plain").resnets, middle)

        self.up_blocks: list[Stage] = []
        for level, kind in zip(reversed(range(len(widths))), c.up_block_types, strict=True):
            self.up_blocks.append(
                stage(level, [each + skips.pop() for each in (below, *[widths[level]] * depth)], kind)
            )
            below = widths[level]
            self.up_blocks[-1].upsamplers = [Upsample(below)] if level else []

        self.conv_norm_out = nn.GroupNorm(c.norm_num_groups, widths[0], c.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], c.out_channels, 3, padding=1)

    def body(self, x: Tensor, embedding: Tensor, *context: Tensor) -> Tensor:
        time = ops.silu(embedding)
        skips = [x := self.conv_in(2 * x - 1 if self.centred else x)]
        for stage in self.down_blocks:
            for i in range(len(stage.resnets)):
                skips.append(x := stage.layer(i, x, time, *context))
            for downsample in stage.downsamplers:
                skips.append(x := downsample(x))

        x = self.mid_block(x, time, *context)

        for stage in self.up_blocks:
            for i in range(len(stage.resnets)):
                x = stage.layer(i, ops.concat([x, skips.pop()], 1), time, *context)
            for upsample in stage.upsamplers:
                x = upsample(x, skips[-1].shape[2:])  # an odd side was rounded up on the way down

        return self.conv_out(ops.silu(self.conv_norm_out(x)))
