"""The test cases of the CPU's kernels for BF16. The large ones take several tasks, and several chunks of the depth."""

import re
from dataclasses import replace
from typing import Any

from sdrt import ops
from sdrt.diagnostics.selftest import builders as build
from sdrt.diagnostics.selftest.case import Case
from sdrt.diagnostics.selftest.cases import CPU, SHARED
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor
from sdrt.nets.blocks import swiglu


def _on_tiles(cases: dict[str, Case]) -> dict[str, Case]:
    """Blocks are unpacked to BF16 there, so only INT8 meets quantised activations."""
    return {
        f"tiles: {name}": replace(
            case,
            kernels=re.sub(r"\b(linear|conv2d|attention)\b", r"tile_\1", case.kernels),
            quantises=case.stored == "int8",
            precision="bf16",
        )
        for name, case in cases.items()
    }


def _chain(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Each kernel passes BF16 to the next."""
    h = ops.linear(ops.layer_norm(x), first).reshape(1, len(x), 2, -1).swapaxes(1, 2)
    return ops.linear(ops.attention(h, h, h).swapaxes(1, 2).reshape(len(x), -1), second)


def _int8_convolution(x: Shape, weight: Shape, result: Shape, **options: Any) -> Case:
    def function(x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return addend + ops.conv2d(ops.silu(ops.group_norm(x, 2)), weight, bias, padding=1, **options)

    return Case("group_norm conv2d", function, [x, result], [weight, weight[:1]], convolution="int8")


_SHARED_NAMES = [name for name in SHARED if name.startswith(("linear", "attention"))]
_DOT_PRODUCTS = _on_tiles(
    {name: SHARED[name] for name in [*_SHARED_NAMES, "conv deep", "conv down", "conv 1x1", "conv 3x3", "conv up"]}
    | {
        "conv uneven": build.convolution((3, 9, 12, 11), (7, 9, 2, 5), padding=((3, 0), (1, 2)), stride=(1, 2)),
        "conv narrow": build.convolution((5, 24, 9, 1), (40, 24, 3, 3), (5, 40, 9, 1)),
        "conv wide": build.convolution((2, 16, 21, 83), (24, 16, 3, 3), (2, 24, 21, 83)),
        "conv down, deep": build.convolution((2, 530, 23, 22), (40, 530, 3, 3), stride=2),
        "INT8 conv": _int8_convolution((3, 40, 7, 9), (72, 40, 3, 3), (3, 72, 1, 1)),
        "INT8 conv, wide": _int8_convolution((1, 32, 21, 83), (33, 32, 3, 3), (1, 33, 21, 83)),
        "INT8 conv, deep": _int8_convolution((1, 1400, 23, 22), (32, 1400, 3, 3), (1, 32, 12, 11), stride=2),
        "linear deep": build.linear_gated(530, 72, 1700, swiglu),
        "chain": Case("rows linear attention linear", _chain, [(300, 50)], [(80, 50), (30, 80)]),
    }
)
_AMX = _on_tiles(
    {name: case for name, case in CPU.items() if case.quantises and not name.endswith(("few rows", "one row"))}
    | {
        "conv up, wide": build.convolution((2, 40, 9, 70), (72, 40, 3, 3), (2, 72, 18, 140), upsample=True),
        "conv, patch in chunks": build.convolution((3, 800, 11, 16), (40, 800, 3, 3), (3, 40, 1, 1)),
        "INT8 deep": build.in_8_bits(build.linear_gelu(530, 40, 3344)),
    }
)
BY_UNIT = {"": {}, "neon": _DOT_PRODUCTS, "avx512": _DOT_PRODUCTS, "amx": _DOT_PRODUCTS | _AMX}
