"""Those of the tile functions that need a Gluon form of their own, since each result must be given its layout."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdrt.kernels.gpu import tile_ops

norm_rows = tile_ops.norm_rows
sigmoid = tile_ops.sigmoid
tanh = tile_ops.tanh


@gluon.jit
def rms_norm_heads(x: gl.tensor, eps: gl.constexpr, D: gl.constexpr) -> Any:
    return gl.convert_layout(tile_ops.rms_norm_heads(x, eps, D), x.type.layout)


@gluon.jit
def table_offsets(rows: gl.tensor, PAIRS: gl.constexpr, INTERLEAVED: gl.constexpr) -> Any:
    """Return the rows and columns of a table of RoPE, so that each thread reads the angles of its own pairs."""
    TILE: gl.constexpr = rows.type.layout
    RUN: gl.constexpr = TILE.size_per_thread[1] // 2 if INTERLEAVED else TILE.size_per_thread[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], TILE.threads_per_warp, TILE.warps_per_cta, TILE.order)
    return gl.convert_layout(rows, LAYOUT), gl.arange(0, PAIRS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def rope(x: gl.tensor, cos: gl.tensor, sin: gl.tensor, D: gl.constexpr, INTERLEAVED: gl.constexpr) -> Any:
    a, b = tile_ops.split_pairs(x, D, INTERLEAVED)
    TABLE: gl.constexpr = gl.SliceLayout(1, a.type.layout)
    cos = gl.convert_layout(cos.broadcast_to(a.shape[0], D // 2), TABLE)
    sin = gl.convert_layout(sin.broadcast_to(a.shape[0], D // 2), TABLE)
    return gl.convert_layout(tile_ops.rotate_pairs(a, b, cos, sin, INTERLEAVED), x.type.layout)
