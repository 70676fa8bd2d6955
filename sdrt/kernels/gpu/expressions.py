"""Writing an expression as lines of Triton, and making a kernel of such lines.

The lines take `rows` (BLOCK_M, 1), `columns` (1, BLOCK_N), the sizes M and N, and the constants
COMPUTE and APPROX. Sizes and strides are arguments, so that layers of different sizes share one
compiled kernel.
"""

import functools
import hashlib
import linecache
import math
import threading
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon

from sdrt.graph.dtypes import BF16, F16
from sdrt.kernels.expression import Expression, Instruction, Load
from sdrt.kernels.gpu import common, mainloop, q8_vector, tile_ops
from sdrt.kernels.match import Match
from sdrt.kernels.triton_launch import TritonLaunch

# Each op's code, with its operands by position and its attributes by name.
_FORMULAS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "affine": "{0} * {scale} + {shift}",
    "clip": "tl.where({0} < {low}, {low}, tl.where({0} > {high}, {high}, {0}))",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "leaky_relu": "tl.where({0} < 0, {0} * {slope}, {0})",
    "abs": "tl.abs({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "sqrt": "tl.sqrt({0})",
    "rsqrt": "tl.rsqrt({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "square": "{0} * {0}",
    "tanh": "tile_ops.tanh({0}, APPROX)",
    "sigmoid": "tile_ops.sigmoid({0}, APPROX)",
    "silu": "{0} * tile_ops.sigmoid({0}, APPROX)",
    "softplus": "tl.where({0} > 20, {0}, tl.log(1 + tl.exp({0})))",
    "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "gelu_tanh": "{0} * tile_ops.sigmoid({0} * (1.5957691216057308 + 0.07135481627260025 * {0} * {0}), APPROX)",
    "quick_gelu": "{0} * tile_ops.sigmoid(1.702 * {0}, APPROX)",
    "total": "acc{number}",
    "norm": "tile_ops.norm_rows({0}, columns < N, N, {eps}, {centre})",
    "head_norm": "tile_ops.rms_norm_heads({0}, {eps}, {head_size})",
    "rope": "tile_ops.rope({0}, {1}, {2}, {size}, {interleaved})",
}
_CASTS = {F16: "{0}.to(tl.float16).to(tl.float32)", BF16: "{0}.to(tl.bfloat16).to(tl.float32)"}
_COLUMN_OFFSETS = {
    "tile": "columns",
    "none": "0 * rows",
    "head": "columns % {head_size}",
}
_MODULES = (common, mainloop, q8_vector, tile_ops)
_generating = threading.Lock()

# Lines that give each program one tile, in row-major order.
ROW_MAJOR_TILE = (
    "pid = tl.program_id(0)",
    "tiles_n = tl.cdiv(N, BLOCK_N)",
    "rows = (pid // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]",
    "columns = (pid % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]",
)


class Source:
    """An expression's code: `lines` leave the tile in `result`, and need `sizes` as further kernel arguments."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression
        self._head_size = expression.region.head_size
        self.sizes: dict[str, int] = {}
        self.lines: list[str] = []
        for i, instruction in enumerate(expression.instructions):
            self.lines.append(f"v{i} = {self.code(instruction)}")
        result = _broadcast(f"v{expression.result}")
        self.lines.append(f"result = {result}")

    def _add_size(self, value: int) -> str:
        """Make a number an argument of the kernel, and return its name."""
        name = f"size{len(self.sizes)}"
        self.sizes[name] = value
        return name

    def code(self, instruction: Instruction) -> str:
        """Return the code for an instruction's value."""
        attrs = instruction.attrs
        operands = [f"v{i}" for i in instruction.operands]
        if instruction.op == "load":
            return self._load(**attrs)
        if instruction.op == "low_rank":
            return self.low_rank(operands[0], **attrs)
        if instruction.op == "cast":
            return _CASTS.get(attrs["dtype"], "{0}").format(*operands)
        if instruction.op in ("norm", "head_norm", "rope"):
            operands[0] = _broadcast(operands[0])
        literals = {name: _literal(value) for name, value in attrs.items()}
        return _FORMULAS[instruction.op].format(*operands, head_size=self._head_size, **literals)

    def low_rank(self, value: str, x: str, up: str, offset: int, rank: int) -> str:
        """Return the code for a value with a low-rank term added."""
        factors = f"{x}, {up} + {self._add_size(offset)}"
        return f"tile_ops.add_low_rank({_broadcast(value)}, {factors}, rows, columns, M, N, {rank}, COMPUTE)"

    def table_offsets(self, pairs: int) -> tuple[str, str]:
        """Return the code for the rows and the columns of a table of RoPE."""
        return "rows", f"tl.arange(0, {pairs})[None, :]"

    def edge(self, axis: str, position: int) -> str:
        """Return the code for where two joined inputs meet."""
        return self._add_size(position)

    def _load(self, load: Load, pairs: int = 0) -> str:
        if load.columns == "pairs":
            rows, columns = self.table_offsets(pairs)
        else:
            rows = "rows"
            columns = _COLUMN_OFFSETS[load.columns].format(head_size=self._head_size)

        addends = [load.name]
        for divisor, modulus, stride in load.terms:
            index = rows
            if divisor > 1:
                index += f" // {self._add_size(divisor)}"
            if modulus:
                index += f" % {self._add_size(modulus)}"
            addends.append(f"{index} * {self._add_size(stride)}")
        if load.offset:
            addends.append(self._add_size(load.offset))
        address = " + ".join([*addends, columns])

        masks = []
        if load.terms:
            masks.append(f"({rows} < M)")
        if load.columns == "tile":
            masks.append("(columns < N)")
        if load.window:
            axis, is_before_edge, edge = load.window
            comparison = "<" if is_before_edge else ">="
            masks.append(f"({axis} {comparison} {self.edge(axis, edge)})")
        if not masks:
            return f"tl.load({address}).to(tl.float32)"
        return f"tl.load({address}, {' & '.join(masks)}, 0.0).to(tl.float32)"


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float('{value}')"


def _broadcast(value: str) -> str:
    return f"tl.broadcast_to({value}, (BLOCK_M, BLOCK_N))"


def generate(
    name: str,
    parameters: tuple[str, ...],
    constants: tuple[str, ...],
    body: tuple[str, ...],
    modules: tuple[ModuleType, ...] = _MODULES,
    is_gluon: bool = False,
) -> Any:
    """Make a Triton or Gluon function of these lines, which may use `tl` and the modules by their last names."""
    signature = ", ".join([*parameters, *(f"{constant}: tl.constexpr" for constant in constants)])
    source = "".join([f"def {name}({signature}):\n", *(f"    {line}\n" for line in body)])
    row_counts = tuple(each for each in parameters if each.partition("_")[0] == "M")
    with _generating:  # so that threads get the same function
        return _function_of(name, source, modules, gluon.jit if is_gluon else triton.jit, row_counts)


@functools.cache
def _function_of(name: str, source: str, modules: tuple[ModuleType, ...], jit: Any, row_counts: tuple[str, ...]) -> Any:
    # Triton reads a function's source, so it is filed where Python keeps that of modules.
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    path = f"<sdrt {name} {digest}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)

    scope: dict[str, Any] = {module.__name__.rpartition(".")[2]: module for module in modules}
    scope |= {"__name__": __name__, "tl": tl}
    exec(compile(source, path, "exec"), scope)
    function = jit(scope[name], do_not_specialize=row_counts)
    function.made_by = _function_of, (name, source, modules, jit, row_counts)  # for a worker that compiles it
    return function


def launch(
    match: Match,
    name: str,
    body: Sequence[str],
    grid: Sequence[int],
    arguments: Mapping[str, Any],
    **options: Any,
) -> TritonLaunch:
    """Compile a launch of the kernel whose lines are `body`.

    Options in capitals are the kernel's constants, and the others go to `TritonLaunch`.
    """
    constants = tuple(key for key in options if key.isupper())
    function = generate(name, tuple(arguments), constants, tuple(body))
    return TritonLaunch(match, function, grid, *arguments.values(), **options)
