"""Channels-last convolution as an implicit product, with upsampling, bias and an addend folded in."""

import triton
import triton.language as tl

from sdrt.graph.dtypes import F32
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import either, finish, multiply_add, tile_of, unnarrowed
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch


@triton.jit(do_not_specialize=["M", "height", "width", "out_height", "out_width"])
def convolution(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    addend_sample: tl.tensor,
    addend_pixel: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    PAD: tl.constexpr,
    UPSAMPLE: tl.constexpr,
    COMPUTE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """A row is an output pixel. Each step of the sum takes BK channels of one tap. Pairs are (y, x)."""
    rows, columns = tile_of(M, N, BM, BN)
    sample, position = rows // (out_height * out_width), rows % (out_height * out_width)
    top = position // out_width * STRIDE[0] - PAD[0]
    left = position % out_width * STRIDE[1] - PAD[1]
    w += columns[None, :] * (TAPS[0] * TAPS[1] * C)
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(C, BK) * (TAPS[0] * TAPS[1])):
        tap = step % (TAPS[0] * TAPS[1])
        channels = step // (TAPS[0] * TAPS[1]) * BK + tl.arange(0, BK)
        at_y = (top + tap // TAPS[1] * DILATION[0]) >> UPSAMPLE
        at_x = (left + tap % TAPS[1] * DILATION[1]) >> UPSAMPLE
        inside = (rows < M) & (at_y >= 0) & (at_y < height) & (at_x >= 0) & (at_x < width)
        pixels = ((sample * height + at_y) * width + at_x) * C
        a = tl.load(x + pixels[:, None] + channels[None, :], inside[:, None] & (channels < C)[None, :], 0.0)
        b = tl.load(w + tap * C + channels[:, None], (columns < N)[None, :] & (channels < C)[:, None], 0.0)
        total = multiply_add(a, b, total, COMPUTE)
    finish(total, out, bias, addend, sample * addend_sample + position * addend_pixel, rows, columns, M, N)


def _formats(match: Match) -> Formats:
    compute = match.product_type("x", "weight")
    return {
        "x": either([compute, *unnarrowed(match["x"])], CHANNELS_LAST),
        "weight": Format(common.weight_type(match["weight"], compute), CHANNELS_LAST),
        "addend": either(unnarrowed(match.inputs["addend"]), CHANNELS_LAST),
        0: either([F32, compute], CHANNELS_LAST),
    }


@common.gpu_kernel("conv2d", shared.CONVOLUTION, supports=shared.supports_convolution, formats=_formats)
def conv2d(match: Match) -> TritonLaunch:
    x, out, attrs = match["x"], match.outputs[0], match.attrs("conv2d")
    compute, sizes = match.product_type("x", "weight"), (out.size // out.shape[1], out.shape[1], x.shape[1])
    arguments = (
        *map(match.pointer, ("x", "weight", "bias", "addend")),
        match.pointer(0),
        *(*sizes, *x.shape[2:], *out.shape[2:], *(shared.convolution_addend(match) or ())),
        *(match["weight"].shape[2:], attrs["stride"], attrs["dilation"], tuple(pad[0] for pad in attrs["padding"])),
        *(int(match.has("upsample")), common.TRITON_TYPES[compute]),
    )
    return common.first_that_fits(
        common.product_tiles(match, compute, *sizes),
        lambda tile: TritonLaunch(match, convolution, [tile.programs(*sizes[:2])], *arguments, **tile._asdict()),
    )
