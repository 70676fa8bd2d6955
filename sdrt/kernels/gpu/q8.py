"""Patterns around Q8_0 weights that one launch can do. The generated `linear` takes one product and its epilogue."""

import functools
import math
from collections.abc import Callable
from typing import Any

import triton

from sdrt.graph.dtypes import as_dtype
from sdrt.graph.tensor import Tensor, producer
from sdrt.graph.weight import Weight
from sdrt.kernels.formats import Format
from sdrt.kernels.gpu import blocks, common, q8_kernels, q8_vector
from sdrt.kernels.gpu.configs import FEW_ROWS, Config, ProductShape, product_configs
from sdrt.kernels.match import Match, Pointer
from sdrt.kernels.pattern import Pattern
from sdrt.kernels.regions import rows_in
from sdrt.kernels.registry import Formats
from sdrt.kernels.triton_launch import TritonLaunch
from sdrt.kernels.tuner import Candidate, Race, size_class

_Q8_0 = as_dtype("q8_0")
_MAX_STREAMS = 8
_MIN_K_PER_SPLIT = 1024


def _is_q8(weight: Tensor) -> bool:
    return isinstance(weight, Weight) and weight.dtype is _Q8_0


def _is_gemv(m: int, k: int) -> bool:
    return m == 1 and q8_vector.supports(k)


def _q8_linear(weight: str) -> Pattern:
    """Match a product of a few rows, x, and the Q8_0 weight of this name."""
    return Pattern("linear", "x", weight, label=weight, where=lambda x, w: _is_q8(w) and rows_in(x) <= FEW_ROWS)


def _formats(match: Match) -> Formats:
    """Keep the weights in their blocks. Activations are small here, so they stay in F32."""
    return {name: Format(_Q8_0) for name, x in match.inputs.items() if x is not None and _is_q8(x)}


def _q8_kernel(name: str, patterns: Any, formats: Callable[[Match], Formats] = _formats, **options: Any) -> Any:
    return common.gpu_kernel(f"q8_{name}", patterns, formats=formats, **options)


def _outputs(match: Match, count: int) -> list[Pointer | None]:
    """Point at so many outputs, with None for those that the match lacks."""
    return [match.pointer(number) if number < len(match.outputs) else None for number in range(count)]


def _launch(match: Match, config: Config, function: Any, grid: Any, *arguments: Any, **named: Any) -> TritonLaunch:
    """Compile a product with a config's block sizes and the match's compute type."""
    compute = common.TRITON_TYPES[match.product_type("x")]
    return TritonLaunch(match, function, grid, *arguments, **named, **config.launch_options(), COMPUTE=compute)


def _autotuned(match: Match, m: int, weight: Tensor, launches: Callable[[Config], list[TritonLaunch]]) -> Race:
    """Autotune `launches` over the configs for m rows times this weight."""
    n, k = weight.shape[-2:]
    if _is_gemv(m, k):
        configs = q8_vector.configs(k)
    else:
        shape = ProductShape(min(m, FEW_ROWS), n, k, match.product_type("x").block_bytes)
        configs = product_configs(match.device, shape)
    candidates = [Candidate(str(config), functools.partial(launches, config)) for config in configs]
    weight_shapes = [x.shape for x in match.inputs.values() if isinstance(x, Weight)]
    return Race(match, ("q8", size_class(m), *weight_shapes), candidates)


def _split_count(match: Match) -> int:
    """Say into how many splits to cut K, so that there is work for the whole card."""
    n, k = match["w"].shape
    block_n = 4 if _is_gemv(rows_in(match["x"]), k) else 64
    splits_to_fill_card = 2 * match.device.processors // triton.cdiv(n, block_n)
    return min(splits_to_fill_card, k // _MIN_K_PER_SPLIT)


@_q8_kernel("split", _q8_linear("w"), priority=11, preferred=lambda match: _split_count(match) > 1)
def split(match: Match) -> Race:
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
        operands = match.pointer("x"), match.pointer("w"), None, partials, None
        sizes = {"M": m, "N": n, "second_N": 0, "K": k, "k_per_split": k_per_split}
        product = _launch(match, config, q8_kernels.project, grid, *operands, **sizes, x_group_stride=0, x_row_stride=k)
        sum_grid = [triton.cdiv(size, 256)]
        summing = TritonLaunch(
            match, q8_kernels.sum_splits, sum_grid, partials, match.pointer(0), size, used_splits, 256
        )
        return [product, summing]

    return _autotuned(match, m, match["w"], launches)


def _supports_pair(match: Match) -> bool:
    """Turn down a width of 1: Triton would make it a constant, which the other width could not replace."""
    return min(len(match["a"]), len(match["b"])) > 1


@_q8_kernel("pair", [_q8_linear("a"), _q8_linear("b")], priority=12, supports=_supports_pair)
def pair(match: Match) -> Race:
    """Prepare two products of one input."""
    m = rows_in(match["x"])
    n, k = match["a"].shape
    second_n = len(match["b"])

    def launches(config: Config) -> list[TritonLaunch]:
        grid = [triton.cdiv(n, config.block_n) + triton.cdiv(second_n, config.block_n)]
        operands = *map(match.pointer, ("x", "a", "b")), *_outputs(match, 2)
        sizes = {"M": m, "N": n, "second_N": second_n, "K": k, "k_per_split": k}
        return [_launch(match, config, q8_kernels.project, grid, *operands, **sizes, x_group_stride=0, x_row_stride=k)]

    return _autotuned(match, m, match["a"], launches)


_GROUPED = Pattern("matmul", "x", Pattern("transpose", "w", where=_is_q8))


def _supports_grouped(match: Match) -> bool:
    x = match["x"]
    w = match["w"]
    return x.ndim == w.ndim == 3 and len(x) == len(w) and match.attrs("transpose")["axes"] == (0, 2, 1)


def _grouped_formats(match: Match) -> Formats:
    return {**_formats(match), "x": [Format("f32", (1, 0, 2)), Format()]}


@_q8_kernel("grouped", _GROUPED, priority=13, supports=_supports_grouped, formats=_grouped_formats)
def grouped(match: Match) -> Race:
    """Prepare x @ w.swapaxes(1, 2), with a matrix for each group."""
    groups, m, k = match["x"].shape
    n = match["w"].shape[1]
    group_stride, row_stride, _ = match.format("x").strides(match["x"].shape)

    def launches(config: Config) -> list[TritonLaunch]:
        grid = triton.cdiv(n, config.block_n), groups * triton.cdiv(m, config.block_m)
        operands = match.pointer("x"), match.pointer("w"), None, match.pointer(0), None
        sizes = {"M": m, "N": n, "second_N": 0, "K": k, "k_per_split": k}
        strides = {"x_group_stride": group_stride, "x_row_stride": row_stride}
        return [_launch(match, config, q8_kernels.project, grid, *operands, **sizes, **strides)]

    return _autotuned(match, m, match["w"], launches)


_GATE = _q8_linear("gate")
_UP = _q8_linear("up")
_SWIGLU = Pattern(
    "multiply",
    Pattern("silu", Pattern("clip", _GATE, optional=True, label="gate clamp")),
    Pattern("clip", _UP, optional=True, label="up clamp"),
)


def _supports_gate_and_up(match: Match) -> bool:
    return match["gate"].shape == match["up"].shape


def _clamp_bound(match: Match, label: str, side: str) -> float | None:
    """Return the "low" or "high" bound of a clamp, or None if there is none."""
    bound = match.attrs(label).get(side, math.inf) if match.has(label) else math.inf
    return bound if math.isfinite(bound) else None


@_q8_kernel("gate_and_up", _SWIGLU, priority=15, supports=_supports_gate_and_up)
@_q8_kernel("gate_and_up_raw", [_SWIGLU, _GATE, _UP], priority=14, supports=_supports_gate_and_up)
def gate_and_up(match: Match) -> Race:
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
        operands = *map(match.pointer, ("x", "gate", "up")), *_outputs(match, 3)
        return [_launch(match, config, q8_kernels.gate_and_up, grid, *operands, M=m, N=n, K=k, **bounds)]

    return _autotuned(match, m, match["gate"], launches)


_BRANCH = _q8_linear("w")
_EXPAND = Pattern(
    "add",
    Pattern("multiply", "post", Pattern("reshape", Pattern("add", _BRANCH, "addend", optional=True))),
    Pattern("matmul", Pattern("transpose", "comb"), "residual"),
)


def _supports_expand(match: Match) -> bool:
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
def expand(match: Match) -> Race:
    """Prepare a hyper-connection with its product, which the raw kernel writes out too."""
    m, streams, n = match.outputs[0].shape
    k = match["w"].shape[1]

    def launches(config: Config) -> list[TritonLaunch]:
        grid = [triton.cdiv(n, config.block_n)]
        operands = *map(match.pointer, ("x", "w", "addend", "post", "comb", "residual")), *_outputs(match, 2)
        return [_launch(match, config, q8_kernels.expand, grid, *operands, M=m, N=n, K=k, STREAMS=streams)]

    return _autotuned(match, m, match["w"], launches)


def _is_q8_or_its_transpose(x: Tensor) -> bool:
    node = producer(x)
    return _is_q8(node.present_inputs[0] if node and node.op.name == "transpose" else x)


_OPTIONAL_TRANSPOSE = Pattern("transpose", "w", optional=True, where=lambda w: w.ndim == 2)
_DECODE = Pattern("cast", _OPTIONAL_TRANSPOSE, where=_is_q8_or_its_transpose)


def _supports_decode(match: Match) -> bool:
    return _is_q8(match["w"]) and match.outputs[0].dtype.is_float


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
