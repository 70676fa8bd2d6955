"""Cutting a product into tasks whose sums and packed input stay in a core's L2 cache."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sdrt.kernels.match import Match

# As in tiles.h.
LINE_BYTES = 64
LINE = 32  # values in BF16
TILE_HEIGHT = 16
PANEL_WIDTH = 32
MAX_STEPS = 20
_PANEL_BYTES = MAX_STEPS * 16 * 4 * PANEL_WIDTH

MAX_ROWS = 512
_KEPT_INPUT_BYTES = 820 << 10  # of 2 MiB
_NARROW_COLUMNS = 128
_WIDE_COLUMNS = 384

# What a task costs beside its products, in the time of so many multiplications.
_WEIGHT_COST = 80  # to fetch a weight, which partly overlaps with them
_UNPACKING_COST = 320  # to fetch a quantised one, and put it in a panel
_PACKING_COST = 160  # to fetch and pack a value of the input
_START_COLUMNS = 8  # its start and end take as long as this many more columns would


class Blocking(NamedTuple):
    """`struct blocking` in blocking.h."""

    rows: int
    columns: int
    sums_stride: int
    chunk_lines: int
    keeps_input: bool
    packed_bytes: int
    thread_bytes: int

    def state(self, match: Match) -> bytes:
        """Ask for the workspace, and return the struct."""
        match.scratch(LINE_BYTES + match.device.processors * self.thread_bytes)
        return struct.pack("7q", *self)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def even_part(size: int, most: int, multiple: int) -> int:
    """Return the size of the fewest equal parts of up to `most` that cover `size`."""
    return ceil_div(size, ceil_div(size, most) * multiple) * multiple


def can_keep_input(lines: int, plane_bytes: int) -> bool:
    return lines * plane_bytes <= _KEPT_INPUT_BYTES


class Cut(NamedTuple):
    """One way to cut a product's rows into tasks."""

    rows: int
    row_blocks: int
    plane_bytes: int  # of one line of a task's packed input
    detail: Any = None  # for the caller


def quickest_cut(
    threads: int,
    cuts: Iterable[Cut],
    width: int,
    lines: int,
    taps: int = 1,
    layers: int = 1,
    is_wide: bool = False,
    unpacks: bool = False,
) -> tuple[Cut, int]:
    """Choose a task's rows and columns, by an estimate of how long the last thread takes.

    The more threads there are, the more of that is fetching. An input that is not kept is packed
    again for each task, which should then be wide.
    """
    weight_cost = _UNPACKING_COST if unpacks else _WEIGHT_COST

    def options() -> Iterator[tuple[float, Cut, int]]:
        for cut in cuts:
            keeps_input = can_keep_input(lines, cut.plane_bytes)
            most = _WIDE_COLUMNS // layers if is_wide or not keeps_input else _NARROW_COLUMNS
            for columns in {even_part(width, limit, PANEL_WIDTH) for limit in range(most, 0, -PANEL_WIDTH)}:
                column_blocks = ceil_div(width, columns)
                tasks = ceil_div(cut.row_blocks * column_blocks, threads)
                packings = ceil_div(tasks, column_blocks) if keeps_input else tasks
                multiplying = tasks * layers * (columns + _START_COLUMNS) * taps * (cut.rows + weight_cost)
                yield multiplying + packings * cut.plane_bytes / LINE_BYTES * _PACKING_COST, cut, columns

    return min(options())[1:]


def blocking(
    rows: int, columns: int, lines: int, chunk_lines: int, plane_bytes: int, layers: int = 1, spare_rows: int = 0
) -> Blocking:
    """`plane_bytes` are those of one of the packed input's `lines`. `spare_rows` of floats are for an epilogue."""
    keeps_input = can_keep_input(lines, plane_bytes)
    packed_bytes = (lines if keeps_input else chunk_lines) * plane_bytes
    sums_stride = layers * columns + 16  # a line more, to spread the cache's sets
    thread_bytes = _PANEL_BYTES + packed_bytes + 4 * (rows * sums_stride + spare_rows * columns)
    return Blocking(rows, columns, sums_stride, chunk_lines, keeps_input, packed_bytes, thread_bytes)
