"""Ops that move or repeat values, made of slices, joins and look-ups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdrt.errors import ShapeError
from sdrt.graph.ops import checks, shapes
from sdrt.graph.ops.indexing import MAX_ROWS, take
from sdrt.graph.ops.reductions import Axes
from sdrt.graph.ops.shapes import broadcast_to, concat, expand_dims, slice_axis
from sdrt.graph.tensor import Tensor


def _length(name: str, length: int) -> int:
    if length > MAX_ROWS:
        raise ShapeError(f"{name}: an axis of {length} is over the limit of 2**24")
    return length


def flip(x: Any, axis: Axes = None) -> Tensor:
    """Reverse the given axes, or by default all."""
    x = checks.tensor("flip", x)
    for each in range(x.ndim) if axis is None else checks.integers("flip", "axis", axis):
        x = take(x, np.arange(_length("flip", x.shape[checks.axis_of("flip", x, each)]))[::-1], each)
    return x


def roll(x: Any, shift: int | Sequence[int], axis: int | Sequence[int]) -> Tensor:
    """Move values along each axis by its shift. What leaves one end enters at the other."""
    x = checks.tensor("roll", x)
    axes = [checks.axis_of("roll", x, each) for each in checks.integers("roll", "axis", axis)]
    for each, distance in zip(axes, checks.integers("roll", "shift", shift, count=len(axes)), strict=True):
        positions = range(x.shape[each])
        if cut := -distance % len(positions):
            x = concat([slice_axis(x, each, positions[cut:]), slice_axis(x, each, positions[:cut])], each)
    return x


def repeat(x: Any, repeats: int, axis: int) -> Tensor:
    """Repeat each value along an axis, as `np.repeat` and PyTorch's `repeat_interleave` do."""
    x = checks.tensor("repeat", x)
    axis = checks.axis_of("repeat", x, axis)
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, checks.integer("repeat", "repeats", repeats, 1), *after))
    return copies.reshape(*before[:-1], -1, *after)


def tile(x: Any, repeats: int | Sequence[int]) -> Tensor:
    """Repeat the whole of x along each axis, as `np.tile` and PyTorch's `repeat` do."""
    x = checks.tensor("tile", x)
    counts = checks.integers("tile", "repeats", repeats, least=1)
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        copies = repeat(expand_dims(x, axis), count, axis)
        x = copies.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return x


def pad(x: Any, widths: Sequence[Sequence[int]], mode: str = "constant") -> Tensor:
    """Pad with zeros, or as `np.pad` does in the modes "reflect", "edge" and "wrap".

    `widths` has one (before, after) pair for each axis.
    """
    x = checks.floats("pad", x)
    if checks.choice("pad", "mode", mode, ["constant", "reflect", "edge", "wrap"]) == "constant":
        return shapes.pad(x, widths)
    for axis, pair in enumerate(shapes.pad_widths(x, widths)):
        if any(pair):
            _length("pad", x.shape[axis] + sum(pair))
            x = take(x, np.pad(np.arange(x.shape[axis]), pair, mode), axis)  # type: ignore[call-overload]
    return x


def pixel_shuffle(x: Any, factor: int) -> Tensor:
    """Turn (..., channels * factor², height, width) into (..., channels, height * factor, width * factor)."""
    x = checks.tensor("pixel_shuffle", x)
    factor = checks.integer("pixel_shuffle", "factor", factor, least=1)
    if x.ndim < 3 or x.shape[-3] % factor**2:
        raise ShapeError(f"pixel_shuffle: shape {x.shape} needs a multiple of {factor**2} channels, third from the end")
    *batch, _, height, width = x.shape
    cells = x.reshape(-1, factor, factor, height, width).transpose(0, 3, 1, 4, 2)
    return cells.reshape(*batch, -1, height * factor, width * factor)


def pixel_unshuffle(x: Any, factor: int) -> Tensor:
    """Undo `pixel_shuffle`."""
    x = checks.tensor("pixel_unshuffle", x)
    factor = checks.integer("pixel_unshuffle", "factor", factor, least=1)
    if x.ndim < 3 or x.shape[-2] % factor or x.shape[-1] % factor:
        raise ShapeError(f"pixel_unshuffle: shape {x.shape} must end in channels, and two multiples of {factor}")
    *batch, _, height, width = x.shape
    cells = x.reshape(-1, height // factor, factor, width // factor, factor).transpose(0, 2, 4, 1, 3)
    return cells.reshape(*batch, -1, height // factor, width // factor)
