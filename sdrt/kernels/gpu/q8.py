"""Patterns around Q8_0 weights that one launch can do.

The generated `linear` takes one product and its epilogue.
"""

import math
from collections.abc import Callable
from typing import Any

import triton

from sdrt.graph.dtypes import as_dtype
from sdrt.graph.tensor import Tensor, producer
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format
from sdrt.kernels.gpu import blocks, common, q8_kernels
from sdrt.kernels.gpu.configs import FEW_ROWS, Config
from sdrt.kernels.gpu.q8_launches import autotuned, is_gemv, optional_output, product_launch, project_launch
from sdrt.kernels.match import Match
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.regions import rows_in
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Autotuner

_Q8_0 = as_dtype("q8_0")
_MAX_STREAMS = 8
_MIN_K_PER_SPLIT = 1024


def _is_q8(weight: Tensor) -> bool:
    return isinstance(weight, Weight) and weight.dtype is _Q8_0


def _q8_linear(weight: str) -> Pattern:
    """Match a product of a few rows, x, and the Q8_0 weight of this name."""
    return Pattern("linear", "x", weight, label=weight, where=lambda x, w: _is_q8(w) and rows_in(x) <= FEW_ROWS)


def _formats(match: Match) -> Formats:
    """Keep the weights in their blocks. Activations are small here, so they stay in F32."""
    return {name: Format(_Q8_0) for name, x in match.inputs.items() if x is not None and _is_q8(x)}


def _q8_kernel(
    name: str,
    patterns: Any,
    formats: Callable[[Match], Formats] = _formats,
    **options: Any,
) -> Any:
    return common.gpu_kernel(f"q8_{name}", patterns, formats=formats, **options)


def _split_count(match: Match) -> int:
    """Say into how many splits to cut K, so that there is work for the whole card."""
    n, k = match["w"].shape
    block_n = 4 if is_gemv(rows_in(match["x"]), k) else 64
    splits_to_fill_card = 2 * match.device.processors // triton.cdiv(n, block_n)
    return min(splits_to_fill_card, k // _MIN_K_PER_SPLIT)


def _prefers_split(match: Match) -> bool:
    return match.needs({"a deep product with few outputs": _split_count(match) > 1})


@_q8_kernel("split", _q8_linear("w"), priority=11, preferred=_prefers_split)
def split(match: Match) -> Autotuner:
    """Prepare split-K, for a product with too few outputs to fill the card."""
    m = rows_in(match["x"])
    n, k = match["w"].shape
    size = match.outputs[0].size
    splits = max(_split_count(match), 1)
    partials = match.scratch(4 * size * splits)

    def launches(config: Config) -> list[TritonLaunch]:
        k_per_split = triton.cdiv(k, splits * config.block_k) * config.block_k
        used_splits = triton.cdiv(k, k_per_split)
        grid = triton.cdiv(n, config.block_n), 1, used_splits
        w = match.pointer("w")
        product = project_launch(match, config, grid, m, n, k, w=w, out=partials, k_per_split=k_per_split)
        summing = TritonLaunch(
            match,
            q8_kernels.sum_splits,
            [triton.cdiv(size, 256)],
            partials=partials,
            out=match.pointer(0),
            size=size,
            splits=used_splits,
            BLOCK=256,
        )
        return [product, summing]

    return autotuned(match, m, match["w"], launches)


def _supports_several(match: Match) -> bool:
    """Turn down a width of 1: Triton would make it a constant, which another width could not replace."""
    return match.needs({"two outputs from each weight": all(result.shape[-1] > 1 for result in match.outputs)})


@_q8_kernel("triple", [_q8_linear(name) for name in "abc"], priority=13, supports=_supports_several)
@_q8_kernel("pair", [_q8_linear(name) for name in "ab"], priority=12, supports=_supports_several)
def several(match: Match) -> Autotuner:
    """Prepare two or three products of one input, such as q, k and v."""
    m = rows_in(match["x"])
    n, k = match["a"].shape
    widths = [result.shape[-1] for result in match.outputs]
    others: dict[str, Any] = {}
    for number, ordinal, name in [(1, "second", "b"), (2, "third", "c")][: len(widths) - 1]:
        others |= {f"{ordinal}_w": match.pointer(name), f"{ordinal}_out": match.pointer(number)}
        others[f"{ordinal}_N"] = widths[number]

    def launches(config: Config) -> list[TritonLaunch]:
        grid = [sum(triton.cdiv(width, config.block_n) for width in widths)]
        return [project_launch(match, config, grid, m, n, k, w=match.pointer("a"), **others)]

    return autotuned(match, m, match["a"], launches)


_GROUPED = Pattern("matmul", "x", Pattern("transpose", "w", where=_is_q8))


def _supports_grouped(match: Match) -> bool:
    x = match["x"]
    w = match["w"]
    is_grouped = x.ndim == w.ndim == 3 and len(x) == len(w) and match.attrs("transpose")["axes"] == (0, 2, 1)
    return match.needs({"a matrix for each group of rows": is_grouped})


def _grouped_formats(match: Match) -> Formats:
    return {**_formats(match), "x": [Format("f32", (1, 0, 2)), Format()]}


@_q8_kernel("grouped", _GROUPED, priority=13, supports=_supports_grouped, formats=_grouped_formats)
def grouped(match: Match) -> Autotuner:
    """Prepare x @ w.swapaxes(1, 2), with a matrix for each group."""
    groups, m, k = match["x"].shape
    n = match["w"].shape[1]
    group_stride, row_stride, _ = match.format("x").strides(match["x"].shape)

    def launches(config: Config) -> list[TritonLaunch]:
        grid = triton.cdiv(n, config.block_n), groups * triton.cdiv(m, config.block_m)
        strides = {"x_group_stride": group_stride, "x_row_stride": row_stride}
        return [project_launch(match, config, grid, m, n, k, w=match.pointer("w"), **strides)]

    return autotuned(match, m, match["w"], launches)


_GATE = _q8_linear("gate")
_UP = _q8_linear("up")
_SWIGLU = Pattern(
    "multiply",
    Pattern("silu", Pattern("clip", _GATE, optional=True, label="gate clamp")),
    Pattern("clip", _UP, optional=True, label="up clamp"),
)


def _supports_gate_and_up(match: Match) -> bool:
    return match.needs({"weights of one shape": match["gate"].shape == match["up"].shape})


def _clamp_bound(match: Match, label: str, side: str) -> float | None:
    """Return the "low" or "high" bound of a clamp, or None if there is none."""
    bound = match.attrs(label).get(side, math.inf) if match.has(label) else math.inf
    return bound if math.isfinite(bound) else None


@_q8_kernel("gate_and_up", _SWIGLU, priority=15, supports=_supports_gate_and_up)
@_q8_kernel("gate_and_up_raw", [_SWIGLU, _GATE, _UP], priority=14, supports=_supports_gate_and_up)
def gate_and_up(match: Match) -> Autotuner:
    """Prepare SwiGLU with both its products, which the raw kernel writes out too."""
    m = rows_in(match["x"])
    n, k = match["gate"].shape
    bounds = {
        "GATE_LOW": _clamp_bound(match, "gate clamp", "low"),
        "GATE_HIGH": _clamp_bound(match, "gate clamp", "high"),
        "UP_LOW": _clamp_bound(match, "up clamp", "low"),
        "UP_HIGH": _clamp_bound(match, "up clamp", "high"),
    }

    def launches(config: Config) -> list[TritonLaunch]:
        grid = [triton.cdiv(n, config.block_n)]
        pointers = {
            "x": match.pointer("x"),
            "gate_w": match.pointer("gate"),
            "up_w": match.pointer("up"),
            "out": match.pointer(0),
            "raw_gate": optional_output(match, 1),
            "raw_up": optional_output(match, 2),
        }
        return [product_launch(match, config, q8_kernels.gate_and_up, grid, **pointers, M=m, N=n, K=k, **bounds)]

    return autotuned(match, m, match["gate"], launches)


_BRANCH = _q8_linear("w")
_EXPAND = Pattern(
    "add",
    Pattern("multiply", "post", Pattern("reshape", Pattern("add", _BRANCH, "addend", optional=True))),
    Pattern("matmul", Pattern("transpose", "comb"), "residual"),
)


def _supports_expand(match: Match) -> bool:
    return match.needs({f"the shapes of a hyper-connection of up to {_MAX_STREAMS} streams": _is_expansion(match)})


def _is_expansion(match: Match) -> bool:
    """Check that every shape is that of a hyper-connection whose result is (m, streams, n)."""
    if match.outputs[0].ndim != 3 or match.attrs("transpose")["axes"] != (0, 2, 1):
        return False
    m, streams, n = match.outputs[0].shape
    addend = match.inputs["addend"]
    return (
        streams <= _MAX_STREAMS
        and match["post"].shape == (m, streams, 1)
        and match["comb"].shape == (m, streams, streams)
        and match["residual"].shape == (m, streams, n)
        and match.result("w").shape == (m, n)
        and match.result("reshape").shape == (m, 1, n)
        and (addend is None or addend.shape == (m, n))
    )


@_q8_kernel("expand", _EXPAND, priority=15, supports=_supports_expand)
@_q8_kernel("expand_raw", [_EXPAND, _BRANCH], priority=14, supports=_supports_expand)
def expand(match: Match) -> Autotuner:
    """Prepare a hyper-connection with its product, which the raw kernel writes out too."""
    m, streams, n = match.outputs[0].shape
    k = match["w"].shape[1]

    def launches(config: Config) -> list[TritonLaunch]:
        grid = [triton.cdiv(n, config.block_n)]
        inputs = ("x", "w", "addend", "post", "comb", "residual")
        pointers = {name: match.pointer(name) for name in inputs}
        pointers |= {"out": match.pointer(0), "raw": optional_output(match, 1)}
        return [product_launch(match, config, q8_kernels.expand, grid, **pointers, M=m, N=n, K=k, STREAMS=streams)]

    return autotuned(match, m, match["w"], launches)


def _is_q8_or_its_transpose(x: Tensor) -> bool:
    node = producer(x)
    return _is_q8(node.present_inputs[0] if node and node.op.name == "transpose" else x)


_OPTIONAL_TRANSPOSE = Pattern("transpose", "w", optional=True, where=lambda w: w.ndim == 2)
_DECODE = Pattern("cast", _OPTIONAL_TRANSPOSE, where=_is_q8_or_its_transpose)


def _supports_decode(match: Match) -> bool:
    return match.needs({"a cast of Q8_0 to floats": _is_q8(match["w"]) and match.outputs[0].dtype.is_float})


def _decode_formats(match: Match) -> Formats:
    return {**_formats(match), 0: Format(match.outputs[0].dtype)}


@_q8_kernel("decode", _DECODE, priority=13, supports=_supports_decode, formats=_decode_formats)
def decode(match: Match) -> TritonLaunch:
    """Prepare the cast of a weight, or of its transpose, to floats."""
    source = match.pointer("w")
    out = match.pointer(0)
    if not match.has("transpose"):
        return blocks.dequantise_launch(match, match["w"], source, out)
    n, k = match["w"].shape
    grid = triton.cdiv(n, 64), k // 32
    return TritonLaunch(match, q8_kernels.dequantise_transposed, grid, source, out, N=n, K=k, BLOCK_N=64)
