"""When the CPU multiplies in BF16, and the formats that keep a product's operands in that type between kernels."""

from sdrt.graph.dtypes import BF16, F32
from sdrt.kernels.cpu import native
from sdrt.kernels.formats import Format
from sdrt.kernels.match import Match


def multiplies_in_bf16(match: Match) -> bool:
    return match.precision is BF16 and bool(native.tile_unit())


def supports_bf16(match: Match) -> bool:
    return match.needs({'precision="bf16", and a processor that multiplies it': multiplies_in_bf16(match)})


def narrow_first(match: Match, *orders: tuple[int, ...] | None) -> list[Format]:
    """List an operand's formats. A result is written in BF16 only if all that read it would round it anyway."""
    dtypes = [BF16, F32] if multiplies_in_bf16(match) else [F32]
    return [Format(dtype, order) for dtype in dtypes for order in orders or [None]]


def in_bf16(match: Match, *operands: str | int) -> list[bool]:
    return [match.format(operand).dtype is BF16 for operand in operands]
