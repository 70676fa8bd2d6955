"""The patterns that the CPU and GPU kernels share, and what they ask about them."""

from typing import NamedTuple

from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.kernels.formats import Format
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern

TOKENS_BEFORE_HEADS = (0, 2, 1, 3)  # as a linear layer writes them
MAX_INT8_DEPTH = 131071  # int32 cannot overflow

_UPSAMPLED = Pattern("upsample", "x", optional=True)
_CONVOLVED = Pattern("conv2d", _UPSAMPLED, "weight", "bias")
CONVOLUTION = Pattern("add", _CONVOLVED, "addend", optional=True)
GROUP_NORM = Pattern("silu", Pattern("group_norm", "x", "weight", "bias"), optional=True)


class AddendStrides(NamedTuple):
    """Of a convolution's channels-last addend, in elements; 0 where it is broadcast."""

    sample: int
    pixel: int


def channels_last(shape: Shape, dtype: object = "f32") -> Format:
    """Return the format that has axis 1 innermost, for any number of axes."""
    order = (0, *range(2, len(shape)), 1) if len(shape) > 2 else None
    return Format(dtype, order)


def convolution_addend(match: Match) -> AddendStrides | None:
    """Return the strides of a convolution's addend, or None for one that the kernels cannot take."""
    addend = match.inputs["addend"]
    if addend is None:
        return AddendStrides(0, 0)
    out = match.outputs[0]
    if match.result("conv2d").shape != out.shape or addend.ndim != 4:
        return None
    samples, channels, height, width = addend.shape
    if channels != out.shape[1] or (height, width) not in (out.shape[2:], (1, 1)):
        return None
    return AddendStrides(
        sample=channels * height * width if samples > 1 else 0,
        pixel=0 if (height, width) == (1, 1) else channels,
    )


def supports_convolution(match: Match) -> bool:
    return match.needs(
        {
            "no upsampling but by 2": not match.has("upsample") or match.attrs("upsample")["scale"] == 2,
            "a single group": match.attrs("conv2d")["groups"] == 1,
            "an addend for each channel or each pixel": convolution_addend(match) is not None,
        }
    )


def is_packed(weight: Tensor) -> bool:
    """Say whether a weight would grow if a kernel kept it in 16 bits."""
    return weight.dtype.block_bytes < 2 * weight.dtype.block


def shape_of(match: Match, operand: str | int) -> Shape:
    """Return the shape of an input (by name) or an output (by number)."""
    tensor = match[operand] if isinstance(operand, str) else match.outputs[operand]
    return tensor.shape


def token_strides(match: Match, *operands: str | int) -> list[int]:
    """Return the strides by sample, head and token of each of these operands of attention."""
    strides: list[int] = []
    for operand in operands:
        strides += match.format(operand).strides(shape_of(match, operand))[:3]
    return strides


def mask_strides(match: Match) -> list[int]:
    """Return the strides of attention's mask by sample, head, query and key; 0 where broadcast."""
    if match.inputs["mask"] is None:
        return [0, 0, 0, 0]
    shape = match["mask"].shape
    strides = Format().strides(shape)
    return [stride if size > 1 else 0 for stride, size in zip(strides, shape, strict=True)]
