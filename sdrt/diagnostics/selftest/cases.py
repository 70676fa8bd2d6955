"""What each kernel is tried on: ragged sizes, views, and every ending. Large cases reach the tiles of a real card."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sdrt import ops
from sdrt.diagnostics.selftest import q8_cases
from sdrt.diagnostics.selftest.case import Case
from sdrt.graph.dtypes import F32, Shape
from sdrt.graph.node import Node
from sdrt.graph.tensor import Tensor, outputs_of
from sdrt.kernels.formats import QUANTISE_ROWS
from sdrt.nets.blocks import situ, swiglu


def _convolution(x: Shape, weight: Shape, addend: Shape = (), upsample: bool = False, **options: Any) -> Case:
    """A norm comes first, so that the picture arrives in 16 bits."""

    def function(x: Tensor, *rest: Tensor) -> Tensor:
        x = ops.group_norm(x, 1)
        y = ops.conv2d(ops.upsample(x) if upsample else x, rest[-2], rest[-1], **{"padding": 1, **options})
        return rest[0] + y if addend else y

    return Case("group_norm conv2d", function, [x, addend] if addend else [x], [weight, weight[:1]])


def _stream_convolution(x: Shape, weight: Shape, upsample: bool = False, **options: Any) -> Case:
    """Of a residual stream that lies past F16's range, as in a VAE."""

    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.conv2d(ops.upsample(x) if upsample else x, weight, bias, **options)

    return Case("conv2d", function, [x], [weight, weight[:1]], gain=1e6, precise=True)


def _group_norm(x: Shape, groups: int, offset: float = 0) -> Case:
    return Case(
        "group_norm", lambda x, *affine: ops.silu(ops.group_norm(x, groups, *affine)), [x], [x[1:2]] * 2, offset=offset
    )


def _attention(q: Shape, keys: int, shared: int = 0, mask: Shape = (), by_head: bool = False, **options: Any) -> Case:
    """Tokens come before heads, as a linear layer leaves them."""

    def function(*given: Tensor) -> Tensor:
        q, k, v = (x.swapaxes(1, 2) for x in given[:3])
        extra: dict[str, Any] = dict(zip(["mask"] * bool(mask) + ["slopes", "sinks"] * by_head, given[3:], strict=True))
        return ops.attention(q, k, v, **extra, **options).swapaxes(1, 2)

    k = (q[0], keys, shared or q[2], q[3])
    return Case("attention", function, [q, k, k, *[mask] * bool(mask)], [q[2:3]] * 2 * by_head)


def _sage(mode: str, q: Shape, keys: int, shared: int = 0) -> Case:
    plain, offsets = _attention(q, keys, shared), np.linspace(-8, 8, q[3], dtype=np.float32)

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return plain.function(q, k + offsets, v)

    return replace(plain, kernels="sage_attention", function=function, attention=mode)


def _modulated(x: Tensor, mod: Tensor) -> Tensor:
    shift, scale = ops.split(mod, 2, -1)
    return ops.layer_norm(x) * (1 + scale) + shift


def _after_norm(rows: int, depth: int, ending: Callable[..., Tensor], weights: list[Shape], *inputs: Shape) -> Case:
    return Case(
        "rows linear",
        lambda x, mod, *rest: ending(_modulated(x, mod), *rest),
        [(rows, depth), (1, 2 * depth), *inputs],
        weights,
    )


def _gelu(rows: int, width: int, depth: int) -> Case:
    return _after_norm(rows, depth, lambda x, w, b: ops.gelu(ops.linear(x, w, b), "tanh"), [(width, depth), (width,)])


def _gated(rows: int, width: int, depth: int, gating: Callable[..., Tensor]) -> Case:
    return _after_norm(
        rows, depth, lambda x, up, gate: gating(ops.linear(x, up), ops.linear(x, gate)), [(width, depth)] * 2
    )


def _residual(rows: int, width: int, depth: int) -> Case:
    def ending(x: Tensor, stream: Tensor, gate: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return stream + gate * ops.linear(x, w, b)

    return _after_norm(rows, depth, ending, [(width, depth), (width,)], (rows, width), (1, width))


def _heads(rows: int, heads: int, size: int, depth: int, interleaved: bool) -> Case:
    def ending(x: Tensor, cos: Tensor, sin: Tensor, w: Tensor, gain: Tensor) -> Tensor:
        return ops.rope(ops.rms_norm(ops.linear(x, w).reshape(rows, heads, size), gain), cos, sin, interleaved)

    return _after_norm(rows, depth, ending, [(heads * size, depth), (size,)], *[(rows, 1, size // 2)] * 2)


def _joined(rows: int, width: int, first: int, second: int) -> Case:
    def function(a: Tensor, b: Tensor, w: Tensor) -> Tensor:
        return ops.linear(ops.concat([ops.rms_norm(a), ops.rms_norm(b)], -1), w)

    return Case("rows rows linear", function, [(rows, first), (rows, second)], [(width, first + second)])


def _low_rank(rows: int, width: int, depth: int, stored: str) -> Case:
    weights = [(width, depth), (width,), (20, depth), (width, 20)]
    case = _after_norm(rows, depth, lambda x, w, b, *pair: ops.silu(ops.linear(x, w, b, (pair[0], pair[1]))), weights)
    kernels = "rows rows linear linear" if stored == "int8" else "rows linear linear"
    return replace(case, kernels=kernels, stored=stored, packed=1, quantises=stored == "int8")


def _in_8_bits(case: Case, stored: str = "int8", kernels: str = "rows linear") -> Case:
    return replace(case, kernels=kernels, stored=stored, quantises=True)


def _through_int8_rows(x: Tensor) -> Tensor:
    """No op asks for this conversion; reading its result takes the one back.

    The case gives it a weight: the result could reuse an input's memory, and so look right without being written.
    That weight is F32, because BF16 values fall exactly between two codes, where either rounding is right.
    """
    return outputs_of(Node(QUANTISE_ROWS, [x], {}, [(x.shape, F32)]))[0]


def _every_formula(x: Tensor, y: Tensor) -> Tensor:
    smooth = ops.softplus(x) + ops.gelu(x) * ops.quick_gelu(y) - ops.sin(x) * ops.cos(y) / ops.sqrt(ops.exp(y))
    return smooth + ops.log(abs(ops.clip(x, 0.5))) * ops.leaky_relu(y) + ops.relu(x) * ops.rsqrt(ops.square(y) + 1)


_BLOCK_TYPES = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_K", "q5_K", "q6_K")
_SAGE_MODES = ("sage1", "sage2", "sage2++")

SHARED = {
    "conv 3x3": _convolution((2, 16, 9, 7), (48, 16, 3, 3), (2, 48, 9, 7)),
    "conv from RGB": _convolution((3, 3, 8, 8), (33, 3, 3, 3), (3, 33, 1, 1)),
    "conv deep": _convolution((1, 304, 5, 6), (3, 304, 3, 3)),
    "conv down": _convolution((2, 16, 9, 8), (16, 16, 3, 3), padding=((0, 1), (0, 1)), stride=2),
    "conv up": _convolution((2, 48, 3, 5), (24, 48, 3, 3), (1, 24, 1, 1), upsample=True),
    "conv 1x1": _convolution((2, 21, 11, 13), (70, 21, 1, 1), padding=0, upsample=True),
    "conv uneven": _convolution((1, 5, 12, 11), (7, 5, 2, 5), padding=((3, 0), (1, 2)), stride=(1, 2), dilation=(2, 1)),
    "linear": Case(
        "linear", lambda x, y, w, b: ops.linear(x, w, b) + y, [(3, 67, 48), (3, 67, 160)], [(160, 48), (160,)]
    ),
    "linear one row": Case("linear", ops.linear, [(1, 531)], [(19, 531), (19,)]),
    "group norm": _group_norm((2, 32, 7, 9), 8),
    "group norm odd": Case("group_norm", lambda x: ops.group_norm(x, 3), [(3, 30, 5)]),
    "group norm offset": _group_norm((1, 20, 50, 45), 2, offset=100),
    "formulas": Case("rows", _every_formula, [(3, 5, 37), (3, 1, 37)]),
    "modulation": Case("rows", _modulated, [(2, 9, 100), (2, 1, 200)], offset=3),
    "glu": Case("rows", lambda x, y: ops.glu(x[2:], "silu", True) * y, [(9, 3, 50), (3, 1)]),
    "norm and rope": Case(
        "rows", lambda x, c, s, w: ops.rope(ops.rms_norm(x, w), c, s), [(2, 7, 3, 32), *[(7, 1, 16)] * 2], [(32,)]
    ),
    "linear and GELU": _gelu(270, 264, 80),
    "linear and GEGLU": _after_norm(40, 64, lambda x, w, b: ops.glu(ops.linear(x, w, b), "gelu"), [(192, 64), (192,)]),
    "linear and SwiGLU": _gated(37, 72, 96, swiglu),
    "INT8 and SiTU": _in_8_bits(_gated(50, 72, 1280, situ)),
    "INT8 and residual": _in_8_bits(_residual(150, 264, 192)),
    "INT8 of a join": _in_8_bits(_joined(20, 40, 128, 384), kernels="rows rows rows linear"),
    "INT8 rows and back": Case(
        "quantise_rows dequantise_rows", _through_int8_rows, [], [(3, 1100)], "f32", partner="quantise_rows"
    ),
    "attention": _attention((2, 70, 2, 40), 205),
    "attention grouped": _attention((1, 150, 4, 64), 150, shared=2, causal=True),
    "attention masked": _attention((2, 9, 3, 52), 130, mask=(2, 1, 1, 130)),
    "attention, wide head": _attention((1, 40, 1, 384), 40),
    "join and gate": Case("rows", lambda a, b, c: ops.concat([a, b]) * c, [(3, 2, 600), (4, 2, 600), (600,)]),
    "norm and paired rope": Case(
        "rows", lambda x, c, s: ops.rope(ops.rms_norm(x), c, s, True), [(5, 2, 16), *[(5, 1, 8)] * 2]
    ),
}
_WINOGRAD = {
    "winograd": _convolution((3, 32, 13, 6), (35, 32, 3, 3), (3, 35, 13, 6)),
    "winograd deep": _convolution((1, 304, 5, 4), (40, 304, 3, 3), (1, 40, 1, 1), upsample=True),
    "winograd in chunks": _convolution((2, 32, 70, 61), (32, 32, 3, 3), padding=((0, 2), (0, 0))),
}
CPU = SHARED | {name: replace(case, kernels="group_norm conv2d_winograd") for name, case in _WINOGRAD.items()}
GPU = SHARED | {
    "conv wide": _convolution((1, 64, 19, 21), (136, 64, 3, 3), (1, 136, 19, 21)),
    "conv up, past F16": _stream_convolution((1, 32, 9, 15), (24, 32, 3, 3), upsample=True, padding=1),
    "conv 1x1, past F16": _stream_convolution((2, 48, 7, 9), (40, 48, 1, 1)),
    "matmul": Case("matmul", ops.matmul, [(2, 3, 17, 40), (2, 3, 40, 9)]),
    "matmul shared": Case("matmul", lambda a, b: a @ b.T, [(3, 17, 33), (21, 33)]),
    "join and cast": Case("rows", lambda a, b: ops.concat([a, b]).astype("f16") * 2, [(3, 2, 20), (4, 2, 20)]),
    "linear and heads": _heads(45, 3, 32, 64, interleaved=True),
    "linear of a join": _joined(33, 40, 256, 512),
    "linear of some rows": Case("linear", lambda x, w: ops.linear(x[5:], w), [(30, 256)], [(24, 256)]),
    "INT8 and heads": _in_8_bits(_heads(33, 2, 64, 48, interleaved=False)),
    "INT8 with a LoRA": _low_rank(40, 48, 256, "int8"),
    "INT8, few rows": replace(_gelu(3, 40, 256), stored="int8"),
    "FP8": _in_8_bits(_residual(40, 56, 160), "fp8"),
    "FP8, few rows": replace(_gelu(2, 40, 48), stored="fp8"),
    "q8_0 with a LoRA": _low_rank(40, 48, 96, "q8_0"),
    "q8_0, one row with a LoRA": _low_rank(1, 46, 128, "q8_0"),
    "q4_K, few rows": replace(_gelu(1, 40, 512), stored="q4_K"),
    **{kind: Case("linear", ops.linear, [(20, 512)], [(19, 512)], kind) for kind in _BLOCK_TYPES},
    "attention capped": _attention((1, 20, 2, 72), 33, mask=(20, 33), by_head=True, cap=2),
    "attention, few queries": _attention((1, 3, 1, 128), 700, by_head=True),
    **{mode: _sage(mode, (1, 70, 2, 64), 200, shared=1) for mode in _SAGE_MODES},
    **q8_cases.CASES,
}
LARGE = {
    "large conv": _convolution((2, 320, 64, 61), (320, 320, 3, 3), (2, 320, 64, 61)),
    "large conv up": _convolution((1, 96, 90, 100), (256, 96, 3, 3), upsample=True),
    "large conv up, past F16": _stream_convolution((1, 256, 90, 100), (128, 256, 3, 3), upsample=True, padding=1),
    "large conv into F32": replace(
        _convolution((1, 128, 150, 161), (128, 128, 3, 3), (1, 128, 150, 161)), precise=True
    ),
    "large conv, few pixels": _convolution((2, 1280, 8, 8), (1280, 1280, 3, 3), (2, 1280, 1, 1)),
    "large group norm": _group_norm((1, 128, 300, 300), 32),
    "large GELU": _gelu(2100, 2056, 1040),
    "large SwiGLU": _gated(2100, 1032, 1024, swiglu),
    "large heads": _heads(2100, 17, 128, 512, interleaved=True),
    "large join": _joined(2100, 2056, 512, 1024),
    "large INT8 and SiTU": _in_8_bits(_gated(2100, 1032, 3072, situ)),
    "large INT8 and heads": _in_8_bits(_heads(2100, 17, 128, 768, interleaved=False)),
    "large FP8": _in_8_bits(_residual(2100, 2056, 1024), "fp8"),
    "large q4_K with a LoRA": _low_rank(2100, 2056, 1024, "q4_K"),
    "large causal attention": _attention((2, 1100, 8, 128), 1100, shared=4, causal=True),
    **{
        f"attention by {size}": _attention((1, 1100, 8, size), 530)
        for size in (40, 80, 96, 112, 120, 160, 192, 256, 320, 512)
    },
    **{f"large {mode}": _sage(mode, (1, 300, 4, 128), 4100) for mode in _SAGE_MODES},
}
