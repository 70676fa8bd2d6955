"""Cutting a product into tasks whose sums and packed input stay in a core's L2 cache."""

import struct
from typing import NamedTuple

from sdrt.kernels.match import Match

# As in tiles.h.
LINE_BYTES = 64
LINE = 32  # values in BF16
TILE_HEIGHT = 16
PANEL_WIDTH = 32
MAX_STEPS = 20
_PANEL_BYTES = MAX_STEPS * 16 * 4 * PANEL_WIDTH
_COUNTER_BYTES = 128

MAX_ROWS = 512
_KEPT_INPUT_BYTES = 820 << 10  # of 2 MiB
_NARROW_COLUMNS = 128
_WIDE_COLUMNS = 384
_TASKS_PER_THREAD = 3  # so that none waits long for the last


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
        match.scratch(_COUNTER_BYTES + match.device.processors * self.thread_bytes)
        return struct.pack("7q", *self)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def even_part(size: int, most: int, multiple: int) -> int:
    """Return the size of the fewest equal parts of up to `most` that cover `size`."""
    return ceil_div(size, ceil_div(size, most) * multiple) * multiple


def can_keep_input(lines: int, plane_bytes: int) -> bool:
    return lines * plane_bytes <= _KEPT_INPUT_BYTES


def block_columns(match: Match, width: int, row_blocks: int, is_wide: bool, layers: int = 1) -> int:
    """Choose a task's columns. An input that is not kept is packed again for each task, which should then be wide."""
    most = _WIDE_COLUMNS // layers if is_wide else _NARROW_COLUMNS
    column_blocks = ceil_div(_TASKS_PER_THREAD * match.device.processors, row_blocks)
    return even_part(width, max(min(most, ceil_div(width, column_blocks)), PANEL_WIDTH), PANEL_WIDTH)


def blocking(
    rows: int, columns: int, lines: int, chunk_lines: int, plane_bytes: int, layers: int = 1, spare_rows: int = 0
) -> Blocking:
    """`plane_bytes` are those of one of the packed input's `lines`. `spare_rows` of floats are for an epilogue."""
    keeps_input = can_keep_input(lines, plane_bytes)
    packed_bytes = (lines if keeps_input else chunk_lines) * plane_bytes
    sums_stride = layers * columns + 16  # a line more, to spread the cache's sets
    thread_bytes = _PANEL_BYTES + packed_bytes + 4 * (rows * sums_stride + spare_rows * columns)
    return Blocking(rows, columns, sums_stride, chunk_lines, keeps_input, packed_bytes, thread_bytes)
