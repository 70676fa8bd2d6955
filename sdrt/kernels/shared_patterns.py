"""The patterns that the CPU and GPU kernels share, and what they ask about them."""

from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.kernels.formats import Format
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern

TOKENS_BEFORE_HEADS = (0, 2, 1, 3)  # as a linear layer writes them
MAX_INT8_DEPTH = 131071  # int32 cannot overflow

_UPSAMPLED = Pattern("upsample", "x", optional=True)
CONVOLUTION = Pattern("add", Pattern("conv2d", _UPSAMPLED, "weight", "bias"), "addend", optional=True)
GROUP_NORM = Pattern("silu", Pattern("group_norm", "x", "weight", "bias"), optional=True)


def channels_last(shape: Shape, dtype: object = "f32") -> Format:
    return Format(dtype, (0, *range(2, len(shape)), 1) if len(shape) > 2 else None)


def convolution_addend(match: Match) -> tuple[int, int] | None:
    """The strides, by sample and by pixel, of a channels-last addend; None for one that the kernels cannot take."""
    addend, out = match.inputs["addend"], match.outputs[0]
    if addend is None:
        return 0, 0
    fits = match.result("conv2d").shape == out.shape
    if (
        not fits
        or addend.ndim != 4
        or addend.shape[1] != out.shape[1]
        or addend.shape[2:] not in (out.shape[2:], (1, 1))
    ):
        return None
    return (addend.size // len(addend) if len(addend) > 1 else 0), (0 if addend.shape[2:] == (1, 1) else out.shape[1])


def supports_convolution(match: Match) -> bool:
    doubles = not match.has("upsample") or match.attrs("upsample")["scale"] == 2
    return doubles and match.attrs("conv2d")["groups"] == 1 and convolution_addend(match) is not None


def is_packed(weight: Tensor) -> bool:
    """Whether it would grow if a kernel kept it in 16 bits."""
    return weight.dtype.block_bytes < 2 * weight.dtype.block


def shape_of(match: Match, operand: str | int) -> Shape:
    return (match[operand] if isinstance(operand, str) else match.outputs[operand]).shape


def token_strides(match: Match, *operands: str | int) -> list[int]:
    """Of attention's operands, by sample, head and token."""
    return [stride for x in operands for stride in match.format(x).strides(shape_of(match, x))[:3]]


def mask_strides(match: Match) -> list[int]:
    shape = (1,) * 4 if match.inputs["mask"] is None else match["mask"].shape
    return [stride * (length > 1) for stride, length in zip(Format().strides(shape), shape, strict=True)]
