"""Extremes, sorting, and running sums of integers."""

import struct

from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu.native import library
from sdrt.kernels.match import Match
from sdrt.kernels.registry import kernel


def _state(match: Match, largest_first: bool = False, gives_position: bool = False) -> bytes:
    """Pack a `struct ordering_params` for ordering.cpp."""
    x = match["x"]
    rows = x.size // x.shape[-1]
    out_width = match.outputs[0].size // rows
    return struct.pack("6q", rows, x.shape[-1], out_width, x.dtype.is_float, largest_first, gives_position)


@kernel("cpu.extreme", "sdrt.extreme", priority=10)
def extreme(match: Match) -> CFunction:
    return CFunction(library.sdrt_extreme, _state(match, match.attrs()["largest"], match.attrs()["gives_position"]))


@kernel("cpu.argsort", "sdrt.argsort", priority=10)
def argsort(match: Match) -> CFunction:
    match.scratch(4 * match["x"].shape[-1] * match.device.processors)
    return CFunction(library.sdrt_argsort, _state(match, match.attrs()["descending"]))


def _has_integers(match: Match) -> bool:
    return match.needs({"integers": not match["x"].dtype.is_float})


@kernel("cpu.integer_cumsum", "sdrt.cumsum", priority=10, supports=_has_integers)
def integer_cumsum(match: Match) -> CFunction:
    return CFunction(library.sdrt_integer_cumsum, _state(match))
