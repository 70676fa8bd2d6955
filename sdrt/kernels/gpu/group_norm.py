"""Channels-last group norm, with SiLU where one follows. Statistics are kept in F32."""

from typing import Any

import triton
import triton.language as tl

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import either, unnarrowed
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate, Race, size_class

_TILE = 4096  # values that a program holds at once
_ONE_PROGRAM = 1 << 17  # a group up to this size may be done by one program, in one launch
_MAX_CHUNKS = 512


@triton.jit
def _finish(x: tl.tensor, out: tl.tensor, inside: tl.tensor, SILU: tl.constexpr) -> None:
    tl.store(out, (x * tl.sigmoid(x) if SILU else x).to(out.dtype.element_ty), inside)


@triton.jit
def _sums(
    x: tl.tensor, origin: tl.tensor, lanes_inside: tl.tensor, first: tl.tensor, last: tl.tensor, channels: tl.tensor
) -> Any:
    """Of the values and their squares, taken about an origin so that a large mean does not swamp the variance."""
    sums, squares, rows = tl.zeros(x.shape, tl.float32), tl.zeros(x.shape, tl.float32), tl.arange(0, x.shape[0])
    for start in range(first, last, x.shape[0]):
        inside = (rows < last - start)[:, None] & lanes_inside
        values = tl.where(inside, tl.load(x + start * channels, inside).to(tl.float32) - origin, 0.0)
        sums, squares = sums + values, squares + values * values
    return tl.sum(sums, 0), tl.sum(squares, 0)


@triton.jit
def _scale_and_shift(
    variance: tl.tensor, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, inside: tl.tensor, eps: tl.tensor
) -> Any:
    scale = tl.full(columns.shape, 1.0, tl.float32) * tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    if weight is not None:
        scale *= tl.load(weight + columns, inside, 0.0)
    return scale, tl.zeros(columns.shape, tl.float32) if bias is None else tl.load(bias + columns, inside, 0.0)


@triton.jit(do_not_specialize=["pixels"])
def whole_group(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The grid is (samples, groups)."""
    rows, lanes = tl.arange(0, BP), tl.arange(0, BC)
    columns, lanes_inside = tl.program_id(1) * WIDTH + lanes, (lanes < WIDTH)[None, :]
    offsets = (tl.program_id(0) * pixels + rows[:, None]) * channels + columns[None, :]
    head = tl.load(x + offsets, (rows < pixels)[:, None] & lanes_inside, 0.0).to(tl.float32)
    origin = tl.sum(head) / (tl.minimum(pixels, BP) * WIDTH)
    sums, squares = _sums(x + offsets, origin, lanes_inside, 0, pixels, channels)
    mean = tl.sum(sums) / (pixels * WIDTH)
    scale, shift = _scale_and_shift(
        tl.sum(squares) / (pixels * WIDTH) - mean * mean, weight, bias, columns, lanes < WIDTH, eps
    )
    for start in range(0, pixels, BP):
        inside = (rows < pixels - start)[:, None] & lanes_inside
        centred = tl.load(x + offsets + start * channels, inside).to(tl.float32) - origin - mean
        _finish(centred * scale[None, :] + shift[None, :], out + offsets + start * channels, inside, SILU)


@triton.jit(do_not_specialize=["pixels", "chunk"])
def measure(
    x: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    chunk: tl.tensor,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The grid is (samples, chunks of pixels, runs of channels). Writes each channel's mean and sum of deviations²."""
    sample, first, columns = tl.program_id(0), tl.program_id(1) * chunk, tl.program_id(2) * BC + tl.arange(0, BC)
    last, inside = tl.minimum(first + chunk, pixels), columns < channels
    x += sample * pixels * channels + columns
    origin = tl.load(x + first * channels, inside, 0.0).to(tl.float32)
    tile = x[None, :] + tl.arange(0, BP)[:, None] * channels
    sums, squares = _sums(tile, origin[None, :], inside[None, :], first, last, channels)
    partials += (sample * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + columns
    tl.store(partials, origin + sums / (last - first), inside)
    tl.store(partials + channels, squares - sums * sums / (last - first), inside)


@triton.jit(do_not_specialize=["pixels", "chunk"])
def summarise(
    partials: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    chunk: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The grid is (samples, groups). Writes each channel's mean, scale and shift."""
    each, lanes = tl.arange(0, CHUNKS)[:, None], tl.arange(0, BC)
    columns, inside = tl.program_id(1) * WIDTH + lanes, (each * chunk < pixels) & (lanes < WIDTH)[None, :]
    partials += (tl.program_id(0) * tl.cdiv(pixels, chunk) + each) * 2 * channels + columns[None, :]
    means, shares = (
        tl.load(partials, inside, 0.0),
        tl.where(inside, tl.minimum(pixels - each * chunk, chunk) / pixels / WIDTH, 0.0),
    )
    mean = tl.sum(means * shares)
    within = tl.load(partials + channels, inside, 0.0) / pixels / WIDTH
    scale, shift = _scale_and_shift(
        tl.sum(within + shares * (means - mean) * (means - mean)), weight, bias, columns, lanes < WIDTH, eps
    )
    factors += tl.program_id(0) * 3 * channels + columns
    tl.store(factors, mean, lanes < WIDTH)
    tl.store(factors + channels, scale, lanes < WIDTH)
    tl.store(factors + 2 * channels, shift, lanes < WIDTH)


@triton.jit(do_not_specialize=["pixels"])
def apply(
    x: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    SILU: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    across = tl.cdiv(channels, BC)
    rows, columns = (
        tl.program_id(0) // across * BP + tl.arange(0, BP),
        (tl.program_id(0) % across * BC + tl.arange(0, BC))[None, :],
    )
    offsets, present = (tl.program_id(1) * pixels + rows[:, None]) * channels + columns, columns < channels
    inside, factors = (rows < pixels)[:, None] & present, factors + tl.program_id(1) * 3 * channels + columns
    centred = tl.load(x + offsets, inside).to(tl.float32) - tl.load(factors, present)
    _finish(
        centred * tl.load(factors + channels, present) + tl.load(factors + 2 * channels, present),
        out + offsets,
        inside,
        SILU,
    )


def _formats(match: Match) -> Formats:
    x, order, compute = match["x"], shared.channels_last(match["x"].shape).order, match.product_type("x")
    read = unnarrowed(x) if match.precise else [*unnarrowed(x), compute]
    return {"x": either(read, order), 0: either([compute, *unnarrowed(x)], order)}


def _width(match: Match) -> int:
    return int(match["x"].shape[1] // match.attrs("group_norm")["groups"])


def _supports(match: Match) -> bool:
    return _width(match) <= _TILE and max(match["x"].shape[:2]) <= 65535


@common.gpu_kernel("group_norm", shared.GROUP_NORM, supports=_supports, formats=_formats)
def group_norm(match: Match) -> Race:
    (batch, channels, *_), attrs, width = match["x"].shape, match.attrs("group_norm"), _width(match)
    pixels, lanes, silu = match["x"].size // (batch * channels), triton.next_power_of_2(width), match.has("silu")
    (x, *affine), out, by_group = (
        map(match.pointer, ("x", "weight", "bias")),
        match.pointer(0),
        (batch, attrs["groups"]),
    )
    run = min(triton.next_power_of_2(channels), 128 if channels % 128 == 0 else 64)
    tile, runs = (_TILE // run, run), triton.cdiv(channels, run)
    most = max(min(triton.cdiv(4 * match.device.processors, batch * runs), _MAX_CHUNKS, 4 * _TILE // lanes), 1)
    chunk = triton.cdiv(pixels, most * tile[0]) * tile[0]
    chunks = triton.cdiv(pixels, chunk)
    partials, factors = match.scratch(batch * chunks * channels * 8), match.scratch(batch * channels * 12)

    def in_one_launch() -> list[TritonLaunch]:
        rows = min(_TILE // lanes, triton.next_power_of_2(pixels))
        arguments = (x, *affine, out, attrs["eps"], pixels, channels, width, silu, rows, lanes)
        return [TritonLaunch(match, whole_group, by_group, *arguments, num_warps=8 if rows * lanes >= _TILE else 4)]

    def in_three() -> list[TritonLaunch]:
        sizes = (pixels, channels, chunk, width, triton.next_power_of_2(chunks), lanes)
        return [
            TritonLaunch(
                match, measure, (batch, chunks, runs), x, partials, pixels, channels, chunk, *tile, num_warps=8
            ),
            TritonLaunch(match, summarise, by_group, partials, *affine, factors, attrs["eps"], *sizes),
            TritonLaunch(
                match,
                apply,
                (triton.cdiv(pixels, tile[0]) * runs, batch),
                x,
                factors,
                out,
                pixels,
                channels,
                silu,
                *tile,
            ),
        ]

    ways = [
        Candidate("three launches", in_three),
        *[Candidate("one launch", in_one_launch)] * (pixels * lanes <= _ONE_PROGRAM),
    ]
    return Race(
        match,
        ("group_norm", batch, size_class(pixels), channels, width),
        ways[:: -1 if pixels * lanes <= 4 * _TILE else 1],
    )
