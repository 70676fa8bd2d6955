"""Channels-last group norm, with SiLU where one follows: in one launch for small groups, and otherwise in three."""

import triton

from sdrt.kernels import shared_patterns as shared
from sdrt.kernels.gpu import common
from sdrt.kernels.gpu.common import formats_of, lossless_types
from sdrt.kernels.gpu.group_norm_kernels import chunk_statistics, merge_statistics, normalise, whole_group
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner, Candidate, size_class

_TILE_VALUES = 4096  # that a program holds at once
_ONE_LAUNCH_DEFAULT = 4 * _TILE_VALUES  # a group of up to this many values is done by one program
_ONE_LAUNCH_LIMIT = 1 << 17  # and up to this many, it is if autotuning finds that faster
_MAX_CHUNKS = 512


def _formats(match: Match) -> Formats:
    x = match["x"]
    order = shared.channels_last(x.shape).order
    compute = match.product_type("x")
    lossless = lossless_types(x)
    read = lossless if match.precise else [*lossless, compute]
    return {"x": formats_of(read, order), 0: formats_of([compute, *lossless], order)}


def _group_size(match: Match) -> int:
    """Count the channels of a group."""
    return int(match["x"].shape[1] // match.attrs("group_norm")["groups"])


def _supports(match: Match) -> bool:
    fits_grid = max(match["x"].shape[:2]) <= common.MAX_GRID_SIZE
    return match.needs({"smaller groups": _group_size(match) <= _TILE_VALUES, "fewer samples and channels": fits_grid})


class _GroupNorm:
    """The sizes and scratch memory of one match, and its two variants."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.attrs = match.attrs("group_norm")
        self.batch, self.channels = match["x"].shape[:2]
        self.pixels = match["x"].size // (self.batch * self.channels)
        self.group_size = _group_size(match)
        self.padded_group_size = triton.next_power_of_2(self.group_size)

        # Three launches cut the pixels into chunks of whole tiles, for about four programs on each
        # SM.
        self.block_c = min(triton.next_power_of_2(self.channels), 128 if self.channels % 128 == 0 else 64)
        self.block_p = _TILE_VALUES // self.block_c
        self.channel_blocks = triton.cdiv(self.channels, self.block_c)
        chunks_to_fill_card = triton.cdiv(4 * match.device.processors, self.batch * self.channel_blocks)
        chunks_to_merge = 4 * _TILE_VALUES // self.padded_group_size  # as many as one program can hold
        max_chunks = max(min(chunks_to_fill_card, chunks_to_merge, _MAX_CHUNKS), 1)
        self.chunk_size = triton.cdiv(self.pixels, max_chunks * self.block_p) * self.block_p
        self.chunks = triton.cdiv(self.pixels, self.chunk_size)
        self.partials = match.scratch(4 * self.batch * self.chunks * 2 * self.channels)
        self.factors = match.scratch(4 * self.batch * 3 * self.channels)

    def candidates(self) -> list[Candidate]:
        """List the variants to autotune, the default first."""
        one = Candidate("one launch", self.one_launch)
        three = Candidate("three launches", self.three_launches)
        group_values = self.pixels * self.padded_group_size
        if group_values <= _ONE_LAUNCH_DEFAULT:
            return [one, three]
        if group_values <= _ONE_LAUNCH_LIMIT:
            return [three, one]
        return [three]

    def one_launch(self) -> list[TritonLaunch]:
        match = self.match
        block_p = min(_TILE_VALUES // self.padded_group_size, triton.next_power_of_2(self.pixels))
        launch = TritonLaunch(
            match,
            whole_group,
            (self.batch, self.attrs["groups"]),
            x=match.pointer("x"),
            weight=match.pointer("weight"),
            bias=match.pointer("bias"),
            out=match.pointer(0),
            eps=self.attrs["eps"],
            pixels=self.pixels,
            channels=self.channels,
            GROUP_SIZE=self.group_size,
            SILU=match.has("silu"),
            BLOCK_P=block_p,
            BLOCK_C=self.padded_group_size,
            num_warps=8 if block_p * self.padded_group_size >= _TILE_VALUES else 4,
        )
        return [launch]

    def three_launches(self) -> list[TritonLaunch]:
        match = self.match
        measuring = TritonLaunch(
            match,
            chunk_statistics,
            (self.batch, self.chunks, self.channel_blocks),
            x=match.pointer("x"),
            partials=self.partials,
            pixels=self.pixels,
            channels=self.channels,
            chunk_size=self.chunk_size,
            BLOCK_P=self.block_p,
            BLOCK_C=self.block_c,
            num_warps=8,
        )
        merging = TritonLaunch(
            match,
            merge_statistics,
            (self.batch, self.attrs["groups"]),
            partials=self.partials,
            weight=match.pointer("weight"),
            bias=match.pointer("bias"),
            factors=self.factors,
            eps=self.attrs["eps"],
            pixels=self.pixels,
            channels=self.channels,
            chunk_size=self.chunk_size,
            GROUP_SIZE=self.group_size,
            BLOCK_CHUNKS=triton.next_power_of_2(self.chunks),
            BLOCK_C=self.padded_group_size,
        )
        normalising = TritonLaunch(
            match,
            normalise,
            (triton.cdiv(self.pixels, self.block_p) * self.channel_blocks, self.batch),
            x=match.pointer("x"),
            factors=self.factors,
            out=match.pointer(0),
            pixels=self.pixels,
            channels=self.channels,
            SILU=match.has("silu"),
            BLOCK_P=self.block_p,
            BLOCK_C=self.block_c,
        )
        return [measuring, merging, normalising]


@common.gpu_kernel("group_norm", shared.GROUP_NORM, supports=_supports, formats=_formats)
def group_norm(match: Match) -> Autotuner:
    """Prepare a group norm for autotuning."""
    problem = _GroupNorm(match)
    shape_class = ("group_norm", problem.batch, size_class(problem.pixels), problem.channels, problem.group_size)
    return Autotuner(match, shape_class, problem.candidates())
