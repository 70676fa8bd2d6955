"""Ops on pictures of shape (batch, channels, height, width)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdrt.errors import GraphError, ShapeError
from sdrt.graph.dtypes import Shape
from sdrt.graph.op_registry import declare
from sdrt.graph.ops import checks
from sdrt.graph.ops.indexing import MAX_ROWS, take
from sdrt.graph.ops.products import low_rank_pair
from sdrt.graph.tensor import Tensor

Pair = int | Sequence[int]


def _conv2d_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    **attrs: Any,
) -> Tensor:
    """Take apart a convolution that has a low-rank term."""
    base = conv2d(x, weight, bias, **attrs)
    low_rank_term = conv2d(conv2d(x, down, **attrs), up)
    return base + low_rank_term


_CONV2D = declare("conv2d", "x weight bias down up", _conv2d_reference)
_UPSAMPLE = declare("upsample", "x")
_MAX_POOL2D = declare("max_pool2d", "x")


def picture(name: str, x: Any) -> Tensor:
    """Return x as a tensor of floats, which must have four axes."""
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
    """Convolve x with a weight of (out, in / groups, height, width).

    As in PyTorch, it is not flipped.

    `padding` may also be ((top, bottom), (left, right)). `low_rank=(down, up)` adds
    conv2d(conv2d(x, down), up).
    """
    x = picture("conv2d", x)
    weight = checks.floats("conv2d", weight)
    groups = checks.integer("conv2d", "groups", groups, least=1)
    if weight.ndim != 4 or x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise ShapeError(f"conv2d: x of shape {x.shape} does not fit a weight of {weight.shape} with groups={groups}")
    if groups > 1 and low_rank is not None:
        raise GraphError(f"conv2d: low_rank needs groups=1, got {groups}")
    strides = checks.integers("conv2d", "stride", stride, least=1, count=2)
    dilations = checks.integers("conv2d", "dilation", dilation, least=1, count=2)
    per_axis = padding if isinstance(padding, Sequence) and len(padding) == 2 else [padding, padding]
    pads = tuple(checks.integers("conv2d", "padding", pair, least=0, count=2) for pair in per_axis)

    (top, bottom), (left, right) = pads
    padded_height = top + x.shape[2] + bottom
    padded_width = left + x.shape[3] + right
    checks.check_shape("conv2d", (padded_height, padded_width))
    height = _output_length(padded_height, weight.shape[2], strides[0], dilations[0])
    width = _output_length(padded_width, weight.shape[3], strides[1], dilations[1])
    if height < 1 or width < 1:
        raise ShapeError(f"conv2d: a weight of {weight.shape} does not fit inside {x.shape} with padding {padding}")

    bias = checks.optional_floats("conv2d", "bias", bias, weight.shape[:1], weight)
    down, up = low_rank_pair("conv2d", low_rank, weight)
    shape = (len(x), len(weight), height, width)
    attrs = {"stride": strides, "padding": pads, "dilation": dilations, "groups": groups}
    return checks.apply(_CONV2D, [x, weight, bias, down, up], shape, **attrs)


def _output_length(padded_length: int, kernel_size: int, stride: int, dilation: int) -> int:
    dilated_kernel = dilation * (kernel_size - 1) + 1
    return (padded_length - dilated_kernel) // stride + 1


def upsample(x: Any, scale: int = 2, size: Sequence[int] | None = None) -> Tensor:
    """Resize by nearest neighbours, by a whole factor or to a `size` of (height, width)."""
    x = picture("upsample", x)
    batch, channels, height, width = x.shape
    scale = checks.integer("upsample", "scale", scale, least=1)
    if size is None:
        new_size: Shape = (height * scale, width * scale)
    else:
        new_size = checks.integers("upsample", "size", size, least=1, count=2)
        scale = new_size[0] // height
    if new_size == (height, width):
        return x
    if new_size == (height * scale, width * scale):
        return checks.apply(_UPSAMPLE, [x], (batch, channels, *new_size), scale=scale)

    if max(*new_size, height, width) > MAX_ROWS:
        raise ShapeError(
            f"upsample: cannot resize {x.shape} to {new_size}; other than by a whole factor the limit is 2**24"
        )
    for axis, new_length in enumerate(new_size, start=2):
        length = x.shape[axis]
        step = np.float32(length) / np.float32(new_length)  # in F32, so that ties fall as in PyTorch
        nearest = (np.arange(new_length, dtype=np.float32) * step).astype(int)
        x = take(x, np.minimum(nearest, length - 1), axis)
    return x


def avg_pool2d(x: Any, size: int = 2) -> Tensor:
    """Average each whole `size` by `size` square. What is left over at the edges is dropped."""
    x = picture("avg_pool2d", x)
    size = checks.integer("avg_pool2d", "size", size, least=1)
    batch, channels, height, width = x.shape
    rows = height // size
    columns = width // size
    if not rows or not columns:
        raise ShapeError(f"avg_pool2d: shape {x.shape} is smaller than a square of {size}")
    cropped = x[..., : rows * size, : columns * size]
    squares = cropped.reshape(batch, channels, rows, size, columns, size)
    return squares.mean((3, 5))


def max_pool2d(x: Any, size: Pair = 2, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """Take the largest value in each window. The stride is the size, unless it is given. Padding never counts."""
    x = picture("max_pool2d", x)
    sizes = checks.integers("max_pool2d", "size", size, least=1, count=2)
    strides = sizes if stride is None else checks.integers("max_pool2d", "stride", stride, least=1, count=2)
    pads = checks.integers("max_pool2d", "padding", padding, least=0, count=2)
    lengths = [_output_length(x.shape[2 + i] + 2 * pads[i], sizes[i], strides[i], 1) for i in range(2)]
    if min(lengths) < 1 or any(2 * pad > window for pad, window in zip(pads, sizes, strict=True)):
        raise ShapeError(f"max_pool2d: a window of {sizes} must fit inside {x.shape}, and be twice the padding {pads}")
    return checks.apply(_MAX_POOL2D, [x], (*x.shape[:2], *lengths), size=sizes, stride=strides, padding=pads)
