"""Convolution in BF16, with upsampling, bias and an addend fused in."""

import math
import struct

from sdrt.graph.dtypes import F32
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import convolution, native
from sdrt.kernels.cpu.narrow import in_bf16, multiplies_in_bf16, narrow_first
from sdrt.kernels.cpu.tiles import blocking as blocks
from sdrt.kernels.cpu.tiles.weights import PANELS, PHASES
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_WIDEST_TASK = 64  # a picture that is wider is cut into tasks of half this
_LEAST_CHANNELS = 8  # fewer would leave most of a line empty


def _supports(match: Match) -> bool:
    if not multiplies_in_bf16(match) or not convolution.supports_direct(match):
        return False
    attrs = match.attrs("conv2d")
    taps = math.prod(match["weight"].shape[2:])
    return attrs["dilation"] == (1, 1) and max(attrs["stride"]) <= 2 and taps <= blocks.MAX_STEPS


def _preferred(match: Match) -> bool:
    """Without AMX, BF16 is only twice as quick as F32, and Winograd saves more than that."""
    suits_winograd = convolution.supports_winograd(match) and convolution.prefers_winograd(match)
    return match["x"].shape[1] >= _LEAST_CHANNELS and (native.has_amx() or not suits_winograd)


def _has_phases(match: Match) -> bool:
    attrs = match.attrs("conv2d")
    is_usual = attrs["stride"] == (1, 1) and attrs["padding"] == ((1, 1), (1, 1))
    return match.has("upsample") and is_usual and match["weight"].shape[2:] == (3, 3)


def _formats(match: Match) -> Formats:
    pictures = narrow_first(match, CHANNELS_LAST)
    weight = PHASES if _has_phases(match) else PANELS
    return {"x": pictures, "addend": Format(F32, CHANNELS_LAST), "weight": weight, 0: pictures}


@kernel("cpu.tile_conv2d", shared.CONVOLUTION, priority=30, supports=_supports, preferred=_preferred, formats=_formats)
def tile_convolution(match: Match) -> CFunction:
    shape = convolution.shape_of(match)
    has_phases = _has_phases(match)
    reach_y, reach_x = shape.kernel_y, shape.kernel_x
    if has_phases:
        shape = shape._replace(out_height=shape.height, out_width=shape.width, kernel_y=2, kernel_x=2, upsample=0)

    width = shape.out_width if shape.out_width <= _WIDEST_TASK else _WIDEST_TASK // 2
    row_sums = blocks.ceil_div(width, blocks.TILE_HEIGHT) * blocks.TILE_HEIGHT  # at most, for a row of the output
    height = blocks.even_part(shape.batch * shape.out_height, blocks.MAX_ROWS // row_sums, 1)
    regions = blocks.ceil_div(shape.batch * shape.out_height, height) * blocks.ceil_div(shape.out_width, width)

    # Each sample in a patch has its own padding, and the last tile runs on past the patch's end.
    samples = 1 if shape.out_height % height == 0 else min(blocks.ceil_div(height, shape.out_height) + 1, shape.batch)
    patch_height = (height - samples) * min(shape.stride_y, reach_y) + samples * reach_y
    places = patch_height * ((width - 1) * shape.stride_x + reach_x) + blocks.TILE_HEIGHT * shape.stride_x
    plane_bytes = (places | 1) * blocks.LINE_BYTES

    lines = blocks.ceil_div(shape.channels, blocks.LINE)
    chunk = blocks.even_part(lines, blocks.MAX_STEPS // (shape.kernel_y * shape.kernel_x), 1)
    row_blocks = regions * (4 if has_phases else 1)
    columns = blocks.block_columns(match, shape.out_channels, row_blocks, blocks.can_keep_input(lines, plane_bytes))
    blocking = blocks.blocking(height * row_sums, columns, lines, chunk, plane_bytes)

    # `struct tile_conv_params`
    others = struct.pack("6q", height, width, plane_bytes, has_phases, *in_bf16(match, "x", 0))
    return CFunction(native.tile_library().sdrt_tile_convolution, shape.packed() + blocking.state(match) + others)
