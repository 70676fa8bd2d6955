"""Linear layers in BF16, and on AMX also from ggml's blocks and in INT8."""

import struct

from sdrt.kernels import fusion
from sdrt.kernels.call import CFunction
from sdrt.kernels.cpu import linear, native
from sdrt.kernels.cpu.narrow import in_bf16, narrow_first, supports_bf16
from sdrt.kernels.cpu.tiles import blocking as blocks
from sdrt.kernels.cpu.tiles.weights import PANELS
from sdrt.kernels.match import Match
from sdrt.kernels.registry import Formats, kernel

_CHUNK_STEPS = 16  # which are whole blocks of every type
_PAIR_ROWS = 2 * blocks.TILE_HEIGHT
_ROWS = 256  # with fewer, reading the weights for each task takes longer than multiplying
_SMALL_WEIGHT_BYTES = 512 << 10  # it stays in L2, so a task can take whole rows, which memory gives fastest
_ROWS_BESIDE_SMALL_WEIGHT = 128


def _is_quantised(match: Match) -> bool:
    return linear.is_int8(match) or linear.is_gguf(match)


def _supports(match: Match) -> bool:
    needed = {"AMX for quantised weights": native.has_amx() or not _is_quantised(match)}
    return supports_bf16(match) and match.needs(needed) and linear.supports(match, blocks.PANEL_WIDTH)


def _preferred(match: Match) -> bool:
    """A large weight in blocks that few rows meet is left to `cpu.linear`, which does not unpack it."""
    if linear.is_gguf(match):
        pays = match.detail.region.rows >= linear.LEAST_GGUF_ROWS or match["w0"].size <= linear.SMALL_WEIGHT
        return match.needs({f"{linear.LEAST_GGUF_ROWS} rows": pays})
    return linear.preferred(match)


def _formats(match: Match) -> Formats:
    weights = linear.formats(match) if _is_quantised(match) else dict.fromkeys(fusion.names(match, "w"), PANELS)
    return {"x0": narrow_first(match), 0: narrow_first(match), **weights}


@kernel("cpu.tile_linear", fusion.PRODUCT, priority=30, supports=_supports, preferred=_preferred, formats=_formats)
def tile_linear(match: Match) -> CFunction:
    region = match.detail.region
    layers = len(match.detail.totals)
    lines = blocks.ceil_div(match["w0"].shape[1], blocks.LINE_BYTES if linear.is_int8(match) else blocks.LINE)

    is_small = layers * region.width * lines * blocks.LINE_BYTES <= _SMALL_WEIGHT_BYTES
    rows = blocks.even_part(region.rows, _ROWS_BESIDE_SMALL_WEIGHT if is_small else _ROWS, _PAIR_ROWS)
    if linear.is_gguf(match) or not blocks.can_keep_input(lines, rows * blocks.LINE_BYTES):
        rows = blocks.even_part(region.rows, blocks.MAX_ROWS, _PAIR_ROWS)  # among which a weight's cost is shared
    heights = {blocks.even_part(region.rows, most, _PAIR_ROWS) for most in (rows, rows // 2, rows // 4)}
    cuts = [blocks.Cut(each, blocks.ceil_div(region.rows, each), each * blocks.LINE_BYTES) for each in heights]
    (rows, _, plane_bytes, _), columns = blocks.quickest_cut(
        match.device.processors,
        cuts,
        region.width,
        lines,
        layers=layers,
        is_wide=is_small,
        unpacks=_is_quantised(match),
    )
    chunk = _CHUNK_STEPS if linear.is_gguf(match) else blocks.even_part(lines, blocks.MAX_STEPS, 1)
    blocking = blocks.blocking(rows, columns, lines, chunk, plane_bytes, layers, len(match.detail.instructions))

    # `struct tile_linear_params`
    state = blocking.state(match) + struct.pack("2q", *in_bf16(match, "x0", 0)) + linear.state(match)
    return CFunction(native.tile_library().sdrt_tile_linear, state)
