"""The layouts of weights as panels of BF16 or INT8."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.graph.dtypes import BF16, I8, Shape
from sdrt.kernels.cpu.native import tile_library
from sdrt.kernels.cpu.panels import WEIGHT_TYPES
from sdrt.kernels.cpu.tiles.blocking import LINE, LINE_BYTES, PANEL_WIDTH, ceil_div
from sdrt.kernels.formats import Layout

# For each phase along one axis, which of the three taps fall on each of two pixels of the picture as it is.
_MERGED_TAPS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)


def _size(shape: Shape) -> int:
    outputs, inputs, *taps = shape
    return ceil_div(outputs, PANEL_WIDTH) * PANEL_WIDTH * ceil_div(inputs, LINE) * LINE * math.prod(taps)


def _pack(weight: NDArray[Any], into: NDArray[Any] | None = None) -> NDArray[Any]:
    types = [each.numpy for each in WEIGHT_TYPES]
    weight = np.ascontiguousarray(weight, weight.dtype if weight.dtype in types else np.float32)
    panels = np.empty(_size(weight.shape), BF16.numpy) if into is None else into
    sizes = (*weight.shape[:2], math.prod(weight.shape[2:]))
    tile_library().sdrt_pack_panels(weight.ctypes, types.index(weight.dtype), *sizes, panels.ctypes)
    return panels


def _pack_phases(weight: NDArray[Any]) -> NDArray[Any]:
    """Make the four 2×2 filters that a 3×3 one amounts to, on a picture that is doubled in size."""
    panels = np.empty((4, _size((*weight.shape[:2], 4))), BF16.numpy)
    by_panel = panels.reshape(4, ceil_div(len(weight), PANEL_WIDTH), -1)
    for panel, first in enumerate(range(0, len(weight), PANEL_WIDTH)):
        filters = weight[first : first + PANEL_WIDTH].astype(np.float32).reshape(-1, 9)
        for phase in range(4):
            merged = filters @ np.kron(_MERGED_TAPS[phase // 2], _MERGED_TAPS[phase % 2]).T
            _pack(merged.reshape(-1, weight.shape[1], 4), by_panel[phase, panel])
    return panels


def _int8_size(shape: Shape) -> int:
    outputs, inputs, *taps = shape
    return (
        ceil_div(outputs, PANEL_WIDTH) * PANEL_WIDTH * (ceil_div(inputs, LINE_BYTES) * LINE_BYTES * math.prod(taps) + 8)
    )


def _pack_int8(weight: NDArray[Any]) -> NDArray[Any]:
    """Make the panels of codes, and after them each column's scale and the sum of its codes."""
    count = ceil_div(len(weight), PANEL_WIDTH)
    packed = np.empty(_int8_size(weight.shape), np.int8)
    panels, factors = np.split(packed, [len(packed) - 8 * count * PANEL_WIDTH])
    scales, code_sums = factors.view(np.float32).reshape(2, count, PANEL_WIDTH)
    for number, panel in enumerate(panels.reshape(count, -1, weight[0, 0].size, 16, PANEL_WIDTH, 4)):
        filters = weight[number * PANEL_WIDTH :][:PANEL_WIDTH]
        values = np.zeros((PANEL_WIDTH, len(panel) * LINE_BYTES, *weight.shape[2:]), np.float32)
        values[: len(filters), : weight.shape[1]] = filters
        values = values.reshape(PANEL_WIDTH, -1)
        scales[number] = np.maximum(np.abs(values).max(1) / 127, 1e-30)
        codes = np.rint(values / scales[number, :, None])
        code_sums[number] = codes.sum(1)
        panel[...] = codes.astype(np.int8).reshape(PANEL_WIDTH, len(panel), 16, 4, -1).transpose(1, 4, 2, 0, 3)
    return packed


INT8_PANELS = Layout("panels of INT8", I8, _pack_int8, _int8_size)
PANELS = Layout("panels of BF16", BF16, _pack, _size)
PHASES = Layout("phases of BF16", BF16, _pack_phases, lambda shape: _size((*shape[:2], 16)))
