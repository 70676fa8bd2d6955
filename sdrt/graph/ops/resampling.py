"""Bringing pictures of (batch, channels, height, width) to any size, by interpolating or by pooling."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.dtypes import Shape, activation_type
from sdrt.graph.ops import checks, ordering, reductions
from sdrt.graph.ops.indexing import MAX_ROWS, take
from sdrt.graph.ops.shapes import cast, concat, slice_axis
from sdrt.graph.ops.spatial import Pair, picture, upsample
from sdrt.graph.tensor import Tensor

_CUBIC_A = -0.75  # PyTorch's and OpenCV's
_MAX_UNEVEN_WINDOWS = 1024  # along an axis; each is a node


def _linear(distance: NDArray[Any]) -> NDArray[Any]:
    return 1 - distance


def _cubic(distance: NDArray[Any]) -> NDArray[Any]:
    """Keys' kernel (1981)."""
    near = ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_A
    return np.where(distance <= 1, near, far)


_KERNELS = {"bilinear": (_linear, range(2)), "bicubic": (_cubic, range(-1, 3))}  # each with its taps


def interpolate(x: Any, size: Pair, mode: str = "nearest", align_corners: bool = False) -> Tensor:
    """Resize to (height, width) as PyTorch does without antialiasing: "nearest", "bilinear" or "bicubic"."""
    x = picture("interpolate", x)
    sizes = checks.integers("interpolate", "size", size, least=1, count=2)
    if max(sizes) > MAX_ROWS:
        raise ShapeError(f"interpolate: the size {sizes} is over the limit of 2**24")
    if checks.choice("interpolate", "mode", mode, ["nearest", *_KERNELS]) == "nearest":
        if align_corners:
            raise GraphError("interpolate: align_corners is for the modes bilinear and bicubic")
        return upsample(x, size=sizes)
    dtype = activation_type(x.dtype)
    for axis, length in enumerate(sizes, start=2):
        if length != x.shape[axis]:
            x = _interpolated(x, axis, length, mode, align_corners)
    return cast(x, dtype)


def _interpolated(x: Tensor, axis: int, length: int, mode: str, align_corners: bool) -> Tensor:
    last = x.shape[axis] - 1
    centres = (np.arange(length) + 0.5) * (last + 1) / length - 0.5
    places = np.linspace(0, last, length) if align_corners else centres
    kernel, taps = _KERNELS[mode]
    terms = []
    for tap in taps:
        sources = np.floor(places).astype(int) + tap
        weights = kernel(np.abs(places - sources)).reshape(-1, *[1] * (3 - axis))
        terms.append(take(x, sources.clip(0, last), axis) * weights)
    return functools.reduce(operator.add, terms)


def _adaptive_pool(name: str, x: Any, size: Pair, reduce: Callable[..., Tensor]) -> Tensor:
    x = picture(name, x)
    sizes: Shape = checks.integers(name, "size", size, least=1, count=2)
    for axis, count in enumerate(sizes, start=2):
        length = x.shape[axis]
        if length % count == 0:
            x = reduce(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis + 1)
        elif count > _MAX_UNEVEN_WINDOWS:
            raise ShapeError(
                f"{name}: a size over {_MAX_UNEVEN_WINDOWS} must divide its axis of {x.shape}, got {count}"
            )
        else:
            windows = (range(i * length // count, -(-(i + 1) * length // count)) for i in range(count))
            x = concat([reduce(slice_axis(x, axis, window), axis, keepdims=True) for window in windows], axis)
    return x


def adaptive_avg_pool2d(x: Any, size: Pair) -> Tensor:
    """Average over windows that cover the picture, so that the result has this (height, width)."""
    return _adaptive_pool("adaptive_avg_pool2d", x, size, reductions.mean)


def adaptive_max_pool2d(x: Any, size: Pair) -> Tensor:
    """Take the largest value in each of the windows of `adaptive_avg_pool2d`."""
    return _adaptive_pool("adaptive_max_pool2d", x, size, ordering.max)
