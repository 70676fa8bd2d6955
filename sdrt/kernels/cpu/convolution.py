"""Convolution on packed weights, with upsampling, bias and an addend folded in."""

import struct
from typing import NamedTuple

from sdrt.graph.dtypes import F32
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.cpu.panels import WEIGHT_TYPES, panels
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_COUNTER_BYTES = 64


class _Shape(NamedTuple):
    """`struct convolution` in convolution.h."""

    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    out_channels: int
    kernel_y: int = 1
    kernel_x: int = 1
    stride_y: int = 1
    stride_x: int = 1
    dilation_y: int = 1
    dilation_x: int = 1
    pad_top: int = 0
    pad_left: int = 0
    upsample: int = 0
    addend_sample: int = 0
    addend_pixel: int = 0

    def state(self, match: Match) -> bytes:
        return struct.pack(f"{len(self) + 1}q", *self, WEIGHT_TYPES.index(match.format("weight").dtype))


def _convolution_formats(match: Match) -> Formats:
    pictures = Format(F32, CHANNELS_LAST)
    return {"x": pictures, "addend": pictures, "weight": panels(match["weight"]), 0: pictures}


def _convolution_shape(match: Match) -> _Shape:
    (batch, channels, *size), (_, out_channels, *out_size) = match["x"].shape, match.outputs[0].shape
    attrs = match.attrs("conv2d")
    fields = (
        *(batch, *size, channels, *out_size, out_channels),
        *(*match["weight"].shape[2:], *attrs["stride"], *attrs["dilation"]),
        *(before for before, _ in attrs["padding"]),
        *(match.has("upsample"), *(shared.convolution_addend(match) or ())),
    )
    return _Shape(*fields)


def _supports_direct(match: Match) -> bool:
    return match.is_weight("weight") and shared.supports_convolution(match)


def _supports_winograd(match: Match) -> bool:
    attrs, (_, channels, *taps) = match.attrs("conv2d"), match["weight"].shape
    dense = attrs["stride"] == attrs["dilation"] == (1, 1)
    return dense and taps == [3, 3] and channels % 16 == 0 and _supports_direct(match)


def _winograd_pays(match: Match) -> bool:
    """The batch has no say, so that a picture comes out the same in any batch."""
    _, out_channels, height, width = match.outputs[0].shape
    return min(height, width) >= 3 and height * width >= 36 and min(out_channels, match["x"].shape[1]) >= 32


@kernel(
    "cpu.conv2d_winograd",
    shared.CONVOLUTION,
    priority=20,
    supports=_supports_winograd,
    preferred=_winograd_pays,
    formats=_convolution_formats,
)
def winograd(match: Match) -> CFunction:
    state = _convolution_shape(match).state(match)
    match.scratch(library.sdrt_winograd_workspace(state, match.device.processors))
    return CFunction(library.sdrt_winograd, state)


@kernel(
    "cpu.conv2d",
    shared.CONVOLUTION,
    priority=10,
    supports=_supports_direct,
    formats=_convolution_formats,
    workspace=_COUNTER_BYTES,
)
def direct(match: Match) -> CFunction:
    return CFunction(library.sdrt_convolution, _convolution_shape(match).state(match))
