"""Convolution in BF16 or INT8, with upsampling, bias and an addend fused in."""

import math
import struct

from sdrt.graph.dtypes import BF16, F32
from sdrt.graph.tensor import producer
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import convolution, native
from sdrt.kernels.cpu.narrow import in_bf16, narrow_first, supports_bf16
from sdrt.kernels.cpu.tiles import blocking as blocks
from sdrt.kernels.cpu.tiles.weights import INT8_PANELS, PANELS, PHASES
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_WIDEST_TASK = 64  # a picture that is wider is cut into tasks of half this
_LEAST_CHANNELS = 8  # fewer would leave most of a line empty
_LEAST_INT8_CHANNELS = 32  # which leaves out a network's first and last layers


def _supports(match: Match) -> bool:
    if not supports_bf16(match) or not convolution.supports_direct(match):
        return False
    attrs = match.attrs("conv2d")
    taps = math.prod(match["weight"].shape[2:])
    is_dense = attrs["dilation"] == (1, 1) and max(attrs["stride"]) <= 2
    return match.needs({"no dilation, and a stride of 1 or 2": is_dense, "fewer taps": taps <= blocks.MAX_STEPS})


def _preferred(match: Match) -> bool:
    """Without AMX, BF16 is only twice as quick as F32, and Winograd saves more than that."""
    suits_winograd = convolution.supports_winograd(match) and convolution.prefers_winograd(match)
    beats_winograd = native.has_amx() or _is_int8(match) or not suits_winograd
    return match.needs(
        {"more channels": match["x"].shape[1] >= _LEAST_CHANNELS, "AMX to beat Winograd": beats_winograd}
    )


def _is_int8(match: Match) -> bool:
    """Only a norm's result is rounded. In a residual stream, a few huge channels would wipe the rest out."""
    activation = producer(match["x"])
    if activation and activation.op.name == "transpose":  # a norm across channels has them last
        activation = producer(activation.present_inputs[0])
    if match.convolution != "int8" or match.has("upsample") or not activation or activation.op.name != "silu":
        return False
    norm = producer(activation.present_inputs[0])
    outputs, *summed = match["weight"].shape
    is_wide = min(outputs, summed[0]) >= _LEAST_INT8_CHANNELS and math.prod(summed) <= shared.MAX_INT8_DEPTH // 2
    return is_wide and norm is not None and norm.op.name.endswith("norm")


def _has_phases(match: Match) -> bool:
    attrs = match.attrs("conv2d")
    is_usual = attrs["stride"] == (1, 1) and attrs["padding"] == ((1, 1), (1, 1))
    return match.has("upsample") and is_usual and match["weight"].shape[2:] == (3, 3)


def _formats(match: Match) -> Formats:
    pictures = narrow_first(match, CHANNELS_LAST)
    weight = PHASES if _has_phases(match) else INT8_PANELS if _is_int8(match) else PANELS
    return {"x": pictures, "addend": Format(F32, CHANNELS_LAST), "weight": weight, 0: pictures}


@kernel("cpu.tile_conv2d", shared.CONVOLUTION, priority=30, supports=_supports, preferred=_preferred, formats=_formats)
def tile_convolution(match: Match) -> CFunction:
    shape = convolution.shape_of(match, BF16)  # `is_int8` overrules it
    has_phases = _has_phases(match)
    reach_y, reach_x = shape.kernel_y, shape.kernel_x
    if has_phases:
        shape = shape._replace(out_height=shape.height, out_width=shape.width, kernel_y=2, kernel_x=2, upsample=0)

    width = shape.out_width if shape.out_width <= _WIDEST_TASK else _WIDEST_TASK // 2
    row_sums = blocks.ceil_div(width, blocks.TILE_HEIGHT) * blocks.TILE_HEIGHT  # at most, for a row of the output

    def cut(samples: int, height: int) -> blocks.Cut:
        sizes = (shape.batch, shape.out_height, shape.out_width)
        regions = math.prod(map(blocks.ceil_div, sizes, (samples, height, width)))
        patch = ((height - 1) * shape.stride_y + reach_y) * ((width - 1) * shape.stride_x + reach_x)
        places = samples * patch + blocks.TILE_HEIGHT * shape.stride_x  # the last tile runs on past the end
        plane_bytes = (places | 1) * blocks.LINE_BYTES  # an odd count spreads the cache's sets
        row_blocks = regions * (4 if has_phases else 1)
        return blocks.Cut(samples * height * row_sums, row_blocks, plane_bytes, (samples, height))

    # A patch has its own range in INT8, so neither the batch nor the threads may have a say in its height.
    most_rows = blocks.MAX_ROWS // row_sums
    limits = [most_rows] if _is_int8(match) else [most_rows, most_rows // 2, most_rows // 4]
    cuts = {cut(1, blocks.even_part(shape.out_height, limit, 1)) for limit in limits}
    if whole_samples := most_rows // shape.out_height:
        cuts.add(cut(blocks.even_part(shape.batch, whole_samples, 1), shape.out_height))

    taps = shape.kernel_y * shape.kernel_x
    lines = blocks.ceil_div(shape.channels, blocks.LINE_BYTES if _is_int8(match) else blocks.LINE)
    chosen, columns = blocks.quickest_cut(match.device.processors, cuts, shape.out_channels, lines, taps)
    rows, _, plane_bytes, (samples, height) = chosen
    chunk = blocks.even_part(lines, blocks.MAX_STEPS // taps, 1)
    blocking = blocks.blocking(rows, columns, lines, chunk, plane_bytes)

    # `struct tile_conv_params`
    others = struct.pack(
        "8q", samples, height, width, plane_bytes, has_phases, _is_int8(match), *in_bf16(match, "x", 0)
    )
    return CFunction(native.tile_library().sdrt_tile_convolution, shape.packed() + blocking.state(match) + others)
