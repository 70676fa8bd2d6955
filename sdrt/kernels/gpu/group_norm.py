"""Channels-last group norm, with SiLU where one follows. Statistics are kept in F32."""

import triton
import triton.language as tl

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import either, unnarrowed
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch

_TILE = 4096  # values that a program holds at once
_ONE_PROGRAM = 16384  # a group up to this size is done by one program, in one launch
_MAX_CHUNKS = 256


@triton.jit(do_not_specialize=["pixels", "chunk", "chunks", "groups"])
def normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    chunk: tl.tensor,
    chunks: tl.tensor,
    groups: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
    CHUNKS: tl.constexpr,
    SUM: tl.constexpr,
    APPLY: tl.constexpr,
) -> None:
    """A program has one chunk of the pixels of one group. With several chunks, SUM and APPLY are two launches."""
    pair, first = tl.program_id(0), tl.program_id(1) * chunk
    last, channels = tl.minimum(first + chunk, pixels), groups * WIDTH
    rows, lanes = tl.arange(0, BP), tl.arange(0, BC)
    columns = pair % groups * WIDTH + lanes
    offsets = (pair // groups * pixels + rows[:, None]) * channels + columns[None, :]

    # Sums are taken about the first tile's mean, so that a large mean does not swamp the variance.
    head = tl.load(x + offsets, (rows < pixels)[:, None] & (lanes < WIDTH)[None, :], 0.0).to(tl.float32)
    origin = tl.sum(head) / (tl.minimum(pixels, BP) * WIDTH)
    if SUM:
        sums, squares = tl.zeros((BP, BC), tl.float32), tl.zeros((BP, BC), tl.float32)
        for start in range(first, last, BP):
            inside = (rows < last - start)[:, None] & (lanes < WIDTH)[None, :]
            values = tl.where(inside, tl.load(x + offsets + start * channels, inside).to(tl.float32) - origin, 0.0)
            sums, squares = sums + values, squares + values * values
        total, square = tl.sum(sums), tl.sum(squares)
    else:
        each = tl.arange(0, CHUNKS)
        total = tl.sum(tl.load(partials + (pair * chunks + each) * 2, each < chunks, 0.0))
        square = tl.sum(tl.load(partials + (pair * chunks + each) * 2 + 1, each < chunks, 0.0))

    if APPLY:
        shift = total / (pixels * WIDTH)
        scale = tl.full((BC,), 1.0, tl.float32) * tl.rsqrt(
            tl.maximum(square / (pixels * WIDTH) - shift * shift, 0.0) + eps
        )
        if weight is not None:
            scale *= tl.load(weight + columns, lanes < WIDTH, 0.0)
        for start in range(first, last, BP):
            inside = (rows < last - start)[:, None] & (lanes < WIDTH)[None, :]
            y = (tl.load(x + offsets + start * channels, inside).to(tl.float32) - origin - shift) * scale[None, :]
            if bias is not None:
                y += tl.load(bias + columns, lanes < WIDTH, 0.0)[None, :]
            if SILU:
                y *= tl.sigmoid(y)
            tl.store(out + offsets + start * channels, y.to(out.dtype.element_ty), inside)
    else:
        tl.store(partials + (pair * chunks + tl.program_id(1)) * 2, total)
        tl.store(partials + (pair * chunks + tl.program_id(1)) * 2 + 1, square)


def _formats(match: Match) -> Formats:
    x, order = match["x"], shared.channels_last(match["x"].shape).order
    return {"x": either(unnarrowed(x), order), 0: either([match.product_type("x"), *unnarrowed(x)], order)}


def _width(match: Match) -> int:
    return int(match["x"].shape[1] // match.attrs("group_norm")["groups"])


@common.gpu_kernel("group_norm", shared.GROUP_NORM, supports=lambda match: _width(match) <= _TILE, formats=_formats)
def group_norm(match: Match) -> list[TritonLaunch]:
    x, attrs, width = match["x"], match.attrs("group_norm"), _width(match)
    pixels, pairs = x.size // (len(x) * x.shape[1]), len(x) * attrs["groups"]
    lanes = triton.next_power_of_2(width)
    rows = min(_TILE // lanes, triton.next_power_of_2(pixels))
    chunk = max(_ONE_PROGRAM // lanes, triton.cdiv(pixels, _MAX_CHUNKS * rows) * rows)
    chunks = triton.cdiv(pixels, chunk)
    arguments = (
        *map(match.pointer, ("x", "weight", "bias")),
        match.pointer(0),
        match.scratch(pairs * chunks * 8) if chunks > 1 else None,
        *(attrs["eps"], pixels, chunk, chunks, attrs["groups"], width, match.has("silu"), rows, lanes, _MAX_CHUNKS),
    )
    phases = [(True, True)] if chunks == 1 else [(True, False), (False, True)]
    warps = 8 if rows * lanes >= _TILE else 4
    return [TritonLaunch(match, normalise, (pairs, chunks), *arguments, *phase, num_warps=warps) for phase in phases]
