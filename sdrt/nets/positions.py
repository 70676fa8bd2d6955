"""Rotary positions (Su and others, 2021) along several axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt import ops
from sdrt.graph.tensor import Tensor
from sdrt.graph.weight import Weight


def grid(*axes: Any) -> NDArray[Any]:
    """A row of coordinates for each combination, with the last axis running fastest. An axis is a number or a range."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


class Rope:
    """Its tables are constants of the graph, so each plan has those of its own sizes."""

    def __init__(self, positions: NDArray[Any], channels: Sequence[int], base: float, interleaved: bool) -> None:
        """`positions` is (tokens, axes), and each axis turns so many `channels` of a head."""
        angles = [x[:, None] * base ** -(np.arange(0, n, 2) / n) for x, n in zip(positions.T, channels, strict=True)]
        self._tables = [Weight(f(np.concatenate(angles, 1))[:, None], "positions") for f in (np.cos, np.sin)]
        self._interleaved = interleaved

    def __call__(self, x: Tensor) -> Tensor:
        """On (tokens, heads, size)."""
        cos, sin = self._tables
        return ops.rope(x, cos, sin, self._interleaved)
