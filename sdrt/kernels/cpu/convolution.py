"""Convolution on packed weights, with upsampling, bias and an addend fused in."""

import struct
from typing import NamedTuple

from sdrt.graph.dtypes import F32, DType
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.cpu.panels import WEIGHT_TYPES, panels
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel


class ConvShape(NamedTuple):
    """`struct conv_shape` in convolution.h."""

    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    out_channels: int
    kernel_y: int
    kernel_x: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    pad_top: int
    pad_left: int
    upsample: int
    addend_sample_stride: int
    addend_pixel_stride: int
    weight_type: int

    def packed(self) -> bytes:
        return struct.pack(f"{len(self)}q", *self)


def _formats(match: Match) -> Formats:
    pictures = Format(F32, CHANNELS_LAST)
    return {"x": pictures, "addend": pictures, "weight": panels(match["weight"]), 0: pictures}


def shape_of(match: Match, weight_type: DType | None = None) -> ConvShape:
    batch, channels, height, width = match["x"].shape
    _, out_channels, out_height, out_width = match.outputs[0].shape
    _, _, kernel_y, kernel_x = match["weight"].shape
    attrs = match.attrs("conv2d")
    (pad_top, _), (pad_left, _) = attrs["padding"]
    addend = shared.convolution_addend(match)
    assert addend is not None
    return ConvShape(
        batch=batch,
        height=height,
        width=width,
        channels=channels,
        out_height=out_height,
        out_width=out_width,
        out_channels=out_channels,
        kernel_y=kernel_y,
        kernel_x=kernel_x,
        stride_y=attrs["stride"][0],
        stride_x=attrs["stride"][1],
        dilation_y=attrs["dilation"][0],
        dilation_x=attrs["dilation"][1],
        pad_top=pad_top,
        pad_left=pad_left,
        upsample=match.has("upsample"),
        addend_sample_stride=addend.sample,
        addend_pixel_stride=addend.pixel,
        weight_type=WEIGHT_TYPES.index(weight_type or match.format("weight").dtype),
    )


def supports_direct(match: Match) -> bool:
    return match.needs({"a constant weight": match.is_weight("weight")}) and shared.supports_convolution(match)


def supports_winograd(match: Match) -> bool:
    attrs = match.attrs("conv2d")
    _, channels, *taps = match["weight"].shape
    is_dense = attrs["stride"] == attrs["dilation"] == (1, 1)
    needed = {"3x3 taps with no stride or dilation": is_dense and taps == [3, 3], "channels in 16s": channels % 16 == 0}
    return match.needs(needed) and supports_direct(match)


def prefers_winograd(match: Match) -> bool:
    """Say whether Winograd pays. The batch has no say, so that a picture is the same in any batch."""
    channels = match["x"].shape[1]
    _, out_channels, height, width = match.outputs[0].shape
    is_large = min(height, width) >= 3 and height * width >= 36
    return match.needs(
        {"36 pixels, in three rows and columns": is_large, "32 channels": min(channels, out_channels) >= 32}
    )


@kernel(
    "cpu.conv2d_winograd",
    shared.CONVOLUTION,
    priority=20,
    supports=supports_winograd,
    preferred=prefers_winograd,
    formats=_formats,
)
def winograd(match: Match) -> CFunction:
    state = shape_of(match).packed()
    match.scratch(library.sdrt_winograd_workspace(state, match.device.processors))
    return CFunction(library.sdrt_winograd, state)


@kernel("cpu.conv2d", shared.CONVOLUTION, priority=10, supports=supports_direct, formats=_formats)
def direct(match: Match) -> CFunction:
    return CFunction(library.sdrt_convolution, shape_of(match).packed())
