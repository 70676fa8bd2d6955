"""The cases of the Q8_0 patterns, written with ordinary ops."""

from sdrt import ops
from sdrt.diagnostics.selftest.case import Case
from sdrt.graph.dtypes import Shape
from sdrt.graph.tensor import Tensor


def _together(*results: Tensor) -> Tensor:
    """Concatenate several results into one, which stock ggml does."""
    return ops.concat([x.reshape(1, 1, 1, -1) for x in results], -1)


def _glu_of_concat(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    return ops.glu(ops.linear(ops.concat([a, b], -1), weight), "silu")


def _several(rows: int, depth: int, widths: tuple[int, ...] = (21, 70)) -> Case:
    def function(x: Tensor, *weights: Tensor) -> Tensor:
        return _together(*(ops.linear(x, weight) for weight in weights))

    kernel = "q8_pair" if len(widths) == 2 else "q8_triple"
    return Case(kernel, function, [(rows, depth)], [(width, depth) for width in widths], stored="q8_0")


def _gate_and_up(rows: int, depth: int, clamp: float | None, raw: bool) -> Case:
    def function(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
        gate = ops.linear(x, gate_weight)
        up = ops.linear(x, up_weight)
        if clamp:
            activated = ops.silu(ops.clip(gate, high=clamp))
            result = activated * ops.clip(up, -clamp, clamp)
        else:
            result = up * ops.silu(gate)
        return _together(result, gate, up) if raw else result

    kernel = "q8_gate_and_up_raw" if raw else "q8_gate_and_up"
    return Case(kernel, function, [(rows, depth)], [(37, depth), (37, depth)], stored="q8_0")


def _grouped(rows: int) -> Case:
    def function(x: Tensor, weight: Tensor) -> Tensor:
        return x.reshape(rows, 3, 64).swapaxes(0, 1) @ weight.swapaxes(1, 2)

    return Case("q8_grouped", function, [(rows, 192)], [(3, 21, 64)], stored="q8_0")


def _expand(rows: int, depth: int, adds: bool, raw: bool) -> Case:
    """Build a hyper-connection of four streams. With `raw`, the product itself is used too."""

    def function(x: Tensor, post: Tensor, comb: Tensor, residual: Tensor, addend: Tensor, weight: Tensor) -> Tensor:
        product = ops.linear(x, weight)
        scales = post[:, :, None]
        update = product + addend if adds else product
        result = scales * update[:, None] + comb.swapaxes(1, 2) @ residual
        return _together(result, product) if raw else result

    kernel = "q8_expand_raw" if raw else "q8_expand"
    inputs: list[Shape] = [(rows, depth), (rows, 4), (rows, 4, 4), (rows, 4, 35), (rows, 35)]
    return Case(kernel, function, inputs, [(35, depth)], stored="q8_0")


CASES = {
    "q8_0, one row": Case("linear", ops.linear, [(1, 1088)], [(22, 1088)], stored="q8_0"),
    "q8_0, one row, odd blocks": Case("linear", ops.linear, [(1, 1056)], [(22, 1056)], stored="q8_0"),
    "q8_0, one joined row": Case("linear", _glu_of_concat, [(1, 256), (1, 512)], [(22, 768)], stored="q8_0"),
    "q8_0 pair": _several(1, 192),
    "q8_0 pair, odd blocks": _several(1, 160),
    "q8_0 pair, few rows": _several(5, 160),
    "q8_0 triple": _several(1, 192, (21, 70, 9)),
    "q8_0 triple, few rows": _several(5, 160, (70, 9, 21)),
    "q8_0 gate and up": _gate_and_up(1, 192, 0.5, raw=False),
    "q8_0 gate and up, odd blocks": _gate_and_up(1, 96, 0.5, raw=False),
    "q8_0 gate and up, raw": _gate_and_up(3, 96, None, raw=True),
    "q8_0 grouped": _grouped(1),
    "q8_0 grouped, more rows": _grouped(19),
    "q8_0 expand": _expand(1, 192, adds=False, raw=False),
    "q8_0 expand, odd blocks": _expand(1, 96, adds=False, raw=False),
    "q8_0 expand, raw": _expand(3, 96, adds=True, raw=True),
    "q8_0 split": Case("q8_split", ops.linear, [(1, 4160)], [(7, 4160)], stored="q8_0"),
    "q8_0 split, odd blocks": Case("q8_split", ops.linear, [(1, 4128)], [(7, 4128)], stored="q8_0"),
    "q8_0 split, few rows": Case("q8_split", ops.linear, [(4, 2080)], [(30, 2080)], stored="q8_0"),
    "q8_0 decode": Case("q8_decode", lambda w: w.astype("bf16"), [], [(9, 96)], stored="q8_0"),
    "q8_0 decode, transposed": Case("q8_decode", lambda w: w.T.astype("f16"), [], [(70, 96)], stored="q8_0"),
}
