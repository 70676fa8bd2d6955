"""Turning a block of Sage's integer scores into FP8 weights, with no exponential. Scaled scores are in base 2.

The bits of a float are nearly its logarithm (Schraudolph, 1999). In FP8 they rise by 8 as the value
doubles, so a weight's byte is a linear function of its score. That errs by 3.1%, where rounding the
true weight errs by 2.6%, but the largest weight of each block is exact.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdrt.kernels.gpu import sage_kernels

_LARGEST_BYTE = gl.constexpr(126)  # which is 448
_STEEPEST = gl.constexpr(0.5)  # bytes for a unit of score; beyond that, F32's rounding could pass the largest byte
_DEEPEST = gl.constexpr(30)  # a block that lies further below the maximum counts as if it lay there, lest sums overflow


@gluon.jit
def block_weights(scores: gl.tensor, scales: gl.tensor, visible: gl.tensor, row_max: gl.tensor) -> Any:
    """Return the weights of the first so many `visible` keys, and 0 for the others.

    In each row the largest is 448, and stands for 2 ** unit. That unit follows, and then each row's new maximum.
    """
    if visible < scores.shape[1]:
        columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where(columns < visible, scores, sage_kernels.HIDDEN)
    highest = gl.convert_layout(_row_max(scores), row_max.type.layout, assert_trivial=True).to(gl.float32)

    scales = gl.maximum(scales, sage_kernels.LEAST_SCALE)
    slopes = gl.minimum(8 * scales, _STEEPEST)
    weights = _to_bytes(scores.to(gl.float32) * slopes[:, None] + (_LARGEST_BYTE - highest * slopes)[:, None])

    block_max = highest * scales
    row_max = gl.maximum(row_max, block_max)
    return weights, gl.where(block_max < row_max - _DEEPEST, row_max - _DEEPEST, block_max), row_max


@gluon.jit
def _row_max(x: gl.tensor) -> Any:
    """Reduce two axes of a thread's own values in turn, since short chains wait less, and then a row's four threads."""
    by_thread = gl.permute(gl.reshape(x, (x.shape[0], x.shape[1] // 16, 4, 4)), (0, 2, 3, 1))
    return gl.max(gl.max(gl.max(by_thread, 3), 2), 1)


@gluon.jit
def _to_bytes(x: gl.tensor) -> Any:
    """Round four values to bytes, negative ones to 0, and pack them as wgmma reads FP8. It takes two instructions."""
    CODE: gl.constexpr = """{
        .reg .s32 a, b, c, d, high;
        cvt.rni.s32.f32 a, $1;
        cvt.rni.s32.f32 b, $2;
        cvt.rni.s32.f32 c, $3;
        cvt.rni.s32.f32 d, $4;
        cvt.pack.sat.u8.s32.b32 high, d, c, 0;
        cvt.pack.sat.u8.s32.b32 $0, b, a, high;
    }"""
    return gl.inline_asm_elementwise(CODE, "=r,f,f,f,f", [x], gl.float8e4nv, is_pure=True, pack=4)
