"""Channels-last convolution as an implicit product, with upsampling, bias and an addend folded in.

Doubling the size and then convolving by 3x3 is done as four 2x2 convolutions, one for each parity of the result's
pixels, which takes 4/9 of the multiplications.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from sdrt.graph.dtypes import BF16, F16, F32
from sdrt.graph.tensor import producer
from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.formats import CHANNELS_LAST, Format
from sdrt.kernels.gpu import common, cudnn, f16_range
from sdrt.kernels.gpu.common import Tile, corner_of, either, multiply_add, unnarrowed
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate, Race, size_class

_MAX_SPLITS = 16
_BLOCK = 1024
_RESIDENT_TILES = (Tile(128, 128, 64, 4, 3, 2), Tile(256, 128, 64, 8, 3, 1), Tile(128, 64, 64, 4, 4, 2))


@triton.jit(do_not_specialize=["batch", "height", "width", "out_height", "out_width", "splits", "step"])
def convolution(
    x: tl.tensor,
    maxima: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    addend_sample: tl.tensor,
    addend_pixel: tl.tensor,
    splits: tl.tensor,
    step: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    PAD: tl.constexpr,
    UPSAMPLE: tl.constexpr,
    PARITIES: tl.constexpr,
    COMPUTE: tl.constexpr,
    TMA: tl.constexpr,
    PATCH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """A tile's rows are a PATCH of (samples, y, x). Each step of the sum takes BK channels of one tap.

    Pairs are (y, x). With several `splits`, each does a share of the sum and writes a picture of its own.
    With `maxima`, x is scaled into F16's range: here if it is F32, and otherwise beforehand.
    """
    shrink = 1.0 if maxima is None else f16_range.factor(maxima)
    SPREAD: tl.constexpr = 2 if PARITIES == 4 else 1
    AREA: tl.constexpr = TAPS[0] * TAPS[1]
    down, across = tl.cdiv(out_height // SPREAD, PATCH[1]), tl.cdiv(out_width // SPREAD, PATCH[2])
    patches, steps = tl.cdiv(batch, PATCH[0]) * down * across, tl.cdiv(C, BK) * AREA
    if TMA:
        pictures = tl.make_tensor_descriptor(
            x, [batch, height, width, C], [height * width * C, width * C, C, 1], [PATCH[0], PATCH[1], PATCH[2], BK]
        )
        filters = tl.make_tensor_descriptor(w, [PARITIES * N, AREA * C], [AREA * C, 1], [BN, BK])
    for task in range(tl.program_id(0), patches * tl.cdiv(N, BN) * PARITIES * splits, step):
        parity, split = task % PARITIES, task // PARITIES % splits
        row, column = corner_of(task // PARITIES // splits, patches * BM, N, BM, BN)
        patch, inner, columns = row // BM, tl.arange(0, BM), column + tl.arange(0, BN)
        sample0, y0, x0 = (
            patch // (down * across) * PATCH[0],
            patch // across % down * PATCH[1],
            patch % across * PATCH[2],
        )
        sample, ys, xs = (
            sample0 + inner // (PATCH[1] * PATCH[2]),
            y0 + inner // PATCH[2] % PATCH[1],
            x0 + inner % PATCH[2],
        )
        total = tl.zeros((BN, BM) if TMA else (BM, BN), tl.float32)
        for at in range(split * steps // splits, (split + 1) * steps // splits):
            tap, first = at % AREA, at // AREA * BK
            dy, dx = (
                tap // TAPS[1] * DILATION[0] - PAD[0] + parity // 2,
                tap % TAPS[1] * DILATION[1] - PAD[1] + parity % 2,
            )
            if TMA:
                # The transposed product. Triton 3.6 passes a reshaped left operand through registers, which is slower,
                # and gave wrong sums with the largest tiles.
                a = filters.load([parity * N + column, tap * C + first])
                b = tl.reshape(pictures.load([sample0, y0 + dy, x0 + dx, first]), (BM, BK)).T
            else:
                channels, at_y, at_x = (
                    first + tl.arange(0, BK),
                    (ys * STRIDE[0] + dy) >> UPSAMPLE,
                    (xs * STRIDE[1] + dx) >> UPSAMPLE,
                )
                inside = (sample < batch) & (at_y >= 0) & (at_y < height) & (at_x >= 0) & (at_x < width)
                pixels = ((sample * height + at_y) * width + at_x) * C
                a = tl.load(x + pixels[:, None] + channels[None, :], inside[:, None] & (channels < C)[None, :], 0.0)
                if maxima is not None and a.dtype == tl.float32:
                    a *= shrink
                taps = ((parity * N + columns) * AREA + tap) * C
                b = tl.load(
                    w + taps[None, :] + channels[:, None], (columns < N)[None, :] & (channels < C)[:, None], 0.0
                )
            total = multiply_add(a, b, total, COMPUTE)
        if TMA:
            total = total.T
        if maxima is not None:
            total *= 1 / shrink

        out_y, out_x = ys * SPREAD + parity // 2, xs * SPREAD + parity % 2
        position = out_y * out_width + out_x
        written = ((sample < batch) & (out_y < out_height) & (out_x < out_width))[:, None] & (columns < N)[None, :]
        if bias is not None:
            total += tl.load(bias + columns, columns < N)[None, :]
        if addend is not None:
            places = sample * addend_sample + position * addend_pixel
            total += tl.load(addend + places[:, None] + columns[None, :], written).to(tl.float32)
        places = ((split * batch + sample) * out_height * out_width + position) * N
        tl.store(out + places[:, None] + columns[None, :], total.to(out.dtype.element_ty), written)


@triton.jit(do_not_specialize=["pixels", "area"])
def finish(
    parts: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    pixels: tl.tensor,
    area: tl.tensor,
    addend_sample: tl.tensor,
    addend_pixel: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """Sums partial results, the bias and the addend."""
    rows, columns = common.tile_of(pixels, N, 16, 64)
    inside, places = (rows < pixels)[:, None] & (columns < N)[None, :], rows[:, None] * N + columns[None, :]
    total = tl.zeros((16, 64), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * pixels * N + places, inside).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, columns < N)[None, :]
    if addend is not None:
        starts = rows // area * addend_sample + rows % area * addend_pixel
        total += tl.load(addend + starts[:, None] + columns[None, :], inside).to(tl.float32)
    tl.store(out + places, total.to(out.dtype.element_ty), inside)


@triton.jit
def fold_taps(w: tl.tensor, out: tl.tensor, N: tl.tensor, C: tl.tensor, BLOCK: tl.constexpr) -> None:
    """(N, 3, 3, C) to (parity, N, 2, 2, C). After doubling, two of each three taps fall on one pixel."""
    at, parity, tap = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) // 4, tl.program_id(1) % 4
    total = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(9):
        falls = ((i // 3 + 1 - parity // 2) // 2 == tap // 2) & ((i % 3 + 1 - parity % 2) // 2 == tap % 2)
        total += tl.load(w + (at // C * 9 + i) * C + at % C, (at < N * C) & falls, 0.0).to(tl.float32)
    tl.store(out + ((parity * N + at // C) * 4 + tap) * C + at % C, total.to(out.dtype.element_ty), at < N * C)


def _needs_scaling(match: Match) -> bool:
    """Whether x may lie past F16's range, as a VAE's residual stream does. A norm's result never does."""
    source = producer(match["x"])
    if source and source.op.name == "silu":
        source = producer(source.present_inputs[0])
    is_normed = source is not None and source.op.name == "group_norm"
    return match.precise and match.product_type("x", "weight") is F16 and not is_normed


def _formats(match: Match) -> Formats:
    compute = match.product_type("x", "weight")
    narrow_addend = [BF16] if compute is BF16 and not match.precise else []
    return {
        "x": either([F32] if _needs_scaling(match) else [compute, *unnarrowed(match["x"])], CHANNELS_LAST),
        "weight": Format(common.weight_type(match["weight"], compute), CHANNELS_LAST),
        "addend": either([*unnarrowed(match.inputs["addend"]), *narrow_addend], CHANNELS_LAST),
        0: either([compute, F32], CHANNELS_LAST),
    }


class _Convolution:
    def __init__(self, match: Match) -> None:
        self.match, self.attrs, self.compute = match, match.attrs("conv2d"), match.product_type("x", "weight")
        (self.batch, self.channels, *self.size), (_, self.width, *self.out_size) = (
            match["x"].shape,
            match.outputs[0].shape,
        )
        self.taps, self.pixels = match["weight"].shape[2:], self.batch * math.prod(self.out_size)
        self.dense = self.attrs["stride"] == self.attrs["dilation"] == (1, 1)
        self.folds = (
            match.has("upsample") and self.dense and (self.taps, self.attrs["padding"]) == ((3, 3), ((1, 1), (1, 1)))
        )
        self.weight: Any = match.pointer("weight")
        if self.folds:
            self.weight = match.scratch(self.compute.nbytes((16, self.width, self.channels)), self.compute)
        self.ending = match.pointer("bias"), match.pointer("addend"), match.pointer(0)
        self.addend_strides = shared.convolution_addend(match) or (0, 0)
        self.descriptors = match.scratch(4 * 128 * match.device.processors)
        self.x: Any = match.pointer("x")
        self.maxima = match.scratch(4 * f16_range.MAXIMA) if _needs_scaling(match) else None
        if self.maxima and math.prod(self.taps) > 1:  # each value is read many times, so narrow it once
            self.x = match.scratch(F16.nbytes(match["x"].shape), F16)

    def patch(self, tile: Tile) -> tuple[tuple[int, int, int], int]:
        """Its shape, and the number of tiles."""
        sizes = self.size if self.folds else self.out_size
        across = min(triton.next_power_of_2(sizes[1]), 16)
        down = min(triton.next_power_of_2(sizes[0]), tile.BM // across)
        shape = tile.BM // (down * across), down, across
        patches = math.prod(map(triton.cdiv, (self.batch, *sizes), shape))
        return shape, patches * triton.cdiv(self.width, tile.BN) * (4 if self.folds else 1)

    def finishing(self, parts: Any, count: int) -> TritonLaunch:
        grid, sizes = (
            [triton.cdiv(self.pixels, 16) * triton.cdiv(self.width, 64)],
            (self.width, self.pixels, math.prod(self.out_size)),
        )
        return TritonLaunch(self.match, finish, grid, parts, *self.ending, *sizes, *self.addend_strides, count)

    def by_triton(self, tile: Tile, splits: int = 1, parts: Any = None) -> list[TritonLaunch]:
        match, (patch, tasks), steps = self.match, self.patch(tile), []
        if self.maxima:
            steps += f16_range.launches(match, "x", self.maxima, self.x)
        if self.folds:
            grid = triton.cdiv(self.width * self.channels, _BLOCK), 16
            steps.append(
                TritonLaunch(
                    match, fold_taps, grid, match.pointer("weight"), self.weight, self.width, self.channels, _BLOCK
                )
            )
        programs = min(tasks * splits, tile.resident * match.device.processors or tasks * splits)
        arguments = (
            *(self.x, self.maxima, self.weight, *(self.ending if splits == 1 else (None, None, parts))),
            *(
                self.width,
                self.channels,
                self.batch,
                *self.size,
                *self.out_size,
                *self.addend_strides,
                splits,
                programs,
            ),
            *((2, 2) if self.folds else self.taps, self.attrs["stride"], self.attrs["dilation"]),
            *(tuple(before for before, _ in self.attrs["padding"]), int(match.has("upsample") and not self.folds)),
            *(4 if self.folds else 1, common.TRITON_TYPES[self.compute], bool(tile.resident), patch),
        )
        steps.append(
            TritonLaunch(match, convolution, [programs], *arguments, scratch=self.descriptors, **tile.options())
        )
        return steps if splits == 1 else [*steps, self.finishing(parts, splits)]

    def by_cudnn(self, room: Any, workspace: Any) -> list[Any]:
        shapes = self.match["x"].shape, self.match["weight"].shape, self.match.outputs[0].shape
        operands = [
            (pointer, cudnn.Operand(shape, Format(F32, CHANNELS_LAST).strides(shape), pointer.dtype))
            for pointer, shape in zip((self.x, self.weight, room), shapes, strict=True)
        ]
        geometry = (self.attrs[name] for name in ("padding", "stride", "dilation"))
        return [cudnn.Run(cudnn.convolution, operands, workspace, *geometry), self.finishing(room, 1)]

    def candidates(self) -> Iterator[Candidate]:
        match = self.match
        narrow = self.x.dtype is not F32 and self.compute is not F32 and self.channels % 16 == 0
        regular = narrow and self.dense and (self.folds or not match.has("upsample"))
        depth = 32 if self.channels % 64 == 32 else self.channels  # so that no step is half empty
        shape = common.Shape(max(self.pixels, 17), self.width, depth, 4 if self.compute is F32 else 2)
        copies = regular and common.capability(match.device) >= 90
        fetched = [x._replace(BK=32) if depth == 32 else x for x in _RESIDENT_TILES if copies and self.width > x.BN / 4]
        fetched = [x for x in fetched if self.patch(x)[1] >= match.device.processors / 2]
        for tile in [*fetched, *common.product_tiles(match.device, shape)[: 1 if fetched else None]]:
            yield Candidate(str(tile), functools.partial(self.by_triton, tile))
        tile = Tile(128, 128, 64, 8, 3, copies)
        steps = math.prod(self.taps) * self.channels // tile.BK
        if narrow and (splits := min(match.device.processors // self.patch(tile)[1], steps // 8, _MAX_SPLITS)) > 1:
            parts = match.scratch(4 * splits * self.pixels * self.width)
            yield Candidate(f"{tile} in parts", functools.partial(self.by_triton, tile, splits, parts))
        plain = not match.has("upsample") and not self.maxima
        if narrow and plain and self.width % 8 == 0 and cudnn.available(match.device):
            in_place = match.format(0).dtype is self.compute or match.precise
            room = match.pointer(0) if in_place else match.scratch(2 * self.pixels * self.width, self.compute)
            yield Candidate("cuDNN", functools.partial(self.by_cudnn, room, match.scratch(cudnn.WORKSPACE)))


@common.gpu_kernel("conv2d", shared.CONVOLUTION, supports=shared.supports_convolution, formats=_formats)
def conv2d(match: Match) -> Race:
    c = _Convolution(match)
    shape_class = ("conv2d", size_class(c.pixels), match["weight"].shape, c.attrs["stride"])
    return Race(match, shape_class, list(c.candidates()))
