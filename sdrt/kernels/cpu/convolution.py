"""Convolution and linear layers on packed weights, with upsampling, bias and an addend folded in."""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import BF16, F16, F32, DType
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.formats import CHANNELS_LAST, Format, Layout
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

PANEL_WIDTH: int = library.sdrt_panel_width()
_WEIGHT_TYPES = [F32, F16, BF16]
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
        return struct.pack(f"{len(self) + 1}q", *self, _WEIGHT_TYPES.index(match.format("weight").dtype))


def _pack(dtype: DType, weight: NDArray[Any]) -> NDArray[Any]:
    """(out, in, *taps) to (panel, tap, in, PANEL_WIDTH), the last panel filled with zeros."""
    flat = weight.astype(dtype.numpy, copy=False).reshape(*weight.shape[:2], -1)
    padded = np.pad(flat, [(0, -len(flat) % PANEL_WIDTH), (0, 0), (0, 0)])
    return padded.reshape(-1, PANEL_WIDTH, *flat.shape[1:]).transpose(0, 3, 2, 1)


def _panels(match: Match) -> Layout:
    dtype = match["weight"].dtype if match["weight"].dtype in _WEIGHT_TYPES else F32
    return Layout(f"panels of {PANEL_WIDTH}", dtype, functools.partial(_pack, dtype))


def _convolution_formats(match: Match) -> Formats:
    pictures = Format(F32, CHANNELS_LAST)
    return {"x": pictures, "addend": pictures, "weight": _panels(match), 0: pictures}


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


@kernel(
    "cpu.linear",
    shared.LINEAR,
    priority=10,
    supports=lambda match: match.is_weight("weight") and shared.supports_linear(match),
    preferred=lambda match: not shared.is_packed(match["weight"]),  # stock ggml keeps those quantised, and is fast
    formats=lambda match: {"weight": _panels(match)},
    workspace=_COUNTER_BYTES,
)
def linear(match: Match) -> CFunction:
    out_channels, channels = match["weight"].shape
    rows = match["x"].size // channels
    shape = _Shape(1, rows, 1, channels, rows, 1, out_channels, addend_pixel=out_channels)
    return CFunction(library.sdrt_convolution, shape.state(match))
