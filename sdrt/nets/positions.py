"""Rotary position embeddings (RoPE; Su and others, 2021) along several axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt import ops
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight

Positions = NDArray[Any]  # (tokens, axes)


def grid(*axes: Any) -> Positions:
    """List every combination of coordinates, with the last axis running fastest.

    An axis is a number or a range: `grid(7, range(2))` is [[7, 0], [7, 1]].
    """
    coordinates = np.meshgrid(*axes, indexing="ij")
    return np.stack(coordinates, axis=-1).reshape(-1, len(axes))


def centred_grid(first: int, rows: int, columns: int) -> Positions:
    """Place a picture at `first` on the first axis, with its centre at row 0 and column 0."""
    return grid(first, range(-rows // 2, rows // 2), range(-columns // 2, columns // 2))


class Rope:
    """Rotates queries or keys by their tokens' positions.

    Its tables are constants of the graph, so each plan has those of its own sizes.
    """

    def __init__(self, positions: Positions, axes_dims: Sequence[int], theta: float, interleaved: bool) -> None:
        """Compute the tables. `axes_dims` says how many of a head's channels each axis rotates.

        `interleaved` pairs neighbouring channels, and not the first half with the second.
        """
        angles_by_axis = []
        for coordinates, dims in zip(positions.T, axes_dims, strict=True):
            frequencies = theta ** -(np.arange(0, dims, 2) / dims)
            angles_by_axis.append(coordinates[:, None] * frequencies)
        angles = np.concatenate(angles_by_axis, axis=1)  # (tokens, pairs of channels)
        self._cos = Weight(np.cos(angles)[:, None], "positions")
        self._sin = Weight(np.sin(angles)[:, None], "positions")
        self._interleaved = interleaved

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate `x`, which is (tokens, heads, head size)."""
        return ops.rope(x, self._cos, self._sin, self._interleaved)
