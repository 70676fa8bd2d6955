"""Writing an expression as lines of Triton.

The lines take `rows` (BM, 1), `columns` (1, BN), the sizes M and N, and COMPUTE. Sizes and strides are arguments, so
that layers of different sizes share one compiled kernel.
"""

import functools
import hashlib
import linecache
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import triton
import triton.language as tl

from sdrt.graph.dtypes import BF16, F16
from sdrt.kernels.expression import Expression, Load, Step
from sdrt.kernels.gpu import blocks, common, matrices, q8_vector, tiles
from sdrt.kernels.triton_launch import TritonLaunch

_FORMULAS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "affine": "{0} * {scale} + {shift}",
    "clip": "tl.where({0} < {low}, {low}, tl.where({0} > {high}, {high}, {0}))",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "leaky_relu": "tl.where({0} < 0, {0} * {slope}, {0})",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos")},
    "square": "{0} * {0}",
    "tanh": "tiles.tanh({0}, ROUGH)",
    "sigmoid": "tiles.sigmoid({0}, ROUGH)",
    "silu": "{0} * tiles.sigmoid({0}, ROUGH)",
    "softplus": "tl.where({0} > 20, {0}, tl.log(1 + tl.exp({0})))",
    "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "gelu_tanh": "{0} * tiles.sigmoid({0} * (1.5957691216057308 + 0.07135481627260025 * {0} * {0}), ROUGH)",
    "quick_gelu": "{0} * tiles.sigmoid(1.702 * {0}, ROUGH)",
    "total": "total{number}",
    "norm": "tiles.normed({0}, columns < N, N, {eps}, {centre})",
    "head_norm": "tiles.heads_normed({0}, {eps}, {head_size})",
    "rope": "tiles.turned({0}, {1}, {2}, {size}, {interleaved})",
}
_COLUMNS = {
    "tile": "columns",
    "none": "tl.zeros((1, 1), tl.int32)",
    "head": "columns % {head_size}",
    "pairs": "tl.arange(0, {pairs})[None, :]",
}
_generating = threading.Lock()
_ROUNDINGS = {F16: "{0}.to(tl.float16).to(tl.float32)", BF16: "{0}.to(tl.bfloat16).to(tl.float32)"}


class Source:
    """`lines` leave the tile in `result`. They take `numbers` as arguments too."""

    def __init__(self, expression: Expression) -> None:
        self._head_size, self.numbers = expression.region.head_size, dict[str, int]()
        self.lines = [f"v{i} = {self._code(step)}" for i, step in enumerate(expression.steps)]
        self.lines.append(f"result = {_whole(f'v{expression.result}')}")

    def _number(self, value: int) -> str:
        self.numbers[name := f"size{len(self.numbers)}"] = value
        return name

    def _code(self, step: Step) -> str:
        op, attrs, operands = step.op, step.attrs, [f"v{i}" for i in step.operands]
        if op == "load":
            return self._load(**attrs)
        if op == "low_rank":
            factors = f"{attrs['x']}, {attrs['up']} + {self._number(attrs['offset'])}"
            return (
                f"tiles.plus_low_rank({_whole(operands[0])}, {factors}, rows, columns, M, N, {attrs['rank']}, COMPUTE)"
            )
        if op == "cast":
            return _ROUNDINGS.get(attrs["dtype"], "{0}").format(*operands)
        literals = {name: repr(x) if math.isfinite(x) else f"float('{x}')" for name, x in attrs.items()}
        if op in ("norm", "head_norm", "rope"):
            operands[0] = _whole(operands[0])
        return _FORMULAS[op].format(*operands, head_size=self._head_size, **literals)

    def _load(self, load: Load, pairs: int = 0) -> str:
        address, masks = [load.name], ["(rows < M)"] * bool(load.terms) + ["(columns < N)"] * (load.columns == "tile")
        for below, size, stride in load.terms:
            row = (
                "rows"
                + (f" // {self._number(below)}" if below > 1 else "")
                + (f" % {self._number(size)}" if size else "")
            )
            address.append(f"{row} * {self._number(stride)}")
        address += [self._number(load.offset)] if load.offset else []
        address.append(_COLUMNS[load.columns].format(head_size=self._head_size, pairs=pairs))
        if load.window:
            along, below, edge = load.window
            masks.append(f"({along} {'<' if below else '>='} {self._number(edge)})")
        return f"tl.load({' + '.join(address)}{', ' + ' & '.join(masks) + ', 0.0' if masks else ''}).to(tl.float32)"


def _whole(value: str) -> str:
    return f"tl.broadcast_to({value}, (BM, BN))"


@functools.cache
def generated(name: str, parameters: tuple[str, ...], constants: tuple[str, ...], body: tuple[str, ...]) -> Any:
    """A Triton function. Triton reads a function's source, so it is filed where Python keeps that of modules."""
    declared = ", ".join([*parameters, *(f"{constant}: tl.constexpr" for constant in constants)])
    source = [f"def {name}({declared}):\n", *(f"    {line}\n" for line in body)]
    path = f"<sdrt {name} {hashlib.sha256(''.join(source).encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (sum(map(len, source)), None, source, path)
    modules = {module.__name__.rpartition(".")[2]: module for module in (blocks, common, matrices, q8_vector, tiles)}
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, **modules}
    exec(compile("".join(source), path, "exec"), scope)
    return triton.jit(scope[name], do_not_specialize=["M"])


def launch(
    match: Any, name: str, body: Sequence[str], grid: Sequence[int], arguments: Mapping[str, Any], **constants: Any
) -> Any:
    """Constants in capitals are the kernel's; the others are options of the launch."""
    with _generating:  # so that threads get the same function
        function = generated(name, tuple(arguments), tuple(key for key in constants if key.isupper()), tuple(body))
    return TritonLaunch(match, function, grid, *arguments.values(), **constants)
