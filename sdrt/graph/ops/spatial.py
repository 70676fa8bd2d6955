"""Ops on pictures of shape (batch, channels, height, width)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.node import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.indexing import MAX_ROWS, take
from sdrt.graph.ops.products import low_rank_pair
from sdrt.graph.tensor import Tensor

Pair = int | Sequence[int]


def _with_low_rank(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, **attrs: Any) -> Tensor:
    return conv2d(x, weight, bias, **attrs) + conv2d(conv2d(x, down, **attrs), up)


_CONV2D = declare("conv2d", "x weight bias down up", _with_low_rank)
_UPSAMPLE = declare("upsample", "x")


def _picture(name: str, x: Any) -> Tensor:
    result = checks.floats(name, x)
    if result.ndim != 4:
        raise ShapeError(f"{name}: expected shape (batch, channels, height, width), got {result.shape}")
    return result


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Pair = 1,
    padding: int | Sequence[Pair] = 0,
    dilation: Pair = 1,
    groups: int = 1,
    low_rank: tuple[Any, Any] | None = None,
) -> Tensor:
    """Cross-correlation with a weight of (out, in / groups, height, width), as in PyTorch.

    `padding` may also be ((top, bottom), (left, right)). `low_rank=(down, up)` adds conv2d(conv2d(x, down), up).
    """
    x, weight = _picture("conv2d", x), checks.floats("conv2d", weight)
    groups = checks.integer("conv2d", "groups", groups, least=1)
    if weight.ndim != 4 or x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise ShapeError(f"conv2d: x of shape {x.shape} does not fit a weight of {weight.shape} with groups={groups}")
    if groups > 1 and low_rank is not None:
        raise GraphError(f"conv2d: low_rank needs groups=1, got {groups}")
    strides = checks.integers("conv2d", "stride", stride, least=1, count=2)
    dilations = checks.integers("conv2d", "dilation", dilation, least=1, count=2)
    sides = padding if isinstance(padding, Sequence) and len(padding) == 2 else [padding] * 2
    pads = tuple(checks.integers("conv2d", "padding", side, least=0, count=2) for side in sides)
    padded = checks.check_shape("conv2d", (x.shape[2] + sum(pads[0]), x.shape[3] + sum(pads[1])))
    size = [(padded[i] - dilations[i] * (weight.shape[2 + i] - 1) - 1) // strides[i] + 1 for i in range(2)]
    if min(size) < 1:
        raise ShapeError(f"conv2d: a weight of {weight.shape} does not fit inside {x.shape} with padding {padding}")
    bias = checks.optional_floats("conv2d", "bias", bias, weight.shape[:1], weight)
    inputs = [x, weight, bias, *low_rank_pair("conv2d", low_rank, weight)]
    attrs = {"stride": strides, "padding": pads, "dilation": dilations, "groups": groups}
    return checks.apply(_CONV2D, inputs, (len(x), len(weight), *size), **attrs)


def upsample(x: Any, scale: int = 2, size: Sequence[int] | None = None) -> Tensor:
    """Nearest-neighbour resizing, by a whole factor or to (height, width)."""
    x = _picture("upsample", x)
    height, width = x.shape[2:]
    scale = checks.integer("upsample", "scale", scale, least=1)
    wanted = (height * scale, width * scale) if size is None else checks.integers("upsample", "size", size, 1, count=2)
    scale = wanted[0] // height
    if wanted == (height * scale, width * scale):
        return x if scale == 1 else checks.apply(_UPSAMPLE, [x], (*x.shape[:2], *wanted), scale=scale)
    if max(*wanted, height, width) > MAX_ROWS:
        raise ShapeError(
            f"upsample: cannot resize {x.shape} to {wanted}; other than by a whole factor the limit is 2**24"
        )
    for axis, new in enumerate(wanted, start=2):
        step = np.float32(x.shape[axis]) / np.float32(new)  # in F32, so that ties fall as they do in PyTorch
        x = take(x, np.minimum((np.arange(new, dtype=np.float32) * step).astype(int), x.shape[axis] - 1), axis)
    return x


def avg_pool2d(x: Any, size: int = 2) -> Tensor:
    """The mean of each whole `size` by `size` square."""
    x, size = _picture("avg_pool2d", x), checks.integer("avg_pool2d", "size", size, least=1)
    down, across = x.shape[2] // size, x.shape[3] // size
    if not down or not across:
        raise ShapeError(f"avg_pool2d: shape {x.shape} is smaller than a square of {size}")
    return x[..., : down * size, : across * size].reshape(*x.shape[:2], down, size, across, size).mean((3, 5))
