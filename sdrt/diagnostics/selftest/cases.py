"""The test cases of each kernel: ragged sizes, views, and every epilogue.

The large ones reach the tiles of a real card.
"""

from dataclasses import replace

from sdrt import ops
from sdrt.diagnostics.selftest import builders as build
from sdrt.diagnostics.selftest import q8_cases
from sdrt.diagnostics.selftest.case import Case
from sdrt.nets.blocks import situ, swiglu

_BLOCK_TYPES = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_K", "q5_K", "q6_K")
_SAGE_MODES = ("sage1", "sage2", "sage2++")

SHARED = {
    "conv 3x3": build.convolution((2, 16, 9, 7), (48, 16, 3, 3), (2, 48, 9, 7)),
    "conv from RGB": build.convolution((3, 3, 8, 8), (33, 3, 3, 3), (3, 33, 1, 1)),
    "conv deep": build.convolution((1, 304, 5, 6), (3, 304, 3, 3)),
    "conv down": build.convolution((2, 16, 9, 8), (16, 16, 3, 3), padding=((0, 1), (0, 1)), stride=2),
    "conv up": build.convolution((2, 48, 3, 5), (24, 48, 3, 3), (1, 24, 1, 1), upsample=True),
    "conv 1x1": build.convolution((2, 21, 11, 13), (70, 21, 1, 1), padding=0, upsample=True),
    "conv uneven": build.convolution(
        (1, 5, 12, 11), (7, 5, 2, 5), padding=((3, 0), (1, 2)), stride=(1, 2), dilation=(2, 1)
    ),
    "linear": Case(
        "linear",
        lambda x, addend, weight, bias: ops.linear(x, weight, bias) + addend,
        inputs=[(3, 67, 48), (3, 67, 160)],
        weights=[(160, 48), (160,)],
    ),
    "linear one row": Case("linear", ops.linear, [(1, 531)], [(19, 531), (19,)]),
    "group norm": build.group_norm((2, 32, 7, 9), 8),
    "group norm odd": Case("group_norm", lambda x: ops.group_norm(x, 3), [(3, 30, 5)]),
    "group norm offset": build.group_norm((1, 20, 50, 45), 2, offset=100),
    "formulas": Case("rows", build.every_formula, [(3, 5, 37), (3, 1, 37)]),
    "modulation": Case("rows", build.modulated_norm, [(2, 9, 100), (2, 1, 200)], offset=3),
    "glu": Case(
        "rows",
        lambda x, y: ops.glu(x[2:], "silu", gate_first=True) * y,
        inputs=[(9, 3, 50), (3, 1)],
    ),
    "norm and rope": Case(
        "rows",
        lambda x, cos, sin, gain: ops.rope(ops.rms_norm(x, gain), cos, sin),
        inputs=[(2, 7, 3, 32), (7, 1, 16), (7, 1, 16)],
        weights=[(32,)],
    ),
    "linear and GELU": build.linear_gelu(270, 264, 80),
    "linear and GEGLU": build.linear_geglu(40, 192, 64),
    "linear and SwiGLU": build.linear_gated(37, 72, 96, swiglu),
    "INT8 and SiTU": build.in_8_bits(build.linear_gated(50, 72, 1280, situ)),
    "INT8 and residual": build.in_8_bits(build.linear_residual(150, 264, 192)),
    "INT8 of a join": build.in_8_bits(build.linear_of_concat(20, 40, 128, 384), kernels="rows rows rows linear"),
    "INT8 rows and back": Case(
        "quantise_rows dequantise_rows",
        build.through_int8_rows,
        inputs=[],
        weights=[(3, 1100)],
        stored="f32",
        partner="quantise_rows",
    ),
    "choices": Case(
        " ".join(["elementwise"] * 5),
        lambda a, b: ops.where(a < b, ops.maximum(a, b), ops.erf(ops.round(b))),
        inputs=[(3, 1500), (3, 1500)],
    ),
    "positions": Case(
        "extreme elementwise elementwise elementwise", lambda x: (x.argmax(-1) - 999) // 7 % 50, [(9, 5000)]
    ),
    "extremes": Case("extreme extreme", lambda x: x.max(-1).min(-1), [(5, 7, 33)]),
    "attention": build.attention((2, 70, 2, 40), 205),
    "attention grouped": build.attention((1, 150, 4, 64), 150, kv_heads=2, causal=True),
    "attention masked": build.attention((2, 9, 3, 52), 130, mask=(2, 1, 1, 130)),
    "attention, wide head": build.attention((1, 40, 1, 384), 40),
    "cached attention": build.cached_attention(70),
    "cached attention, one token": build.cached_attention(1),
    "join and gate": Case(
        "rows",
        lambda a, b, gate: ops.concat([a, b]) * gate,
        inputs=[(3, 2, 600), (4, 2, 600), (600,)],
    ),
    "norm and paired rope": Case(
        "rows",
        lambda x, cos, sin: ops.rope(ops.rms_norm(x), cos, sin, interleaved=True),
        inputs=[(5, 2, 16), (5, 1, 8), (5, 1, 8)],
    ),
}
_WINOGRAD = {
    "winograd": build.convolution((3, 32, 13, 6), (35, 32, 3, 3), (3, 35, 13, 6)),
    "winograd deep": build.convolution((1, 304, 5, 4), (40, 304, 3, 3), (1, 40, 1, 1), upsample=True),
    "winograd in chunks": build.convolution((2, 32, 70, 61), (32, 32, 3, 3), padding=((0, 2), (0, 0))),
}
CPU = SHARED | {
    **{name: replace(case, kernels="group_norm conv2d_winograd") for name, case in _WINOGRAD.items()},
    **{f"{name} and residual": build.in_8_bits(build.linear_residual(203, 350, 768), name) for name in _BLOCK_TYPES},
    **{f"{name}, few rows": build.in_8_bits(build.linear_residual(3, 350, 768), name) for name in _BLOCK_TYPES},
    "sorting": Case("argsort", lambda x: ops.argsort(x, descending=True), [(5, 300)]),
    "running sums": Case("argsort integer_cumsum", lambda x: ops.cumsum(ops.argsort(x)), [(5, 300)]),
    "q8_0 and GEGLU, one row": build.in_8_bits(build.linear_geglu(1, 400, 736), "q8_0"),
    "q5_1 and GEGLU, one row": build.in_8_bits(build.linear_geglu(1, 400, 736), "q5_1"),
    "q8_0 and GEGLU": build.in_8_bits(build.linear_geglu(40, 400, 736), "q8_0"),
    "q4_K and SwiGLU": build.in_8_bits(build.linear_gated(37, 216, 1280, swiglu), "q4_K"),
}
GPU = SHARED | {
    "conv wide": build.convolution((1, 64, 19, 21), (136, 64, 3, 3), (1, 136, 19, 21)),
    "conv up, past F16": build.stream_convolution((1, 32, 9, 15), (24, 32, 3, 3), upsample=True, padding=1),
    "conv 1x1, past F16": build.stream_convolution((2, 48, 7, 9), (40, 48, 1, 1)),
    "conv of frames": build.frames_convolution((1, 48, 9, 19), 24),
    "matmul": Case("matmul", ops.matmul, [(2, 3, 17, 40), (2, 3, 40, 9)]),
    "matmul shared": Case("matmul", lambda a, b: a @ b.T, [(3, 17, 33), (21, 33)]),
    "join and cast": Case(
        "rows",
        lambda a, b: ops.concat([a, b]).astype("f16") * 2,
        inputs=[(3, 2, 20), (4, 2, 20)],
    ),
    "join of channels": Case("join_channels", lambda a, b: ops.concat([a, b], 1), [(2, 700, 3, 2), (2, 421, 3, 2)]),
    "linear and heads": build.linear_heads(45, 3, 32, 64, interleaved=True),
    "linear of a join": build.linear_of_concat(33, 40, 256, 512),
    "linear of some rows": Case(
        "linear",
        lambda x, weight: ops.linear(x[5:], weight),
        inputs=[(30, 256)],
        weights=[(24, 256)],
    ),
    "INT8 and heads": build.in_8_bits(build.linear_heads(33, 2, 64, 48, interleaved=False)),
    "INT8 of a wide join": build.in_8_bits(build.linear_of_concat(20, 24, 512, 1792), kernels="rows rows rows linear"),
    "INT8 with a LoRA": build.linear_lora(40, 48, 256, "int8"),
    "INT8 with an INT8 LoRA": build.int8_lora(40, 48, 256),
    "INT8 from q4_K": build.requantised(build.linear_gelu(512, 24, 768), "q4_K"),
    "INT8 from q5_0": build.requantised(build.linear_gelu(512, 24, 96), "q5_0"),
    "INT8, few rows": replace(build.linear_gelu(3, 40, 256), stored="int8"),
    "FP8": build.in_8_bits(build.linear_residual(40, 56, 160), "fp8"),
    "FP8, few rows": replace(build.linear_gelu(2, 40, 48), stored="fp8"),
    "q8_0 with a LoRA": build.linear_lora(40, 48, 96, "q8_0"),
    "q8_0, one row with a LoRA": build.linear_lora(1, 46, 128, "q8_0"),
    "q4_K, few rows": replace(build.linear_gelu(1, 40, 512), stored="q4_K"),
    **{kind: Case("linear", ops.linear, [(20, 512)], [(19, 512)], stored=kind) for kind in _BLOCK_TYPES},
    "attention capped": build.attention((1, 20, 2, 72), 33, mask=(20, 33), by_head=True, cap=2),
    "attention, few queries": build.attention((1, 3, 1, 128), 700, by_head=True),
    **{mode: build.sage(mode, (1, 70, 2, 64), 200, kv_heads=1) for mode in _SAGE_MODES},
    **q8_cases.CASES,
}
LARGE = {
    "large conv": build.convolution((2, 320, 64, 61), (320, 320, 3, 3), (2, 320, 64, 61)),
    "large conv up": build.convolution((1, 96, 90, 100), (256, 96, 3, 3), upsample=True),
    "large conv up, past F16": build.stream_convolution((1, 256, 90, 100), (128, 256, 3, 3), upsample=True, padding=1),
    "large conv into F32": replace(
        build.convolution((1, 128, 150, 161), (128, 128, 3, 3), (1, 128, 150, 161)), precise=True
    ),
    "large conv of frames": build.frames_convolution((1, 96, 150, 161), 96),
    "large conv, few pixels": build.convolution((2, 1280, 8, 8), (1280, 1280, 3, 3), (2, 1280, 1, 1)),
    "large group norm": build.group_norm((1, 128, 300, 300), 32),
    "large GELU": build.linear_gelu(2100, 2056, 1040),
    "large SwiGLU": build.linear_gated(2100, 1032, 1024, swiglu),
    "large heads": build.linear_heads(2100, 17, 128, 512, interleaved=True),
    "large, deep heads": build.linear_heads(2040, 16, 128, 2048, interleaved=True),
    "large, deep SwiGLU": build.linear_gated(2040, 1000, 2064, swiglu),
    "large join": build.linear_of_concat(2100, 2056, 512, 1024),
    "large INT8 and SiTU": build.in_8_bits(build.linear_gated(2100, 1032, 3072, situ)),
    "large INT8 and heads": build.in_8_bits(build.linear_heads(2100, 17, 128, 768, interleaved=False)),
    "large INT8 of a join": build.in_8_bits(
        build.linear_of_concat(130, 24, 3072, 12288), kernels="rows rows rows linear"
    ),
    "large INT8 of formulas": build.in_8_bits(
        Case("", lambda x, y, w: ops.linear(build.every_formula(x, y), w), [(3, 45, 3840), (3, 1, 1)], [(24, 3840)])
    ),
    "large INT8 with a LoRA": build.int8_lora(2100, 2056, 512, rank=32),
    "large INT8 with two LoRAs": build.gated_int8_loras(2100, 1032, 256, ranks=(16, 72)),
    "large FP8": build.in_8_bits(build.linear_residual(2100, 2056, 1024), "fp8"),
    "large INT8 from q6_K": build.requantised(build.linear_gelu(2100, 2056, 3072), "q6_K"),
    "large q4_K with a LoRA": build.linear_lora(2040, 2040, 2048, "q4_K", rank=24),
    "cached attention, long prompt": build.cached_attention(1100),
    "large causal attention": build.attention((2, 1100, 8, 128), 1100, kv_heads=4, causal=True),
    **{
        f"attention by {size}": build.attention((1, 1100, 8, size), 530)
        for size in (40, 80, 96, 112, 120, 160, 192, 256, 320, 512)
    },
    **{f"large {mode}": build.sage(mode, (1, 300, 4, 128), 4100) for mode in _SAGE_MODES},
    "sage2, long sums": build.sage("sage2", (1, 64, 1, 128), 33000, v_mean=1),
    "sage2, many heads": build.sage("sage2", (2, 600, 36, 64), 300, kv_heads=12),
}
HOPPER = {  # for the kernels that only sm_90 has
    "projected sage": build.projected_sage((1100,), heads=32, kv_heads=16, depth=272),
    "projected sage with a LoRA": build.projected_sage((700,), heads=2, kv_heads=2, depth=512, rank=32),
    "projected sage, joined": build.projected_sage((256, 1000), heads=3, kv_heads=3, depth=1024),
    "sage, quantised in parts": build.then_int8(
        build.projected_sage((256, 1001), heads=16, kv_heads=4, depth=256, gain=1),  # two roundings follow Sage's
        2048,
        "projected_sage linear linear rows",
        lambda y, _: ops.split(y, [256]),
    ),
    "sage, quantised in a join": build.then_int8(
        build.projected_sage((701,), heads=2, kv_heads=2, depth=512),
        768,
        "projected_sage linear",
        lambda y, x: [ops.concat([y, x], -1)],
    ),
    "INT8 MLP": build.then_int8(build.in_8_bits(build.linear_gelu(2101, 4352, 256)), 4352, "quantising_linear linear"),
    "gated INT8 MLP, in a join": build.then_int8(
        build.in_8_bits(build.linear_gated(1101, 1024, 256, swiglu)),
        1280,
        "quantising_linear linear",
        lambda y, x: [ops.concat([x, y], -1)],
    ),
}
